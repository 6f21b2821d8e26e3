"""A run that this worker holds: it feeds the execution, commits, and only then acts."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.authoring.definition import Definition
from perdure.core.command import Command, describe
from perdure.core.execution import Execution, Interrupted
from perdure.core.mismatch import Mismatch
from perdure.model.errors import StoreUnavailable
from perdure.model.exceptions import error_message, readable
from perdure.model.history import History
from perdure.model.journal import (
    Called,
    CancelRequested,
    Completed,
    Created,
    Ended,
    Entry,
    Failed,
    Kind,
    Recovered,
    Started,
    Suspended,
    decode_entries,
    encode_entries,
)
from perdure.model.masking import Metadata
from perdure.model.records import (
    MAX_STRIKES,
    Claim,
    Lane,
    Mail,
    NewRun,
    Outcome,
    Turn,
    Verdict,
    enqueue,
)
from perdure.model.status import Status
from perdure.model.times import SECOND, describe_time
from perdure.store.batcher import Done
from perdure.worker.mailbox import Mailbox
from perdure.worker.recovery import NeedsRepair, quarantine, restore
from perdure.worker.steps import Attempt
from perdure.worker.watchdog import PATIENCE_SECONDS

if TYPE_CHECKING:
    from perdure.worker.host import Host

log = logging.getLogger("perdure")

# A waiting run stays in memory this long, and a little longer for each entry that it would replay.
_GRACE = SECOND
_GRACE_PER_ENTRY = 200
_LONGEST_DETAIL = 2000


class HotRun:
    """At most one of its turns is being written; what happens meanwhile waits for the next."""

    def __init__(self, host: "Host", run_id: str, lane: Lane, token: int) -> None:
        self.run_id = run_id
        self.lane = lane
        self.token = token
        self.attempts: dict[int, Attempt] = {}
        self.must_leave = False
        self._host = host
        self._seq = 0
        self._mailbox = Mailbox(0)
        self._claim: Claim | None = None
        self._new: tuple[NewRun, Done] | None = None
        self._execution: Execution | None = None
        self._definition: Definition | None = None
        self._retries = 0
        self._turn: Turn | None = None
        self._entries: Sequence[Entry] = ()
        self._to_start: list[Command] = []
        self._stored: tuple[Status, str | None] = Status.RUNNING, None
        self._active_at = 0
        self._alarm: asyncio.TimerHandle | None = None
        self._gone = False

    # Ways in

    def begin(self, definition: Definition, new: NewRun, created: Created, done: Done) -> None:
        """Its first turn is stored together with its row."""
        self._new = new, done
        execution = self._open(definition, created)
        execution.entries.append(created)
        execution.position = 1

    def take_over(self, claim: Claim) -> None:
        self._claim, self._seq, self._mailbox = claim, claim.seq, Mailbox(claim.mail_taken)
        if claim.mail is not None:
            self._mailbox.add(claim.mail)

    def receive(self, mail: Mail) -> None:
        if self._mailbox.add(mail):
            self._host.schedule(self)

    def _attempt_ended(self, attempt: Attempt, outcome: Entry) -> None:
        del self.attempts[attempt.command.step]
        self._mailbox.outcomes.append(outcome)
        self._host.schedule(self)

    # Running the workflow's code

    def advance(self) -> None:
        """Deliver all that has happened and submit what follows. Call it from a plain callback."""
        if self._turn is not None or self._gone or not (self._claim or self._execution):
            return
        watchdog, now = self._host.watchdog, self._host.now()
        try:
            try:
                if self._claim is not None and not self._load(self._claim, now):
                    return
                execution = watchdog.watched = self._execution
                assert execution is not None
                self._deliver(execution, now)
            finally:
                watchdog.leave()
        except (Exception, Interrupted) as error:
            watchdog.leave()
            self._suspend(error, now)
        else:
            if execution.ended is None:
                self._go_on(execution, now)
            else:
                self._end(execution, execution.ended, now)

    def _open(self, definition: Definition, created: Created) -> Execution:
        self._definition = definition
        self._execution = Execution(self.run_id, self.lane.name, created, definition.execute)
        return self._execution

    def _load(self, claim: Claim, now: int) -> bool:
        """False if that has settled it, and no code needs to run."""
        history = History(decode_entries(claim.journal))
        ended = history.ended
        if ended is not None and ended.retry_at is not None and history.resume is None:
            if self._mailbox.cancel_at is not None:
                last = Ended(now, Status.CANCELLED, cut=ended.cut, redo=ended.redo)
                self._submit([CancelRequested(now), last], Status.CANCELLED, release=True)
                return False
            if ended.retry_at > now:
                self._wait_for_retry(self._mailbox.take_all(), ended.retry_at)
                return False
        if claim.strikes >= MAX_STRIKES:
            raise quarantine(self.run_id, history, claim.strikes)
        self._retries = history.retries
        execution = self._open(self._host.definition(self.lane, history.created), history.created)
        self._host.watchdog.watched = execution
        interrupted = claim.interrupted and history.resume is None
        restore(execution, history, now)
        if interrupted:
            execution.deliver(Recovered(now, self._host.worker_id))
        self._claim = None
        return True

    def _deliver(self, execution: Execution, now: int) -> None:
        mailbox, checked_at = self._mailbox, self._host.mail_checked_at
        if execution.main is None:
            assert self._definition is not None
            retries = self._definition.run_policy.max_retries
            execution.deliver(Started(now, self._definition.run_timeout, retries))
        while execution.ended is None:
            entry, timer = mailbox.peek(), execution.next_due()
            # A timer waits until the mail that was sent before its time has been read.
            if timer and timer.due and timer.due <= min(checked_at, entry.at if entry else now):
                if timer.kind is Kind.ACTIVITY:
                    timer.due = None
                    execution.issued.append(timer)
                else:
                    execution.deliver(Completed(now, timer.step))
            elif entry is None:
                return
            else:
                mailbox.remove(entry)
                if type(entry) is not CancelRequested or not execution.cancelled:
                    entry.at = now
                    execution.deliver(entry)
        # Work that got done beside the failure is on record for a retry.
        while mailbox.outcomes:
            execution.entries.append(mailbox.outcomes.popleft())

    # Deciding what to store

    def _go_on(self, execution: Execution, now: int) -> None:
        host, entries = self._host, execution.entries
        starting = {
            c.step: c for c in execution.issued if c.kind is Kind.ACTIVITY and c.due is None
        }
        self._to_start = [command for command in starting.values() if not command.done()]
        execution.entries, execution.issued = [], []
        if entries:
            self._active_at = now
        timer = execution.next_due()
        due = timer.due if timer else None
        running = (a for a in self.attempts.values() if not a.command.done())
        if self._to_start or (self.attempts and any(running)):
            if host.steps.paused and not any(a in host.steps.tasks for a in self.attempts.values()):
                self._submit(entries, Status.PENDING, release=True, due_at=now)
                return
            status, detail, alarm = Status.RUNNING, None, due
            host.idle.pop(self, None)
        else:
            status, detail = Status.WAITING, _waiting_for(timer)
            self._active_at = self._active_at or now
            leave_at = self._active_at + _GRACE + _GRACE_PER_ENTRY * execution.position
            if self.must_leave or now >= leave_at or (due is not None and due > leave_at):
                self._submit(entries, status, release=True, due_at=due, detail=detail)
                return
            alarm = due or leave_at
            host.idle[self] = None
        self._set_alarm(alarm, now)
        if entries or self._to_start or self._stored != (status, detail):
            self._submit(entries, status, detail=detail)

    def _set_alarm(self, at: int | None, now: int) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if at is not None:
            delay = (at - now) / SECOND
            self._alarm = self._host.loop.call_later(
                delay, self._host.check_mail_then_advance, self
            )

    def _end(self, execution: Execution, ended: Ended, now: int) -> None:
        ended.at = now
        entries, error = [*execution.entries, ended], execution.error
        detail = None
        if ended.status is Status.FAILED and error is not None and ended.failure is not None:
            assert self._definition is not None
            detail = ended.summary = execution.metadata.scrub(ended.failure.summary)
            delay = self._definition.run_policy.delay_after(error, self._retries + 1)
            if delay is not None:
                log.info("run %s failed, retrying in %.3gs: %s", self.run_id, delay, detail)
                ended.retry_at = now + round(delay * SECOND)
                self._wait_for_retry(entries, ended.retry_at)
                return
            log.warning("run %s of %s failed: %s", self.run_id, self.lane.name, detail)
        self._submit(entries, ended.status, release=True, detail=detail)

    def _wait_for_retry(self, entries: list[Entry], at: int) -> None:
        detail = f"a retry of the workflow at {describe_time(at)}"
        self._submit(entries, Status.WAITING, release=True, due_at=at, detail=detail)

    def _suspend(self, error: BaseException, now: int) -> None:
        again = f"`perdure resume {self.run_id}`"
        if isinstance(error, Interrupted):
            reason = (
                f"its code ran for {PATIENCE_SECONDS}s without awaiting, at "
                f"{self._host.watchdog.culprit}. End the loop or move the work into an @activity, "
                f"then run {again}."
            )
        elif isinstance(error, Mismatch | NeedsRepair):
            reason = str(error)
        else:
            cause = f"{type(error).__name__}: {error_message(error)}"
            reason = f"it cannot go on ({cause}). Once that is mended, run {again}."
        execution = self._execution
        reason = readable((execution.metadata if execution else Metadata()).scrub(reason))
        log.error("run %s of %s is suspended: %s", self.run_id, self.lane.name, reason)
        # Half a replay or rewind is worth nothing, but an outcome that has arrived is kept.
        kept = execution.entries if execution and self._claim is None else []
        self._submit([*kept, Suspended(now, reason)], Status.SUSPENDED, release=True, detail=reason)

    def _submit(
        self,
        entries: list[Entry],
        status: Status,
        *,
        release: bool = False,
        due_at: int | None = None,
        detail: str | None = None,
    ) -> None:
        progress = status is Status.WAITING or any(type(e) in _OUTCOMES for e in entries)
        self._entries = entries
        self._turn = Turn(
            self.run_id,
            self.token,
            self._seq,
            encode_entries(entries),
            status,
            release,
            due_at,
            detail and readable(detail, _LONGEST_DETAIL),
            self._mailbox.taken,
            progress,
            self._new[0] if self._new else None,
        )
        self._stored = status, detail
        self._host.link.batcher.submit(self._turn, self._committed)

    # After the commit

    def _committed(self, result: Verdict | Exception) -> None:
        turn, host = self._turn, self._host
        assert turn is not None
        if self._new is not None:
            (_, tell_starter), self._new = self._new, None
            tell_starter(result)
        if isinstance(result, Exception):
            self._not_committed(turn, result)
        elif result.outcome is Outcome.DONE and turn.release:
            stopped = turn.due_at is None and turn.status is not Status.WAITING
            host.let_go(self, self._entries[-1] if stopped else None, turn.due_at)
        elif self._gone:
            return
        elif result.outcome is Outcome.DONE:
            self._seq, self._turn, self._entries = result.seq, None, ()
            self._act(turn)
        elif result.outcome is Outcome.CANCEL_FIRST:
            host.spawn(self._cancel_first())
        else:
            log.warning("run %s has passed to another worker", self.run_id)
            host.let_go(self)

    def _act(self, turn: Turn) -> None:
        execution, host = self._execution, self._host
        assert execution is not None
        if execution.abandoned:
            for command in execution.abandoned:
                if attempt := self.attempts.pop(command.step, None):
                    attempt.stop()
            execution.abandoned = []
        for command in self._to_start:
            attempt = self.attempts[command.step] = Attempt(execution, command, self._attempt_ended)
            host.steps.start(attempt)
        self._to_start = []
        if turn.progress and self in host.suspects:
            del host.suspects[self]
            host.wake()
        # An alarm may have rung while the turn was being written.
        timer = execution.next_due()
        overdue = timer is not None and (timer.due or 0) <= host.mail_checked_at
        if overdue or self.must_leave or turn.status is Status.WAITING or self._mailbox.peek():
            host.schedule(self)

    def _not_committed(self, turn: Turn, error: Exception) -> None:
        if self._gone or turn.new is not None:
            self._host.let_go(self)
        elif isinstance(error, StoreUnavailable):
            self._host.link.batcher.submit(turn, self._committed)
        elif turn.status is Status.SUSPENDED and len(self._entries) == 1:
            log.error("run %s cannot be stored: %s", self.run_id, error)
            self._host.let_go(self)
        else:
            self._close()
            self._mailbox.taken = 0
            self._suspend(error, self._host.now())

    async def _cancel_first(self) -> None:
        """Its end was refused. Go back to what is stored, so that the cancel comes first."""
        outcomes = [e for e in self._entries if type(e) in _OUTCOMES]
        self._close()
        try:
            claim = await self._host.link.store.reload(self.run_id, self.token)
        except Exception:
            claim = None
        if claim is None or self._gone:
            self._host.let_go(self)
            return
        self.take_over(claim)
        recorded = {e.step for e in decode_entries(claim.journal) if type(e) is Called}
        for outcome in outcomes:
            if getattr(outcome, "step", None) in recorded:
                outcome.at = max(outcome.at, self._mailbox.cancel_at or 0)
                self._mailbox.outcomes.append(outcome)
        self._turn = None
        self._host.schedule(self)

    # Ways out

    def stop_attempts(self) -> None:
        for attempt in self.attempts.values():
            attempt.stop()

    def discard(self) -> None:
        """Forget the run, whatever state it is in."""
        if self._new is not None and self._turn is None and self._execution is not None:
            # Someone waits for this start, so it goes to the queue.
            (new, done), self._new = self._new, None
            new.owner, body = None, encode_entries([self._execution.created])
            self._host.link.batcher.submit(enqueue(self.run_id, new, body, new.created_at), done)
        self._gone = True
        self._close()

    def _close(self) -> None:
        self._set_alarm(None, 0)
        self.stop_attempts()
        self.attempts = {}
        execution, self._execution = self._execution, None
        if execution is not None:
            self._host.unload(execution)


_OUTCOMES = frozenset({Completed, Failed})


def _waiting_for(timer: Command | None) -> str:
    if timer is None or timer.due is None:
        return "something that only a cancel can end"
    what = f"a retry of {timer.name}" if timer.kind is Kind.ACTIVITY else describe(timer)
    return f"{what}, due at {describe_time(timer.due)}"
