"""A run that this worker holds: it feeds the execution, commits, and only then acts."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.authoring.definition import Definition
from perdure.core.command import Command, describe
from perdure.core.execution import TIMERS, Execution, Interrupted
from perdure.model.errors import StoreUnavailable
from perdure.model.exceptions import readable
from perdure.model.history import History
from perdure.model.journal import (
    Called,
    CancelRequested,
    Completed,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Recovered,
    Started,
    Suspended,
    decode_entries,
    encode_entries,
)
from perdure.model.records import (
    DONE,
    MAX_STRIKES,
    Claim,
    Lane,
    Mail,
    NewRun,
    Outcome,
    Turn,
    Verdict,
    first_turn,
)
from perdure.model.status import CANCELLED, PENDING, RUNNING, STOPPED, WAITING, Status
from perdure.model.times import SECOND, describe_time
from perdure.store.batcher import Done
from perdure.worker.family import Family
from perdure.worker.mailbox import Mailbox
from perdure.worker.recovery import quarantine, restore, why_suspended
from perdure.worker.steps import Attempt

if TYPE_CHECKING:
    from perdure.worker.host import Host

log = logging.getLogger("perdure")

# A waiting run stays in memory this long, and a little longer for each entry that it would replay.
_GRACE = SECOND
_GRACE_PER_ENTRY = 200
_LONGEST_DETAIL = 2000
_OUTCOMES = frozenset({Completed, Failed})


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
        self._family: Family | None = None
        self._retries = self._last_old_step = 0
        self._turn: Turn | None = None
        self._entries: Sequence[Entry] = ()
        self._to_start: Sequence[Command] = ()
        self._stored_detail: str | None = None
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
        self._claim, self._seq = claim, claim.seq
        if claim.mail_taken or self._mailbox.taken:
            self._mailbox = Mailbox(claim.mail_taken)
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
        if self._turn is not None or self._gone or not (self._execution or self._claim):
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
            if execution.issued:
                self._dispatch(execution, now)
            if execution.ended is None:
                self._go_on(execution, now)
            else:
                self._end(execution, execution.ended, now)
        except (Exception, Interrupted) as error:
            watchdog.leave()
            self._suspend(error, now)

    def _open(self, definition: Definition, created: Created) -> Execution:
        self._definition = definition
        self._execution = Execution(self.run_id, self.lane.name, created, definition.execute)
        return self._execution

    def _load(self, claim: Claim, now: int) -> bool:
        """False if that has settled it, and no code needs to run."""
        history = History(decode_entries(claim.journal))
        created, ended, self._family = history.created, history.ended, None
        if created.parent or any(type(entry) is Delegated for entry in history.entries):
            self._family = Family(self._host, self.run_id, self.lane, created)
        late: list[Entry] = []
        if ended is not None:
            if ended.retry_at is not None and self._mailbox.cancel_at is not None:
                last = Ended(now, CANCELLED, cut=ended.cut, redo=ended.redo)
                self._submit([*self._mailbox.take_all(), last], CANCELLED, release=True)
                return False
            # Mail that came after the end belongs to what a rewind goes through.
            late = self._mailbox.take_messages()
            if ended.retry_at is not None and ended.retry_at > now and history.resume is None:
                self._wait_for_retry(late, ended.retry_at)
                return False
        if claim.strikes >= MAX_STRIKES:
            raise quarantine(self.run_id, history, claim.strikes)
        self._retries, self._last_old_step = history.retries, history.last_step
        execution = self._open(self._host.definition(self.lane, created), created)
        self._host.watchdog.watched = execution
        interrupted = claim.interrupted and history.resume is None
        if self._family is not None:
            self._family.recall(history)
        if restore(execution, history, late, now) and self._family is not None:
            self._family.rewound(execution, history)
        if interrupted:
            execution.deliver(Recovered(now, self._host.worker_id))
        self._claim = None
        return True

    def _deliver(self, execution: Execution, now: int) -> None:
        mailbox = self._mailbox
        if execution.main is None:
            assert self._definition is not None
            retries = self._definition.run_policy.max_retries
            execution.deliver(Started(now, self._definition.run_timeout, retries))
        while execution.ended is None:
            entry, timer = mailbox.peek(), execution.next_due()
            # A timer waits until the mail that was sent before its time has been read.
            if timer and (timer.due or 0) <= min(
                self._host.mail_checked_at, entry.at if entry else now
            ):
                if timer.kind in TIMERS:
                    execution.deliver(Completed(now, timer.step))
                else:
                    timer.due = None
                    execution.issued.append(timer)
            elif entry is None:
                return
            else:
                mailbox.remove(entry)
                if type(entry) is not CancelRequested or not execution.cancelled:
                    entry.at = now
                    execution.deliver(entry)
        # Work that got done beside the failure is on record for a retry.
        execution.entries += mailbox.outcomes

    def _dispatch(self, execution: Execution, now: int) -> None:
        """Decide where each new step runs. None starts before the commit."""
        issued, execution.issued = execution.issued, []
        family, here = self._family, {}
        for command in issued:
            if command.kind in TIMERS or command.done():
                continue
            if not (family and family.has_delegated(command.step)):
                if command.due is not None:
                    continue  # a retry that is not due yet
                if self.lane.kind == "activity" or self._host.takes(command):
                    here[command.step] = command
                    continue
            if family is None:
                family = self._family = Family(
                    self._host, self.run_id, self.lane, execution.created
                )
            family.delegate(execution, command, now, is_new=command.step > self._last_old_step)
        self._to_start = list(here.values())

    # Deciding what to store

    def _go_on(self, execution: Execution, now: int) -> None:
        host, entries = self._host, execution.entries
        if entries:
            execution.entries, self._active_at = [], now
        timer = execution.next_due()
        alarm = due = timer.due if timer else None
        if self._to_start or any(not a.command.done() for a in self.attempts.values()):
            if host.steps.paused and not any(a in host.steps.tasks for a in self.attempts.values()):
                self._submit(entries, PENDING, release=True, due_at=now)
                return
            status, detail = RUNNING, None
            if host.idle:
                host.idle.pop(self, None)
        else:
            status, detail = WAITING, _waiting_for(execution, timer)
            self._active_at = self._active_at or now
            leave_at = self._active_at + _GRACE + _GRACE_PER_ENTRY * execution.position
            only_sleeps = due is not None and all(
                c.kind in TIMERS or c.due for c in execution.pending.values()
            )
            if self.must_leave or now >= leave_at or (only_sleeps and due and due > leave_at):
                self._submit(entries, status, release=True, due_at=due, detail=detail)
                return
            alarm = min(due or leave_at, leave_at)
            host.idle[self] = None
        if alarm is not None or self._alarm is not None:
            self._set_alarm(alarm, now)
        if entries or self._to_start or self._stored_detail != detail:
            self._submit(entries, status, detail=detail)

    def _set_alarm(self, at: int | None, now: int) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if at is not None:
            host = self._host
            self._alarm = host.loop.call_later(
                (at - now) / SECOND, host.check_mail_then_advance, self
            )

    def _end(self, execution: Execution, ended: Ended, now: int) -> None:
        ended.at = now
        entries, error = [*execution.entries, ended], execution.error
        detail = None
        if error is not None and ended.failure is not None and ended.status is Status.FAILED:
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
        self._submit(entries, WAITING, release=True, due_at=at, detail=detail)

    def _suspend(self, error: BaseException, now: int) -> None:
        execution = self._execution
        reason = why_suspended(self.run_id, error, self._host.watchdog.culprit)
        reason = readable(execution.metadata.scrub(reason) if execution else reason)
        log.error("run %s of %s is suspended: %s", self.run_id, self.lane.name, reason)
        # Half a replay or rewind is worth nothing, but an outcome that has arrived is kept.
        if execution is not None and self._claim is None:
            kept = execution.entries
        else:
            kept, self._family, self._mailbox = [], None, Mailbox(0)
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
        self._entries, self._stored_detail = entries, detail
        turn = self._turn = Turn(
            self.run_id,
            self.token,
            self._seq,
            encode_entries(entries),
            status,
            release,
            due_at,
            detail and readable(detail, _LONGEST_DETAIL),
            self._mailbox.taken,
            status is WAITING or not _OUTCOMES.isdisjoint(map(type, entries)),
            self._new[0] if self._new else None,
            self._family.effects(entries) if self._family else None,
        )
        self._host.link.batcher.submit(turn, self._committed)

    # After the commit

    def _committed(self, result: Verdict | Exception) -> None:
        turn, host = self._turn, self._host
        assert turn is not None
        if isinstance(result, StoreUnavailable) and not (self._gone or turn.new):
            host.link.batcher.submit(turn, self._committed)
            return
        stored = type(result) is Verdict and result.outcome is DONE
        if self._new is not None:
            (_, tell_starter), self._new = self._new, None
            tell_starter(result)
        if self._family is not None:
            self._family.settle(stored)
        if stored and turn.release:
            host.let_go(self, self._entries[-1] if turn.status in STOPPED else None)
        elif self._gone:
            return
        elif isinstance(result, Exception):
            self._not_committed(turn, result)
        elif stored:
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
        self._to_start = ()
        if host.suspects and turn.progress and self in host.suspects:
            del host.suspects[self]
            host.wake()
        # An alarm may have rung while the turn was being written.
        if self._alarm is not None or self.must_leave or self._mailbox.peek():
            host.schedule(self)

    def _not_committed(self, turn: Turn, error: Exception) -> None:
        if turn.new is not None:
            self._host.let_go(self)
        elif turn.status is Status.SUSPENDED and len(self._entries) == 1:
            log.error("run %s cannot be stored: %s", self.run_id, error)
            self._host.let_go(self)
        else:
            self._close()
            self._suspend(error, self._host.now())

    async def _cancel_first(self) -> None:
        """Its end was refused. Go back to what is stored, so that the cancel comes first."""
        outcomes = [e for e in self._entries if isinstance(e, Completed | Failed)]
        self._close()
        try:
            claim = await self._host.link.store.reload(self.run_id, self.token)
        except Exception:
            claim = None
        if claim is None or self._gone:
            self._host.let_go(self)
            return
        self._mailbox = Mailbox(0)
        self.take_over(claim)
        journal = decode_entries(claim.journal)
        own = {e.step for e in journal if type(e) is Called and e.kind not in TIMERS}
        own -= {e.step for e in journal if type(e) is Delegated}  # theirs are still in the inbox
        for outcome in outcomes:
            if outcome.step in own:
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
            self._host.link.batcher.submit(first_turn(self.run_id, new, body, new.created_at), done)
        self._gone = True
        self._close()

    def _close(self) -> None:
        self._set_alarm(None, 0)
        if self.attempts:
            self.stop_attempts()
        self.attempts, self._to_start = {}, ()
        execution, self._execution = self._execution, None
        if execution is not None:
            self._host.unload(execution)


def _waiting_for(execution: Execution, timer: Command | None) -> str:
    for command in execution.pending.values():
        if command.kind not in TIMERS and command.due is None:
            return f"{command.kind} {command.name}"
    if timer is None or timer.due is None:
        return "something that only a cancel can end"
    what = describe(timer) if timer.kind in TIMERS else f"a retry of {timer.name}"
    return f"{what}, due at {describe_time(timer.due)}"
