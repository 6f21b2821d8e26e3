"""A run's dealings with other runs: the steps that it delegates, and the parent that it serves.

An activity on another worker is a child run of one step. Leases, retries, cancellation and
quarantine then work for it as they do for any run.
"""

from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec import Raw

from perdure.authoring.children import ChildCall, child_id_prefix
from perdure.authoring.remote import CallOptions, RemoteActivity, pack_policy
from perdure.core.command import Command
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.history import History
from perdure.model.journal import (
    Abandoned,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Parent,
    RemoteCall,
    ResumeRequested,
    Retrying,
    encode_entries,
)
from perdure.model.lanes import BORROWS_QUEUE, DECLARED_QUEUE, DEFAULT_QUEUE, KEYED, Lane
from perdure.model.outcomes import report
from perdure.model.records import DefinitionInfo, new_token
from perdure.model.status import FINISHED
from perdure.model.writes import Effects, NewRun, Tie, Turn, first_turn

if TYPE_CHECKING:
    from perdure.worker.host import Host
    from perdure.worker.run import HotRun


class _Leased(NamedTuple):
    run: "HotRun"
    journal: bytes


class _Unknown(NamedTuple):
    start: Turn
    entries: list[Entry]
    chosen_queue: str | None


def reports_for(created: Created, run_id: str, entries: list[Entry]) -> Effects | None:
    """What a run's parent is to learn from these entries."""
    if (parent := created.parent) is None:
        return None
    reports = []
    for entry in entries:
        if type(entry) is Ended and entry.retry_at is None and entry.status in FINISHED:
            reports.append(report(run_id, parent.step, entry))
        elif type(entry) is Retrying and created.call:
            reports.append(Retrying(entry.at, parent.step, entry.failure, entry.due))
    lines = [encode_entries([each]) for each in reports]
    return Effects(parent=parent.run_id, parent_step=parent.step, reports=lines) if lines else None


