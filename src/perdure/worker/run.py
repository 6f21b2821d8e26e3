"""A run that this worker holds: it lets the code run, commits, and only then acts."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.authoring.definition import Definition
from perdure.core.execution import Execution, Interrupted
from perdure.model.errors import StoreUnavailable
from perdure.model.exceptions import readable
from perdure.model.history import History
from perdure.model.journal import (
    Begun,
    Called,
    Completed,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Kind,
    Recovered,
    Suspended,
    decode_entries,
    encode_entries,
)
from perdure.model.records import (
    DONE,
    MAX_STRIKES,
    Claim,
    Effects,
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
from perdure.worker.answering import answer_question
from perdure.worker.driver import Driver
from perdure.worker.family import Family
from perdure.worker.mailbox import Mailbox
from perdure.worker.recovery import (
    goes_back,
    next_generation,
    quarantine,
    why_suspended,
)
from perdure.worker.steps import Attempt
from perdure.worker.waits import waiting_for

if TYPE_CHECKING:
    from perdure.worker.host import Host

log = logging.getLogger("perdure")

# A waiting run stays in memory this long, and a little longer for each entry that it would replay.
_GRACE = SECOND
_GRACE_PER_ENTRY = 200
_LONGEST_DETAIL = 2000
_OUTCOMES = frozenset({Completed, Failed})


class HotRun(Driver):
    """At most one of its turns is being written; what happens meanwhile waits for the next."""

    # Most runs never change these.
    must_leave = _was_refused = False
    _retries = 0
    # At-most-once steps that wait to be recorded as begun.
    _beginning: Sequence[asyncio.Future[None]] = ()
    _being_begun: Sequence[asyncio.Future[None]] = ()

    def __init__(self, host: "Host", run_id: str, lane: Lane, token: int) -> None:
        self.run_id = run_id
        self.lane = lane
        self.token = token
        self.attempts: dict[int, Attempt] = {}
        self._host = host
        self._seq = 0
        self._mailbox = Mailbox(0)
        self._new: tuple[NewRun, Done] | None = None
        self._execution: Execution | None = None
        self._definition = self._family = self._outbox = None
        self._claim: Claim | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._turn: Turn | None = None
        self._entries: Sequence[Entry] = ()
        self._to_start = {}
        self._stored_detail: str | None = None
        self._active_at = 0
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

    def attempt_ended(self, attempt: Attempt, outcome: Entry) -> None:
        del self.attempts[attempt.command.step]
        self._mailbox.outcomes.append(outcome)
        self._host.schedule(self)

    def attempt_emitted(self, attempt: Attempt, value: bytes) -> None:
        if self.attempts.get(attempt.command.step) is attempt:
            self._need_outbox(attempt.execution).emit(attempt.command.step, value, self._host.now())
            self._host.schedule(self)

    def record_begun(self, attempt: Attempt) -> asyncio.Future[None]:
        stored: asyncio.Future[None] = self._host.loop.create_future()
        self._beginning = [*self._beginning, stored]
        self._mailbox.outcomes.append(Begun(self._host.now(), attempt.command.step))
        self._host.schedule(self)
        return stored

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
                if execution.throttle is not None:
                    execution.throttle.let_through(execution, now)
                while execution.issued and self._dispatch(execution, now):
                    self._deliver(execution, now)
            finally:
                watchdog.leave()
            if execution.ended is None:
                self._go_on(execution, now)
            else:
                self._end(execution, execution.ended, now)
        except (Exception, Interrupted) as error:
            watchdog.leave()
            self._suspend(error, now)

    def _open(self, definition: Definition, created: Created) -> Execution:
        self._close()
        self._definition = definition
        self._execution = Execution(self.run_id, self.lane.name, created, definition.execute)
        return self._execution

    def _load(self, claim: Claim, now: int) -> bool:
        """False if that has settled it, or will, and none of the run's own code is to run now."""
        host, entries = self._host, decode_entries(claim.journal)
        self._family = self._outbox = None
        if len(entries) == 1 and self._start_afresh(claim, entries[0]):
            return True
        history = History(entries)
        created, ended, rewinds = history.created, history.ended, goes_back(history)
        if created.question is not None:
            self._claim = None
            host.spawn(answer_question(host, self.lane, created, self._answered))
            return False
        if created.parent or history.delegated:
            self._family = Family(host, self.run_id, self.lane, created)
            self._family.recall(history)
        is_retry = ended is not None and ended.retry_at is not None and history.resume is None
        if ended is not None and is_retry and self._mailbox.cancel_at is not None:
            last = Ended(now, CANCELLED, cut=ended.cut, redo=ended.redo)
            self._submit([*self._mailbox.take_all(), last], CANCELLED, release=True)
            return False
        # Mail that came after the end belongs to what a rewind goes through.
        late = self._mailbox.take_messages() if rewinds else []
        if ended is not None and is_retry and (ended.retry_at or 0) > now:
            self._wait_for_retry(late, ended.retry_at or now)
            return False
        if claim.strikes >= MAX_STRIKES:
            raise quarantine(self.run_id, history, claim.strikes)
        definition = host.definition(self.lane, created.origin)
        interrupted = claim.interrupted and history.resume is None and (is_retry or not rewinds)

        def fresh() -> Execution:
            execution = host.watchdog.watched = self._open(definition, created)
            return execution

        execution = self._restore(fresh, history, late, now)
        self._retries = history.retries
        if interrupted:
            execution.deliver(Recovered(now, host.worker_id))
        self._claim = None
        return True

    def _start_afresh(self, claim: Claim, created: Entry) -> bool:
        """Most claims are of runs that have no past to replay."""
        if type(created) is not Created or claim.interrupted or claim.strikes or self._definition:
            return False
        if created.question or created.last_step or created.forked_from:
            return False
        if created.parent:
            self._family = Family(self._host, self.run_id, self.lane, created)
        self._open(self._host.definition(self.lane, created.origin), created).position = 1
        self._claim = None
        return True

    def _answered(self, ended: Ended) -> None:
        self._submit([ended], ended.status, release=True)

    # Deciding what to store

    def _go_on(self, execution: Execution, now: int) -> None:
        host, entries = self._host, execution.entries
        if entries:
            execution.entries, self._active_at = [], now
        timer = execution.next_due() if execution.due else None
        alarm = due = timer.due if timer else None
        if self._to_start or any(not a.command.done() for a in self.attempts.values()):
            if host.steps.paused and not any(a in host.steps.tasks for a in self.attempts.values()):
                self._submit(entries, PENDING, release=True, due_at=now)
                return
            status, detail = RUNNING, None
            if host.idle:
                host.idle.pop(self, None)
        else:
            status, (detail, expects_mail) = WAITING, waiting_for(execution, timer)
            self._active_at = self._active_at or now
            leave_at = self._active_at + _GRACE + _GRACE_PER_ENTRY * execution.position
            stays = expects_mail or (due is not None and due <= leave_at)
            if self.must_leave or now >= leave_at or not stays:
                self._submit(entries, status, release=True, due_at=due, detail=detail)
                return
            alarm = min(due or leave_at, leave_at)
            host.idle[self] = None
        if alarm is not None or self._alarm is not None:
            self._set_alarm(alarm, now)
        has_news = self._outbox is not None and self._outbox.has_news
        if entries or self._to_start or has_news or self._stored_detail != detail:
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
        if (
            self._mailbox.cancel_at is not None
            and not execution.cancelled
            and (self._was_refused or ended.status is PENDING)
        ):
            # It comes to its end, or to a new start, with no await left to cancel.
            ended = Ended(now, CANCELLED, failure=ended.failure, cut=ended.cut, redo=ended.redo)
        entries, error = [*execution.entries, ended], execution.error
        detail = None
        if ended.status is PENDING:
            self._submit(entries, RUNNING, restart=next_generation(execution, ended, now))
            return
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
            kept, self._family, self._outbox, self._mailbox = [], None, None, Mailbox(0)
        self._submit([*kept, Suspended(now, reason)], Status.SUSPENDED, release=True, detail=reason)

    def _submit(
        self,
        entries: list[Entry],
        status: Status,
        *,
        release: bool = False,
        due_at: int | None = None,
        detail: str | None = None,
        restart: bytes = b"",
    ) -> None:
        self._entries, self._stored_detail = entries, detail
        execution = self._execution
        effects = self._family.effects(entries) if self._family else None
        if execution and (restart or self._outbox or (execution.outbox and self._claim is None)):
            effects = effects or Effects()
            effects.restart = restart
            self._need_outbox(execution).add_to(effects, entries)
            if self._family is not None:
                self._family.redirect(effects)
        if self._beginning:
            self._being_begun, self._beginning = self._beginning, ()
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
            status is WAITING or bool(restart) or not _OUTCOMES.isdisjoint(map(type, entries)),
            self._new[0] if self._new else None,
            effects,
        )
        if self._family is not None and self._family.unknown:
            self._host.spawn(self._look_up_first(self._family, turn))
        else:
            self._host.link.batcher.submit(turn, self._committed)

    async def _look_up_first(self, family: Family, turn: Turn) -> None:
        while family.unknown:
            try:
                await family.look_up()
            except Exception as error:
                if not isinstance(error, StoreUnavailable) or self._gone or turn.new:
                    family.unknown = []
                    self._committed(error)
                    return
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
        elif result.outcome is Outcome.MAIL_FIRST:
            host.spawn(self._mail_first())
        else:
            log.warning("run %s has passed to another worker", self.run_id)
            host.let_go(self)

    def _act(self, turn: Turn) -> None:
        execution, host = self._execution, self._host
        assert execution is not None
        if turn.effects is not None and turn.effects.restart:
            self._close()
            journal = turn.effects.restart
            self._claim = Claim(
                self.run_id, self.lane, self.token, self._seq, 0, False, journal, 0, None
            )
            host.schedule(self)
            return
        if execution.abandoned:
            for command in execution.abandoned:
                if attempt := self.attempts.pop(command.step, None):
                    attempt.stop()
            execution.abandoned = []
        for step, command in self._to_start.items():
            if not command.done():
                attempt = self.attempts[step] = Attempt(execution, command, self)
                host.steps.start(attempt)
        self._to_start = {}
        if self._being_begun:
            for stored in self._being_begun:
                if not stored.done():
                    stored.set_result(None)
            self._being_begun = ()
        if host.suspects and turn.progress and self in host.suspects:
            del host.suspects[self]
            host.wake()
        # An alarm may have rung while the turn was being written.
        mailbox = self._mailbox
        if mailbox.outcomes or mailbox.has_mail or self._alarm or self._outbox or self.must_leave:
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

    async def _mail_first(self) -> None:
        """A turn was refused. Go back to what is stored, so that the mail comes first."""
        happened = [*self._entries, *self._mailbox.outcomes]
        outcomes = [e for e in happened if isinstance(e, Completed | Failed)]
        unstored = (self._turn and self._turn.effects) or Effects()
        if self._outbox is not None:
            self._outbox.add_to(unstored, [])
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
        self._mailbox.put_first()
        self._was_refused = True
        journal = decode_entries(claim.journal)
        own = {e.step for e in journal if type(e) is Called and e.kind is Kind.ACTIVITY}
        own -= {e.step for e in journal if type(e) is Delegated}  # theirs are still in the inbox
        self._mailbox.outcomes.extend(outcome for outcome in outcomes if outcome.step in own)
        if not unstored.streams_to_parent:
            self._unstored_chunks = [chunk for chunk in unstored.chunks if chunk.step in own]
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
        if self._alarm is not None:
            self._set_alarm(None, 0)
        if self.attempts or self._to_start:
            self.stop_attempts()
            self.attempts, self._to_start = {}, {}
        execution, self._execution = self._execution, None
        if execution is not None:
            self._host.unload(execution)
