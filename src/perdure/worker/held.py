"""A held run's writes: one turn at a time, acted on only after its commit."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.core.execution import Execution
from perdure.model.errors import StoreUnavailable
from perdure.model.exceptions import readable
from perdure.model.journal import (
    Begun,
    Called,
    Completed,
    Delegated,
    Entry,
    Failed,
    Kind,
    Suspended,
    decode_entries,
    encode_entries,
)
from perdure.model.lanes import Lane
from perdure.model.records import Claim, Mail
from perdure.model.status import STOPPED, SUCCESS, WAITING, Status
from perdure.model.times import SECOND
from perdure.model.writes import DONE, Effects, NewRun, Outcome, Send, Turn, Verdict, first_turn
from perdure.store.batcher import Done
from perdure.worker.driver import Driver
from perdure.worker.family import Family
from perdure.worker.mailbox import Mailbox
from perdure.worker.recovery import (
    why_suspended,
)
from perdure.worker.steps import Attempt

if TYPE_CHECKING:
    from perdure.worker.host import Host

log = logging.getLogger("perdure")

_LONGEST_DETAIL = 2000
_OUTCOMES = frozenset({Completed, Failed})


class HeldRun(Driver, ABC):
    """At most one of its turns is being written; what happens meanwhile waits for the next."""

    # Most runs never change these.
    must_leave = _was_refused = _cancel_came_first = False
    # A message from this process, which skips the inbox, and who waits for it to be stored.
    _offered: tuple[Send, Done] | None = None
    # Other mail has crossed with a turn, which costs a replay.
    _has_rivals = False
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

    def take_over(self, claim: Claim) -> None:
        self._claim, self._seq = claim, claim.seq
        if claim.mail_taken or self._mailbox.taken:
            self._mailbox = Mailbox(claim.mail_taken)
        if claim.mail is not None:
            self._mailbox.add(claim.mail)

    @property
    def replay_length(self) -> int:
        return self._execution.position if self._execution else 0

    @abstractmethod
    def advance(self) -> None:
        """Deliver all that has happened and submit what follows. Call it from a plain callback."""

    # What happens to it

    def receive(self, mail: Mail) -> None:
        if self._mailbox.add(mail):
            self._host.schedule(self)

    def offer(self, send: Send, done: Done) -> bool:
        if self._turn is not None or self._execution is None or self._has_rivals:
            return False
        if self.attempts or self._mailbox.outcomes:  # a refused turn would cut its steps off
            return False
        if self._offered is not None:  # several at once keep their order in the inbox
            self._settle_offered(None)
        if not self._host.link.batcher.is_idle:  # it may hold earlier mail
            return False
        self._offered = send, done
        self._host.schedule(self)
        return True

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

    # Before the commit

    def _take_offered(self, execution: Execution, send: Send, now: int) -> None:
        """As the first trigger of its turn, which then holds it whatever the code does."""
        timer = execution.next_due()
        if self._mailbox.has_mail or (timer is not None and (timer.due or 0) <= now):
            self._settle_offered(None)
        else:
            (message,) = decode_entries(send.body)
            message.at = now
            execution.deliver(message)

    def _settle_offered(self, result: Verdict | StoreUnavailable | None) -> None:
        """With no result it goes by the inbox, where its id shows if it was stored after all."""
        assert self._offered is not None
        (send, done), self._offered = self._offered, None
        if result is None:
            self._host.link.batcher.submit(replace(send, fresh=False), done)
        else:
            done(result)

    def _set_alarm(self, at: int | None, now: int) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if at is not None:
            host = self._host
            self._alarm = host.loop.call_later(
                (at - now) / SECOND, host.check_mail_then_advance, self
            )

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
        # Only once, or a stream of signals that the code ignores would keep it from ending.
        yields = status is SUCCESS and not self._was_refused
        if self._offered is not None:
            effects, yields = effects or Effects(), True
            effects.received = self._offered[0].id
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
            yields,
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
        stored = type(result) is Verdict and result.outcome is DONE
        if self._offered is not None:
            outage = result if isinstance(result, StoreUnavailable) else None
            self._settle_offered(Verdict(DONE, turn.seq) if stored else outage)
            if stored:  # the sender goes first, and so hears of the run's end without a read
                host.loop.call_soon(HeldRun._committed, self, result)
                return
        if isinstance(result, StoreUnavailable) and not (self._gone or turn.new):
            host.link.batcher.submit(turn, self._committed)
            return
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
        if self._was_refused:
            self._was_refused = self._cancel_came_first = False
        if turn.effects is not None and turn.effects.restart:
            self._close()
            self._claim = Claim(self.run_id, self.lane, self.token, self._seq, turn.effects.restart)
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
        journal = decode_entries(claim.journal)
        own = {e.step for e in journal if type(e) is Called and e.kind is Kind.ACTIVITY}
        own -= {e.step for e in journal if type(e) is Delegated}  # theirs are still in the inbox
        self._mailbox.outcomes.extend(outcome for outcome in outcomes if outcome.step in own)
        self._mailbox.put_first(unstored.expired)
        self._was_refused = self._has_rivals = True
        self._cancel_came_first = self._mailbox.cancel_at is not None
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
        if self._offered is not None and self._turn is None:
            self._settle_offered(None)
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
