"""Whether a key may make a write, or reach a lane."""

from msgspec.structs import replace

from perdure.model.errors import AccessDenied, InvalidInput
from perdure.model.journal import (
    Completed,
    Created,
    Entry,
    Failed,
    Retrying,
    Signalled,
    UpdateRequested,
    decode_entries,
)
from perdure.model.keys import KeyRecord, Role
from perdure.model.limits import check_name
from perdure.model.records import DEFAULT_QUEUE, Effects, Lane, Offer, Send, Turn, Wanted, Write
from perdure.model.schedules import ScheduleSpec
from perdure.model.status import Status
from perdure.server.access import Need, require
from perdure.store.interface import Store

_MOST_CLAIMED = 1000


def _only(line: bytes, *kinds: type[Entry]) -> Entry:
    try:
        (entry,) = decode_entries(line)
    except (ValueError, RecursionError):
        raise InvalidInput("a message must be one journal line") from None
    if type(entry) not in kinds or not line.endswith(b"\n"):
        raise AccessDenied(f"a {type(entry).__name__} entry cannot be sent there")
    return entry


class Vetting:
    def __init__(self, store: Store, key: KeyRecord) -> None:
        self._store = store
        self._key = key
        self._queues_of: dict[str, set[str]] = {}

    def worker(self, worker_id: str) -> str:
        if not worker_id.endswith(f"-{self._key.tag}"):
            raise AccessDenied("that worker belongs to another key")
        return check_name("a worker's id", worker_id)

    @staticmethod
    def token(token: int) -> int:
        """A run's token is the proof of holding it, and a run that nobody holds has the token 0."""
        if token <= 0:
            raise AccessDenied("only the worker that holds a run can do that")
        return token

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
            self.token(write.token)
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
            new = child.new
            if new is None or new.parent != run_id or new.schedule or child.effects:
                raise AccessDenied("a worker can only start children of a run that it holds")
            if new.owner is not None:
                self.worker(new.owner)
                await self.lane(new.lane)
        for line in effects.reports:
            if (
                getattr(_only(line, Completed, Failed, Retrying), "step", None)
                != effects.parent_step
            ):
                raise AccessDenied("a run can only report on its own step")
        children = {child.run_id for child in effects.children}
        for target, line in effects.signals:
            _only(line, Signalled)
            if self._key.role is Role.WORKER and self._key.queues and target not in children:
                run = await self._store.get_run(target)
                if run is not None and run.parent != run_id:
                    await self.lane(run.lane)
        if any(gate.run_id != run_id for gate in effects.opened):
            raise AccessDenied("a run can only open its own approvals")
