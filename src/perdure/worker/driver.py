"""Feeds a run's code what has happened, and sorts out where each of its calls goes."""

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

from perdure.authoring.definition import Definition
from perdure.core.command import Command
from perdure.core.execution import Execution
from perdure.model.history import History
from perdure.model.journal import (
    TIMERS,
    Completed,
    Entry,
    Kind,
    Started,
)
from perdure.model.lanes import Lane
from perdure.model.writes import Chunk
from perdure.worker.family import Family
from perdure.worker.mailbox import Mailbox
from perdure.worker.outbox import Outbox
from perdure.worker.recovery import (
    cut_off,
    goes_back,
    is_stale,
    restore,
    undo_failed,
)

if TYPE_CHECKING:
    from perdure.worker.host import Host

_ACTIVITY = Kind.ACTIVITY


class Driver:
    """The part of `HotRun` that stores nothing and starts nothing."""

    run_id: str
    lane: Lane
    _host: "Host"
    _mailbox: Mailbox
    _definition: Definition | None
    # Steps that run here once their calls are committed.
    _to_start: dict[int, Command]

    _family: Family | None
    _outbox: Outbox | None

    # Most runs never change these.
    _last_old_step = 0
    # What steps had emitted into a turn that was refused.
    _unstored_chunks: Sequence[Chunk] = ()
    # At-most-once steps that an earlier worker began.
    _begun_before: Container[int] = ()

    def _restore(
        self, fresh: Callable[[], Execution], history: History, late: list[Entry], now: int
    ) -> Execution:
        rewinds, self._last_old_step = goes_back(history), history.last_step
        execution = restore(fresh, history, late, now)
        self._begun_before = history.begun
        if rewinds and self._family is not None:
            self._family.rewound(history)
        if Outbox.is_needed(history):
            self._need_outbox(execution).recall(history, rewinds, self._last_old_step, now)
        chunks, self._unstored_chunks = self._unstored_chunks, ()
        for chunk in chunks:
            if chunk.value is not None:
                self._need_outbox(execution).emit(chunk.step, chunk.value, chunk.at)
        return execution

    def _need_outbox(self, execution: Execution) -> Outbox:
        if self._outbox is None:
            self._outbox = Outbox(execution)
        return self._outbox

    def _deliver(self, execution: Execution, now: int) -> None:
        mailbox = self._mailbox
        if execution.main is None:
            assert self._definition is not None
            retries = self._definition.run_policy.max_retries
            execution.deliver(Started(now, self._definition.run_timeout, retries))
        while execution.ended is None:
            entry: Entry | None
            if execution.due or mailbox.has_mail:
                entry = self._earliest(execution, now)
            else:
                entry = mailbox.outcomes.popleft() if mailbox.outcomes else None
            if entry is None:
                return
            entry.at = now
            execution.deliver(entry)
        # Work that got done beside the failure is on record for a retry.
        while mailbox.outcomes:
            execution.entries.append(mailbox.outcomes.popleft())

    def _earliest(self, execution: Execution, now: int) -> Entry | None:
        """Outcomes, mail and timers, in the order in which they happened."""
        while True:
            entry, timer = self._mailbox.peek(), execution.next_due()
            # A timer waits until the mail that was sent before its time has been read.
            if timer and (timer.due or 0) <= min(
                self._host.mail_checked_at, entry.at if entry else now
            ):
                if timer.kind is not _ACTIVITY:
                    return Completed(now, timer.step)
                timer.due = None
                execution.issued.append(timer)
            elif entry is None:
                return None
            else:
                self._mailbox.remove(entry)
                if not is_stale(entry, execution):
                    return entry

    def _dispatch(self, execution: Execution, now: int) -> bool:
        """Decide where each new step runs, after the commit. True if one has an outcome already."""
        issued, execution.issued = execution.issued, []
        family, answered = self._family, False
        for command in issued:
            kind, step = command.kind, command.step
            if command.done():
                continue
            if step in self._begun_before and kind is _ACTIVITY:
                self._mailbox.outcomes.append(cut_off(execution, command, now))
                answered = True
                continue
            if kind is _ACTIVITY and not (family and family.has_delegated(step)):
                if command.due is not None or step in self._to_start:
                    continue  # a retry that is not due yet
                if self.lane.kind == "activity" or self._host.takes(command):
                    self._to_start[step] = command
                    if self._outbox is not None:
                        self._outbox.starts_again(step, now)
                    continue
            if kind is Kind.APPROVAL:
                self._need_outbox(execution).open_gate(command, now)
            elif kind is Kind.REPAIR and command.due is None:
                raise undo_failed(self.run_id, command)
            elif kind not in TIMERS:
                if family is None:
                    family = self._family = Family(
                        self._host, self.run_id, self.lane, execution.created
                    )
                moved = family.delegate(execution, command, now, step > self._last_old_step)
                if moved and self._outbox is not None:
                    self._outbox.starts_again(step, now)
        return answered
