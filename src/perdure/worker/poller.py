"""A worker's dealings with the store between commits: joining, finding work and mail, reaping."""

import asyncio
import logging
import os
import socket
import time

from perdure.model.errors import AccessDenied, StoreError
from perdure.model.lanes import DECLARED_QUEUE, KEYED, DefinitionKind, Lane
from perdure.model.records import LAST_CHANCE, Admission, Backlog, Firing, Offer, Peer, Wanted
from perdure.model.times import SECOND
from perdure.worker.heartbeat import Heartbeat
from perdure.worker.host import Host
from perdure.worker.settings import POLL_SECONDS

log = logging.getLogger("perdure")

_MOST_PER_CLAIM = 256
_PEER_CHECK_SECONDS = 0.3
_LONGEST_PAUSE = 0.5  # so that a dead peer is noticed, whatever the poll interval
_SHARE_SECONDS = 0.005
# A tick that no worker has fired for this long was missed, although one was running.
_MISSED_AFTER = 10 * SECOND
_AUDIT_SECONDS = 5.0
# A suspect has this long to make progress or kill the worker before the next one joins it.
_TRIAL_SECONDS = 5.0
_LAST_TRIAL_SECONDS = 60.0


class Poller:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.link.store
        self._heartbeat: Heartbeat | None = None
        self._offer = Offer([], {})
        self._offered = -1
        self._suspects_tried = 0
        self._peers: list[Peer] = []
        self._started_at = host.now()
        self._peer_check_at = self._audit_at = self._sweep_at = self._sweep_until = 0.0

    async def join(self) -> None:
        """Under a fresh id, so that nothing held by an earlier life counts as this one's."""
        host = self._host
        host.worker_id = f"{socket.gethostname():.60}-{os.getpid()}-{os.urandom(4).hex()}"
        if host.link.remote is not None:
            host.worker_id += f"-{host.link.remote.welcome.tag}"
        since = time.monotonic()
        await self._register()
        self._heartbeat = Heartbeat(self._store, host.worker_id, host.settings.lease, since)
        host.steps.is_leased = self._heartbeat.holds
        host.accepting = not host.steps.paused

    async def leave(self) -> None:
        host = self._host
        host.accepting = False
        for run in list(host.runs.values()):
            host.let_go(run)
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat = None
        await self._store.retire(host.worker_id)

    async def _register(self) -> None:
        host, settings = self._host, self._host.settings
        changes, definitions = host.registry.all_changes, list(host.registry)
        schedules = [] if settings.only else [spec for d in definitions for spec in d.schedules]
        self._offer = Offer(
            [(d.name, d.version) for d in definitions if d.kind == "workflow"],
            {d.name: d.queue or DECLARED_QUEUE for d in definitions if d.kind == "activity"},
            settings.queues,
            settings.only,
            {spec.id for spec in schedules},
            settings.group_id,
        )
        host.threaded = {d.name for d in definitions if not getattr(d, "is_async", True)}
        lease, place = round(settings.lease * SECOND), (socket.gethostname(), os.getpid())
        peer = Peer(host.worker_id, *place, self._started_at, lease, self._offer)
        await self._store.register(peer, [definition.info for definition in definitions])
        await self._store.set_limits({f"{d.kind} {d.name}": d.limits for d in definitions})
        host.limited = set(await self._store.limits())
        if not settings.only:
            await self._store.put_schedules(schedules, [d.name for d in definitions])
        self._offered = changes

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        # Before Python 3.12, `wait_for` in a driver can swallow a cancel.
        while not task.cancelling():
            try:
                pause = await self._round()
            except Exception as error:
                if isinstance(error, AccessDenied) and error.is_final:
                    raise
                trace = not isinstance(error, StoreError)
                log.error("worker %s cannot poll: %s", self._host.worker_id, error, exc_info=trace)
                pause = self._host.settings.poll_interval
            await self._host.pace.sleep(min(pause, _LONGEST_PAUSE))

    async def _round(self) -> float:
        """Returns the seconds until there is more to do, as far as is known."""
        host = self._host
        await self._keep_house()
        checking, host.awaiting_mail_check = host.awaiting_mail_check, []
        try:
            outlook = await self._store.poll(host.worker_id, self._offer)
            for mail in outlook.mail:
                if host.receive(host.worker_id, mail):
                    host.pace.news()
            host.mail_checked_at = max(host.mail_checked_at, outlook.at)
        finally:
            for run in checking:
                host.schedule(run)
        if not host.accepting:
            return float("inf")
        host.limited = set(outlook.limits)
        fire_at = None if host.settings.only else outlook.fire_at
        fires = fire_at is not None and fire_at <= outlook.at
        fired = fires and await self._fire()
        for backlog in outlook.backlogs:
            if outlook.limits and not (backlog.admitted or backlog.suspects):
                opens = (outlook.limits.get(scope, 0) for scope in backlog.lane.scopes)
                backlog.due_at = max([backlog.due_at, *opens])
        due = [backlog for backlog in outlook.backlogs if backlog.due_at <= outlook.at]
        if await self._claim(due):
            host.pace.news()
            # A pause lets the others take their shares.
            return _SHARE_SECONDS if self._peers else 0
        if fires:
            return 0 if fired else _SHARE_SECONDS
        later = [backlog.due_at for backlog in outlook.backlogs if backlog.due_at > outlook.at]
        return (min([*later, fire_at or float("inf")]) - host.now()) / SECOND

    async def _fire(self) -> bool:
        host = self._host
        watching = [peer.started_at for peer in self._peers if not peer.offer.only]
        missed_before = max(min([self._started_at, *watching]), host.now() - _MISSED_AFTER)
        room: dict[DefinitionKind, int] = {"workflow": 0, "activity": 0}
        for kind in room.keys() - host.starved:
            free = max(host.room_for(Lane(kind, "", "", "")), 0)
            # Alone, it starts all ticks of a burst before it spends time on their results.
            room[kind] = min(free, _MOST_PER_CLAIM) if self._peers else free
        firing = Firing(self._offer, missed_before, room, list(host.limited))
        with host.reserving(room):
            claims = await self._store.fire(host.worker_id, firing)
        for claim in claims:
            host.take(claim)
        return bool(claims)

    async def _claim(self, due: list[Backlog]) -> bool:
        """Returns whether to look again at once."""
        host, again, starved = self._host, False, set()
        due.sort(key=lambda backlog: (-backlog.lane.priority, backlog.due_at))
        # The peers' shares, which they may have no room for. Lower priorities leave room for them.
        left: list[tuple[Lane, int]] = []
        full: set[str] = set()
        for backlog in due:
            lane = backlog.lane
            room = host.room_for(lane) - sum(
                n for other, n in left if other.kind == lane.kind and other.priority > lane.priority
            )
            limit = min(room, self._trial_size() if backlog.suspects else _MOST_PER_CLAIM)
            claims = []
            if limit > 0 and host.accepting:
                sharers = 1 + sum(peer.serves("", lane) for peer in self._peers)
                wanted = Wanted(
                    lane, limit, backlog.suspects, host.settings.only, sharers, backlog.admitted
                )
                with host.reserving({lane.kind: limit}):
                    admission = await self._ask_for(wanted, full)
                claims = admission.claims
                full.update(admission.full)
                again = again or admission.again or bool(claims)
                left.append((lane, len(claims) * (sharers - 1)))
            for claim in claims:
                host.take(claim)
            if backlog.suspects and claims:
                self._suspects_tried += len(claims)
            if len(claims) >= limit and not backlog.suspects:
                starved.add(lane.kind)
                if host.room_for(lane) <= 0:
                    host.make_room(lane.kind)
        host.starved = starved
        return again

    async def _ask_for(self, wanted: Wanted, full: set[str]) -> Admission:
        host, lane = self._host, wanted.lane
        has_slot = wanted.admitted or (wanted.suspects and lane.kind == "workflow")
        # Only the store knows which queue a call by name counts for.
        may_be_limited = host.limited and (lane.queue == DECLARED_QUEUE or host.is_limited(lane))
        if has_slot or not (lane.flow & KEYED or may_be_limited):
            return Admission(await self._store.claim(host.worker_id, wanted), [])
        # A slot that has come free since belongs to the more urgent lane that found none.
        if not full.isdisjoint(lane.scopes):
            return Admission([], [])
        return await self._store.admit(host.worker_id, wanted)

    def _trial_size(self) -> int:
        """Suspects come back one at first, then in growing groups, each after the last one's trial.

        So a run that kills workers takes few others down with it, and none of them for good.
        """
        now = time.monotonic()
        for since, strikes in self._host.suspects.values():
            if now < since + (_LAST_TRIAL_SECONDS if strikes >= LAST_CHANCE else _TRIAL_SECONDS):
                return 0
        return min(max(self._suspects_tried, 1), _MOST_PER_CLAIM)

    async def _keep_house(self) -> None:
        host, now = self._host, time.monotonic()
        if self._heartbeat is not None and self._heartbeat.lost:
            log.warning("worker %s lost its lease, and with it its runs", host.worker_id)
            await self.leave()
        if self._heartbeat is None:
            await self.join()
        elif self._offered != host.registry.all_changes:
            await self._register()
        if now >= self._peer_check_at:
            self._peer_check_at = now + _PEER_CHECK_SECONDS
            await self._reap(now)
            if not self._peers and not host.runs and host.settings.poll_interval <= POLL_SECONDS:
                self._peer_check_at += POLL_SECONDS  # alone and idle, it can look one poll later
        if now >= self._audit_at:
            self._audit_at = now + _AUDIT_SECONDS
            # A claim whose answer never arrived leaves runs in this worker's name.
            held = await self._store.held(host.worker_id)
            if strays := {key: token for key, token in held.items() if key not in host.runs}:
                await self._store.release(strays)

    async def _reap(self, now: float) -> None:
        host, peers = self._host, await self._store.peers()
        steady = self._heartbeat is not None and self._heartbeat.steady
        others = [peer for peer in peers if peer.worker_id != host.worker_id]
        if len(others) == len(peers) and self._heartbeat is not None:
            self._heartbeat.lost = True
        self._peers = [peer for peer in others if peer.alive]
        dead = [p.worker_id for p in others if not p.alive and (steady or not p.seen_at)]
        if dead:
            # Rows that a frozen worker has locked are skipped until its transaction times out.
            self._sweep_until = now + host.settings.lease + 1
        if now < self._sweep_until or now >= self._sweep_at:
            self._sweep_at = now + host.settings.lease
            if freed := await self._store.reap(dead):
                log.warning("%d unfinished runs of a dead worker are free to claim again", freed)