class Family:
    """Only runs that have a parent or delegate a step have one."""

    def __init__(self, host: "Host", run_id: str, lane: Lane, created: Created) -> None:
        self._host = host
        self._run_id = run_id
        self._lane = lane
        self._created = created
        self._delegated: dict[int, Delegated] = {}
        # Steps whose children know that they are waited for. Any other must be told again.
        self._joined: set[int] = set()
        # In a fork, the children that stand in for those of the original.
        self._stand_ins: dict[str, str] = {}
        self._is_requested = False
        self._effects = Effects()
        self._leased: list[_Leased] = []
        # Starts by a name whose code is not here. `look_up` completes them before they are stored.
        self.unknown: list[_Unknown] = []

    def recall(self, history: History) -> None:
        """Before the run is restored."""
        self._delegated, self._is_requested = dict(history.delegated), history.is_requested
        if self._created.forked_from:
            self._stand_ins = {history.child_ids[s]: d.child for s, d in self._delegated.items()}
        for entry in history.entries:
            if type(entry) is Delegated:
                self._joined.add(entry.step)
            elif type(entry) is Failed:
                self._joined.discard(entry.step)

    def rewound(self, history: History) -> None:
        self._joined = set()
        for step in history.unsettled.keys() & self._delegated.keys():
            if not self._delegated[step].detached:
                self._effects.cancels.append(self._delegated[step].child)

    def has_delegated(self, step: int) -> bool:
        return step in self._delegated

    def delegate(self, execution: Execution, command: Command, now: int, is_new: bool) -> bool:
        """Whether that gives the step to a child that it did not have before."""
        step = command.step
        if step in self._joined:
            return False
        self._joined.add(step)
        created, key = self._created, execution.key_of(step)
        parent = Parent(self._run_id, step, created.parent.root if created.parent else self._run_id)
        child = Created(
            now, Raw(b""), created.metadata, new_token(), parent=parent, tick=created.tick
        )
        child.hidden = tuple(execution.metadata.hidden)
        earlier, tie = self._delegated.get(step), Tie.DETACHED if command.detached else Tie.ATTACHED
        if type(call := command.detail) is ChildCall:
            lane, prefix = (
                self._describe_child(call, child, command.detached),
                child_id_prefix(execution),
            )
            child_id = earlier.child if earlier else call.run_id
            if not child_id.startswith(prefix):
                child_id = self._stand_ins[call.run_id] = prefix + key[:16]
            if earlier is None or earlier.child != child_id:
                self._effects.signals += [(child_id, line) for line in call.past_signals]
        else:
            lane = self._describe_step(command, key, child)
            # The same child every time, so that a retried step finds the one that it started,
            # unless the code has been mended to ask for another queue, timeout or policy.
            terms = sha256(msgspec.json.encode([key, lane.queue, child.call])).hexdigest()
            child_id = f"{created.at:014x}{terms[:16]}"
            if child.call is not None and execution.recall is not None:
                child.call.failed_attempts = execution.recall.failed_attempts.get(step, 0)
                child.call.failures = command.failures
        child.trace = created.trace
        if (spans := self._host.spans) is not None:
            child.trace = spans.parent_of(self._run_id, created)
            if child.call is None and (earlier is None or earlier.child != child_id):
                child.trace = spans.start(child_id, lane.name, child.trace)
        if earlier and earlier.child != child_id:
            self._effects.cancels.append(earlier.child)
        elif earlier and child_id in self._effects.cancels:
            self._effects.cancels.remove(child_id)  # a rewind let go of it a moment ago
        new = NewRun(
            lane, now, child.seed, None, is_new, key=child.key, searchable=child.searchable
        )
        new.root, new.parent, new.parent_step, new.tie = parent.root, self._run_id, step, tie
        # Someone who resumes a run resumes its children too. Its automatic retry only retries them.
        resumes = self._is_requested and earlier is not None and earlier.child == child_id
        entries: list[Entry] = [child, ResumeRequested(now)] if resumes else [child]
        journal = encode_entries(entries)
        if new.fresh and (leased := self._host.lease(child_id, new, child.origin)):
            self._leased.append(_Leased(leased[0], journal))
        self._effects.children.append(start := first_turn(child_id, new, journal, now))
        if type(call) is ChildCall and not (
            call.definition or self._host.registry.find("workflow", call.name)
        ):
            self.unknown.append(_Unknown(start, entries, call.queue))
        self._delegated[step] = Delegated(now, step, child_id, tie is Tie.DETACHED)
        execution.deliver(self._delegated[step])
        return earlier is None or earlier.child != child_id

    def _describe_child(self, call: ChildCall, child: Created, detached: bool) -> Lane:
        child.input, child.searchable = Raw(call.input), call.searchable
        known = call.definition or self._host.registry.find("workflow", call.name)
        queue = call.queue or (known and known.queue) or self._lane.queue
        flow = self._borrowing(queue, detached)
        if known is None:
            return Lane("workflow", call.name, "", queue, self._lane.priority, flow)
        child.origin, child.masked = known.origin, known.masked
        return Lane(known.kind, known.name, known.version, queue, self._lane.priority, flow)

    def _borrowing(self, queue: str, detached: bool) -> int:
        """A parent holds a slot of its queue while it waits, so its child must not need another."""
        return BORROWS_QUEUE if queue == self._lane.queue and not detached else 0

    async def look_up(self) -> None:
        """Give unknown starts the version, queue and masks that other workers have registered."""
        latest: dict[tuple[str, str], DefinitionInfo] = {}
        for name in {start.new.lane.name for start, _, _ in self.unknown if start.new}:
            latest |= {(d.kind, name): d for d in await self._host.link.store.definitions(name)}
        unknown, self.unknown = self.unknown, []
        for start, entries, chosen_queue in unknown:
            new, child = start.new, entries[0]
            assert new is not None and type(child) is Created
            if (info := latest.get((new.lane.kind, new.lane.name))) is None:
                continue
            # Like a child whose code is here, one that declares no queue stays on its parent's.
            is_plain = info.queue == DEFAULT_QUEUE
            queue = chosen_queue or (self._lane.queue if is_plain else info.queue)
            flow = self._borrowing(queue, new.tie is Tie.DETACHED)
            new.lane = Lane(info.kind, info.name, info.version, queue, new.lane.priority, flow)
            child.masked = info.masked
            start.body = encode_entries(entries)

    def _describe_step(self, command: Command, key: str, child: Created) -> Lane:
        callee: CallOptions
        callee, frozen = command.detail
        child.input = Raw(
            frozen if isinstance(frozen, bytes) else codec.dump([list(frozen[0]), frozen[1]])
        )
        child.origin = getattr(callee, "origin", "")
        by_name = isinstance(callee, RemoteActivity)
        child.call = RemoteCall(
            key, callee.chosen_timeout, pack_policy(callee.chosen_policy), by_name
        )
        known = self._host.registry.find("activity", callee.name, "", child.origin)
        queue = callee.queue or (known and known.queue) or DECLARED_QUEUE
        child.key = self._created.key
        flow = (KEYED if child.key else 0) | self._borrowing(queue, False)
        return Lane("activity", callee.name, "", queue, self._lane.priority, flow)

    def effects(self, entries: list[Entry]) -> Effects | None:
        """What must be stored together with these entries."""
        effects = self._effects
        for entry in entries:
            if type(entry) is Abandoned and (delegated := self._delegated.get(entry.step)):
                effects.cancels.append(delegated.child)
        if self._created.parent and (upward := reports_for(self._created, self._run_id, entries)):
            effects.parent, effects.parent_step = upward.parent, upward.parent_step
            effects.reports = upward.reports
        elif not (effects.children or effects.cancels):
            return None
        self._effects = Effects()
        return effects

    def redirect(self, effects: Effects) -> None:
        """A fork's code knows some of its children by the ids that the original's had."""
        if moved := self._stand_ins:
            effects.signals = [(moved.get(to, to), line) for to, line in effects.signals]

    def settle(self, stored: bool) -> None:
        """Start the children that were leased here, or forget them."""
        leased, self._leased = self._leased, []
        for run, journal in leased:
            self._host.settle_lease(run, journal, stored)
