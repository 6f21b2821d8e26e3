"""Whether a key may make a write, or reach a lane."""

from collections import OrderedDict

from msgspec.structs import replace

from perdure.model.errors import AccessDenied, InvalidInput
from perdure.model.journal import (
    Completed,
    Created,
    Entry,
    Failed,
    ResumeRequested,
    Retrying,
    Signalled,
    Streaming,
    UpdateRequested,
    decode_entries,
)
from perdure.model.keys import KeyRecord
from perdure.model.lanes import DEFAULT_QUEUE, Lane
from perdure.model.limits import check_name
from perdure.model.records import Claim, Offer, Wanted
from perdure.model.schedules import ScheduleSpec
from perdure.model.status import Status
from perdure.model.writes import Effects, NewRun, Send, Turn, Write, first_turn
from perdure.server.access import Need, require
from perdure.store.interface import Store

_MOST_CLAIMED = 1000
_MOST_HOLDS = 20_000
# The latest holds that were seen to be a key's own, which saves a read for each turn.
_holds: OrderedDict[tuple[str, str, int], None] = OrderedDict()


def _only(line: bytes, *kinds: type[Entry]) -> Entry:
    try:
        (entry,) = decode_entries(line)
    except (ValueError, RecursionError):
        raise InvalidInput("a message must be one journal line") from None
    if type(entry) not in kinds or not line.endswith(b"\n"):
        raise AccessDenied(f"a {type(entry).__name__} entry cannot be sent there")
    return entry


def _new_child(parent: str, child: Turn) -> NewRun:
    """It may be on any queue, so it must not come with a history, such as an approval."""
    first, end, rest = child.body.partition(b"\n")
    new, created = child.new, _only(first + end, Created) if first else None
    if rest:
        _only(rest, ResumeRequested)
    if (
        new is None
        or type(created) is not Created
        or created.parent is None
        or not created.parent.run_id == new.parent == parent
        or created.question
        or new.schedule
        or child != first_turn(child.run_id, new, child.body, child.due_at or 0)
    ):
        raise AccessDenied("a worker can only start children of a run that it holds")
    for name in child.run_id, new.lane.name, new.lane.queue or DEFAULT_QUEUE:
        check_name("an id or name", name)
    return new


class Vetting:
    def __init__(self, store: Store, key: KeyRecord) -> None:
        self._store = store
        self._key = key
        self._tag = key.tag
        self._queues_of: dict[str, set[str]] = {}

    def worker(self, worker_id: str) -> str:
        if not worker_id.endswith(f"-{self._tag}"):
            raise AccessDenied("that worker belongs to another key")
        return check_name("a worker's id", worker_id)

    async def may_hold(self, run_id: str, token: int) -> bool:
        """The store's fence checks the token, but that alone is no proof: a run that is held from
        its start has its seed as its token, which its journal and its id give away."""
        if (self._tag, run_id, token) not in _holds:
            run = await self._store.get_run(run_id)
            if run is None or not (run.owner or "").endswith(f"-{self._tag}") or token <= 0:
                return False
            self._note(run_id, token)
        return True

    def taken(self, claims: list[Claim]) -> list[Claim]:
        for claim in claims:
            self._note(claim.run_id, claim.token)
        return claims

    def _note(self, run_id: str, token: int) -> None:
        _holds[self._tag, run_id, token] = None
        if len(_holds) > _MOST_HOLDS:
            _holds.popitem(last=False)

    # Queues

    def offer(self, offer: Offer) -> Offer:
        if (allowed := self._key.queues) is None:
            return offer
        return replace(offer, queues=[q for q in offer.queues or allowed if q in allowed])

    async def may_define(self, name: str, queue: str | None = None) -> bool:
        """Else a key could move another queue's workflow to its own, by registering it anew."""
        if (allowed := self._key.queues) is None:
            return True
        if name not in self._queues_of:
            self._queues_of[name] = {info.queue for info in await self._store.definitions(name)}
        queues = self._queues_of[name] | ({queue} if queue else set())
        return (queues or {DEFAULT_QUEUE}) <= set(allowed)

    async def may_claim(self, lane: Lane) -> bool:
        if (allowed := self._key.queues) is None:
            return True
        return lane.queue in allowed if lane.queue else await self.may_define(lane.name)

    async def lane(self, lane: Lane) -> None:
        if not await self.may_claim(lane):
            raise AccessDenied(
                f"the key {self._key.name!r} does not reach the queue of {lane.name}"
            )

    async def wanted(self, wanted: Wanted) -> None:
        await self.lane(wanted.lane)
        if not (1 <= wanted.limit <= _MOST_CLAIMED and 1 <= wanted.sharers <= 1_000_000):
            raise InvalidInput(f"a claim's limit must be from 1 to {_MOST_CLAIMED}")

    async def may_declare(self, spec: ScheduleSpec) -> bool:
        """A worker has the schedules of its own code, and cannot take over others."""
        stored = [found.spec for found in await self._store.schedules(spec.id)]
        return all([s.declared and await self.may_claim(s.lane) for s in (spec, *stored)])

    # Writes

    async def write(self, write: Write) -> None:
        if type(write) is Turn and write.new is None:
            require(self._key, Need.WORK)
        elif type(write) is Turn and write.new is not None and write.new.owner is not None:
            require(self._key, Need.ADMINISTER)  # a client and a worker in one
            require(self._key, Need.WORK)
            self.worker(write.new.owner)
        elif type(write) is Turn:
            self.start(write)
        else:
            require(self._key, Need.ACT)
        if type(write) is Send:
            kinds = (Signalled, UpdateRequested) if write.gate is None else (Completed,)
            if getattr(_only(write.body, *kinds), "step", None) != write.gate:
                raise AccessDenied("a decision must be for the gate that it closes")
            if write.start is not None:
                self.start(write.start)
        elif type(write) is Turn and write.effects is not None:
            await self._effects(write.run_id, write.effects)

    def start(self, turn: Turn) -> None:
        """A plain new run, with no history and no family."""
        require(self._key, Need.ACT)
        new, created = turn.new, _only(turn.body, Created)
        assert type(created) is Created
        is_plain = turn.status is Status.PENDING and turn.release and turn.due_at is not None
        if new is None or not is_plain or turn.effects or turn.mail_taken:
            raise AccessDenied("a client can only start a run")
        if new.owner or new.parent or new.root or new.schedule or created.parent or created.call:
            raise AccessDenied("a client can only start a run of its own")
        for name in turn.run_id, new.lane.name, new.lane.queue:
            check_name("an id or name", name)

    async def _effects(self, run_id: str, effects: Effects) -> None:
        for child in effects.children:
            new = _new_child(run_id, child)
            if new.owner is not None:
                self.worker(new.owner)
                await self.lane(new.lane)
        for line in effects.reports:
            if (
                getattr(_only(line, Completed, Failed, Retrying), "step", None)
                != effects.parent_step
            ):
                raise AccessDenied("a run can only report on its own step")
        for target, line in effects.signals:
            if type(_only(line, Signalled, Streaming)) is Streaming:
                own = await self._store.get_run(run_id)
                if own is None or own.parent != target:
                    raise AccessDenied("a run can only stream to its own parent")
            elif self._key.queues is not None:
                # As stored, since a turn can name any run as its child.
                run = await self._store.get_run(target)
                if run is not None and run.parent != run_id:
                    await self.lane(run.lane)
        if any(gate.run_id != run_id for gate in effects.opened):
            raise AccessDenied("a run can only open its own approvals")
