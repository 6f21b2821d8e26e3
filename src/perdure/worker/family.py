"""A run's dealings with other runs: the steps that it delegates, and the parent that it serves.

An activity on another worker is a child run of one step. Leases, retries, cancellation and
quarantine then work for it as they do for any run.
"""

from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec import Raw

from perdure.authoring.children import ChildCall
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
    Parent,
    RemoteCall,
    Retrying,
    encode_entries,
)
from perdure.model.outcomes import report
from perdure.model.records import (
    BORROWS_QUEUE,
    DECLARED_QUEUE,
    KEYED,
    Effects,
    Lane,
    NewRun,
    Tie,
    first_turn,
    new_token,
)
from perdure.model.status import FINISHED

if TYPE_CHECKING:
    from perdure.worker.host import Host
    from perdure.worker.run import HotRun


class _Leased(NamedTuple):
    run: "HotRun"
    journal: bytes


class Family:
    """Only runs that have a parent or delegate a step have one."""

    def __init__(self, host: "Host", run_id: str, lane: Lane, created: Created) -> None:
        self._host = host
        self._run_id = run_id
        self._lane = lane
        self._created = created
        self._delegated: dict[int, Delegated] = {}
        # Steps whose children must be told again that they are wanted.
        self._rejoining: set[int] = set()
        self._effects = Effects()
        self._leased: list[_Leased] = []

    def recall(self, history: History) -> None:
        """Before the run is restored."""
        self._delegated = {e.step: e for e in history.entries if type(e) is Delegated}

    def rewound(self, execution: Execution, history: History) -> None:
        for step, delegated in list(self._delegated.items()):
            if step in execution.pending:
                self._rejoining.add(step)
            elif step in history.unsettled:
                del self._delegated[step]
                if not delegated.detached:
                    self._effects.cancels.append(delegated.child)

    def has_delegated(self, step: int) -> bool:
        return step in self._delegated

    def delegate(self, execution: Execution, command: Command, now: int, is_new: bool) -> None:
        step = command.step
        if step in self._delegated and step not in self._rejoining:
            return
        self._rejoining.discard(step)
        created, key = self._created, execution.key_of(step)
        parent = Parent(self._run_id, step, created.parent.root if created.parent else self._run_id)
        child = Created(
            now, Raw(b""), created.metadata, new_token(), parent=parent, tick=created.tick
        )
        earlier, tie = self._delegated.get(step), Tie.DETACHED if command.detached else Tie.ATTACHED
        if type(call := command.detail) is ChildCall:
            lane, child_id = self._describe_child(call, child), call.run_id
            if created.forked_from and not is_new:  # that id is the original's child
                child_id = f"{created.at:014x}{key[:16]}"
            elif earlier:
                child_id = earlier.child
        else:
            lane = self._describe_step(command, key, child)
            # The same child every time, so that a retried step finds the one that it started,
            # unless the code has been mended to ask for another queue, timeout or policy.
            terms = sha256(msgspec.json.encode([key, lane.queue, child.call])).hexdigest()
            child_id = f"{created.at:014x}{terms[:16]}"
            if child.call is not None and execution.recall is not None:
                child.call.failed_attempts = execution.recall.failed_attempts.get(step, 0)
                child.call.failures = command.failures
        if earlier and earlier.child != child_id:
            self._effects.cancels.append(earlier.child)
        new = NewRun(
            lane, now, child.seed, None, is_new, key=child.key, searchable=child.searchable
        )
        new.root, new.parent, new.parent_step, new.tie = parent.root, self._run_id, step, tie
        journal = encode_entries([child])
        if new.fresh and (leased := self._host.lease(child_id, new, child.origin)):
            self._leased.append(_Leased(leased[0], journal))
        self._effects.children.append(first_turn(child_id, new, journal, now))
        self._delegated[step] = Delegated(now, step, child_id, tie is Tie.DETACHED)
        execution.deliver(self._delegated[step])

    def _describe_child(self, call: ChildCall, child: Created) -> Lane:
        child.input, child.searchable = Raw(call.input), call.searchable
        known = call.definition or self._host.registry.find("workflow", call.name)
        queue = call.queue or (known and known.queue) or self._lane.queue
        flow = 0 if call.queue or (known and known.queue) else BORROWS_QUEUE
        if known is None:
            return Lane("workflow", call.name, "", queue, self._lane.priority, flow)
        child.origin = known.origin
        return Lane(known.kind, known.name, known.version, queue, self._lane.priority, flow)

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
        queue = callee.queue or DECLARED_QUEUE
        child.key = self._created.key
        return Lane(
            "activity", callee.name, "", queue, self._lane.priority, KEYED if child.key else 0
        )

    def effects(self, entries: list[Entry]) -> Effects | None:
        """What must be stored together with these entries."""
        effects, parent = self._effects, self._created.parent
        for entry in entries:
            if type(entry) is Abandoned and (delegated := self._delegated.get(entry.step)):
                effects.cancels.append(delegated.child)
            elif parent is None:
                continue
            elif type(entry) is Ended and entry.retry_at is None and entry.status in FINISHED:
                effects.reports.append(encode_entries([report(self._run_id, parent.step, entry)]))
            elif type(entry) is Retrying and self._created.call:
                retrying = Retrying(entry.at, parent.step, entry.failure, entry.due)
                effects.reports.append(encode_entries([retrying]))
        if effects.reports and parent is not None:
            effects.parent = parent.run_id
        elif not (effects.children or effects.cancels):
            return None
        self._effects = Effects()
        return effects

    def settle(self, stored: bool) -> None:
        """Start the children that were leased here, or forget them."""
        leased, self._leased = self._leased, []
        for run, journal in leased:
            self._host.settle_lease(run, journal, stored)
