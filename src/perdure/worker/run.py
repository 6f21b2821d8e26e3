"""A run that this worker holds: it is loaded, its code runs, and its next turn is decided."""

import logging

from perdure.authoring.definition import Definition
from perdure.core.execution import Execution, Interrupted
from perdure.model.history import History
from perdure.model.journal import (
    Created,
    Ended,
    Entry,
    Recovered,
    decode_entries,
)
from perdure.model.records import MAX_STRIKES, Claim
from perdure.model.redacting import mask_end
from perdure.model.status import CANCELLED, PENDING, RUNNING, WAITING, Status
from perdure.model.times import SECOND, describe_time
from perdure.model.writes import NewRun
from perdure.store.batcher import Done
from perdure.worker.answering import answer_question
from perdure.worker.family import Family
from perdure.worker.held import HeldRun
from perdure.worker.recovery import (
    goes_back,
    next_generation,
    quarantine,
)
from perdure.worker.waits import waiting_for

log = logging.getLogger("perdure")

# A waiting run stays in memory this long, and a little longer for each entry that it would replay.
_GRACE = SECOND
_GRACE_PER_ENTRY = 200


class HotRun(HeldRun):
    _retries = 0

    def begin(self, definition: Definition, new: NewRun, created: Created, done: Done) -> None:
        """Its first turn is stored together with its row."""
        self._new = new, done
        execution = self._open(definition, created)
        execution.entries.append(created)
        execution.position = 1

    # Running the workflow's code

    def advance(self) -> None:
        if self._turn is not None or self._gone or not (self._execution or self._claim):
            return
        watchdog, now = self._host.watchdog, self._host.now()
        try:
            try:
                if self._claim is not None and not self._load(self._claim, now):
                    return
                execution = watchdog.watched = self._execution
                assert execution is not None
                if self._offered is not None:
                    self._take_offered(execution, self._offered[0], now)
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

    def _end(self, execution: Execution, ended: Ended, now: int) -> None:
        ended.at = now
        if (
            self._mailbox.cancel_at is not None
            and not execution.cancelled
            and (self._cancel_came_first or ended.status is PENDING)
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
            detail = mask_end(ended, execution.metadata)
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
