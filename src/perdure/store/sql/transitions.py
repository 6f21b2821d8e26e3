"""What each kind of write does to a run. These rules hold on every database."""

from collections.abc import Sequence

import msgspec

from perdure.model.journal import Ended, Entry, ResumeRequested, encode_entries, last_entry
from perdure.model.outcomes import report
from perdure.model.status import CANCELLED, FINISHED, PENDING, STOPPED, SUCCESS, Status
from perdure.model.writes import (
    DONE,
    Cancel,
    Effects,
    Outcome,
    Resume,
    Send,
    Tie,
    Turn,
    Verdict,
    Write,
    split,
)
from perdure.store.sql.dialect import Session
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.parts import read_tail
from perdure.store.sql.schema import GATES, SEEN, STREAM, WORKERS, RunRow

_OWN_ENDINGS = FINISHED - {CANCELLED}


def touched(writes: Sequence[Write]) -> dict[str, bool]:
    """Each run that the writes name, and whether its id was made up just now."""
    named: dict[str, bool] = {}
    for write in writes:
        if type(write) is not Turn:
            named.setdefault(write.run_id, False)
            continue
        named[write.run_id] = write.new is not None and write.new.fresh
        if (effects := write.effects) is not None:
            named |= touched(effects.children)
            others = [*effects.cancels, *(run_id for run_id, _ in effects.signals), effects.parent]
            for run_id in filter(None, others):
                named.setdefault(run_id, False)
    return named


def needs_look_up(write: Write) -> bool:
    return type(write) is Send and (write.gate is not None or not write.fresh)


async def look_up_requests(ledger: Ledger, session: Session, writes: Sequence[Write]) -> None:
    """What the rules will ask about signals and decisions, once their runs have been read."""
    sends = [write for write in writes if type(write) is Send]
    seen = [(send.run_id, send.id) for send in sends if _may_be_seen(ledger, send)]
    await ledger.look_up(session, SEEN, seen)
    await ledger.look_up(session, GATES, [(s.run_id, s.gate) for s in sends if s.gate is not None])


def _may_be_seen(ledger: Ledger, send: Send) -> bool:
    """Only a first try is made without locks, and an id that was made up for it is unseen."""
    return ledger.can_read or not send.fresh


class Transitions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def apply(self, writes: Sequence[Write]) -> list[Verdict]:
        """The runs that they touch are already locked."""
        runs, verdicts = self._ledger.runs, []
        for write in writes:
            run = runs.get(write.run_id)
            if type(write) is not Turn:
                verdict = await self._request(run, write)
            elif refusal := self._refusal(run, write):
                verdict = refusal
            elif write.effects is None:
                verdict = Verdict(DONE, self._turn(run, write).seq)
            else:
                verdict = await self._turn_with_effects(run, write, write.effects)
            verdicts.append(verdict)
        return verdicts

    # Turns

    @staticmethod
    def _refusal(run: RunRow | None, turn: Turn) -> Verdict | None:
        """The fence."""
        if turn.new is not None:
            if run is None:
                return None
            repeated = run.nonce == turn.new.nonce
            return Verdict(DONE if repeated else Outcome.EXISTS, len(split(turn.body)))
        if run is None or run.token != turn.token:
            return Verdict(Outcome.LOST)
        if run.seq != turn.seq:
            # Only the holder writes, so this turn was committed before and its reply was lost.
            return Verdict(DONE, run.seq)
        if run.cancel_at is not None and turn.status in _OWN_ENDINGS:
            return Verdict(Outcome.MAIL_FIRST)
        if turn.yields and run.mail_sent > turn.mail_taken:
            return Verdict(Outcome.MAIL_FIRST)
        return None

    def _turn(self, run: RunRow | None, turn: Turn) -> RunRow:
        ledger = self._ledger
        if run is None:
            assert turn.new is not None
            run = ledger.create(turn.run_id, turn.new)
        ledger.append(run, turn.body)
        if turn.progress:
            run.strikes = 0
        if turn.mail_taken > run.mail_taken:
            ledger.take_mail(run, turn.mail_taken)
        if turn.release:
            run.detail = turn.detail
            ledger.release(run, turn.status, turn.due_at)
        elif run.status != turn.status or run.detail != turn.detail:
            run.status, run.detail = turn.status, turn.detail
            ledger.changed[run.id] = run
        else:
            ledger.progressed[run.id] = run
        return run

    async def _turn_with_effects(self, run: RunRow | None, turn: Turn, effects: Effects) -> Verdict:
        ledger, runs = self._ledger, self._ledger.runs
        just_opened = {gate.step for gate in effects.opened}
        for step in set(effects.expired) - just_opened:
            if await ledger.find(GATES, turn.run_id, step) is None:
                return Verdict(Outcome.MAIL_FIRST)
        if effects.retires and run is not None:
            ledger.remove(WORKERS, run.owner)
        run = self._turn(run, turn)
        if not turn.body:
            run.seq += 1  # so that the fence knows a repeat of this turn too
        for start in effects.children:
            if (child := runs.get(start.run_id)) is None:
                self._turn(None, start)
            elif start.new is not None and child.parent == run.id:
                await self._rejoin(run, child, start.new.tie, last_entry(start.body))
        for run_id in effects.cancels:
            # A fork's journal also names the children of the run that it was copied from.
            if (child := runs.get(run_id)) and child.parent == run.id:
                await self._abandon(child)
        for run_id, message in effects.signals:
            if (other := runs.get(run_id)) and other.status not in FINISHED:
                ledger.post(other, message)
        if effects.received is not None:
            self._remember(run, effects.received)
        self._publish(run, effects)
        if effects.restart:
            run.base, run.size = run.seq, 0
            ledger.append(run, effects.restart)
            ledger.changed[run.id] = run
        await self._tell_parent(
            run, effects.reports if effects.parent_step == run.parent_step else []
        )
        return Verdict(DONE, run.seq)

    def _publish(self, run: RunRow, effects: Effects) -> None:
        """What a turn shows to readers outside its journal."""
        ledger = self._ledger
        owner = ledger.runs.get(run.parent or "") if effects.streams_to_parent else run
        if effects.chunks and owner is not None:
            for chunk in effects.chunks:
                owner.emitted += 1
                ledger.add(
                    STREAM, owner.id, owner.emitted, chunk.at, chunk.step, chunk.value or b""
                )
            ledger.changed[owner.id] = owner
        ledger.index(run, effects.searchable)
        for gate in effects.opened:
            text = msgspec.json.encode(gate).decode()
            ledger.put(GATES, run.id, gate.step, gate.opened_at, gate.due_at, gate.assignee, text)
        for step in effects.closed:
            ledger.remove(GATES, run.id, step)

    # Parents and children

    async def _tell_parent(self, child: RunRow, reports: list[bytes]) -> None:
        ledger = self._ledger
        if child.tie == Tie.RERUN and child.status in FINISHED:
            child.tie = Tie.ATTACHED
            self._reopen(child, None)
        elif reports and child.tie != Tie.NONE and child.parent is not None:
            await ledger.lock([child.parent])
            if (parent := ledger.runs.get(child.parent)) and parent.status not in FINISHED:
                for message in reports:
                    ledger.post(parent, message)

    async def _abandon(self, child: RunRow) -> None:
        child.tie = Tie.NONE
        self._ledger.changed[child.id] = child
        await self._cancel(child)

    async def _rejoin(self, parent: RunRow, child: RunRow, tie: Tie, request: Entry) -> None:
        """A parent that was taken back waits again for a child that it had started."""
        ledger = self._ledger
        was_abandoned = child.tie in (Tie.NONE, Tie.RERUN)
        child.tie = tie
        ledger.changed[child.id] = child
        if child.status not in FINISHED:
            if was_abandoned and child.cancel_at is not None:
                child.tie = Tie.RERUN
        elif child.status == SUCCESS or tie is Tie.DETACHED:
            ended = last_entry(await read_tail(ledger.session, child) or ledger.appended(child))
            assert type(ended) is Ended
            ledger.post(parent, encode_entries([report(child.id, child.parent_step, ended)]))
        else:
            self._reopen(child, request if type(request) is ResumeRequested else None)

    # Requests from outside

    async def _request(self, run: RunRow | None, request: Write) -> Verdict:
        if run is None and type(request) is Send and request.start is not None:
            run = self._turn(None, request.start)
        if run is None:
            return Verdict(Outcome.NOT_FOUND)
        if type(request) is Send:
            outcome = await self._send(run, request)
        elif type(request) is Resume:
            outcome = DONE if await self._resume(run, request) else Outcome.REFUSED
        elif type(request) is Cancel:
            outcome = DONE if await self._cancel(run) else Outcome.REFUSED
        else:
            outcome = self._forget(run)
        return Verdict(outcome, run.seq, Status(run.status))

    async def _is_repeat(self, run: RunRow, request_id: str) -> bool:
        return await self._ledger.find(SEEN, run.id, request_id) is not None

    def _remember(self, run: RunRow, request_id: str) -> None:
        self._ledger.put(SEEN, run.id, request_id)

    async def _send(self, run: RunRow, request: Send) -> Outcome:
        ledger = self._ledger
        if _may_be_seen(ledger, request) and await self._is_repeat(run, request.id):
            return DONE if request.fresh else Outcome.REPEATED
        if request.start and request.start.new and request.start.new.lane.name != run.name:
            return Outcome.EXISTS
        if run.status in FINISHED:
            return Outcome.REFUSED
        if request.gate is not None:
            gate = await ledger.find(GATES, run.id, request.gate)
            if gate is None or (gate.due_at is not None and gate.due_at <= ledger.now):
                return Outcome.REFUSED
            ledger.remove(GATES, run.id, request.gate)
        self._remember(run, request.id)
        ledger.post(run, request.body)
        return DONE

    def _forget(self, run: RunRow) -> Outcome:
        if run.name is not None or run.parent is not None:
            return Outcome.REFUSED
        self._ledger.delete(run)
        return DONE

    async def _cancel(self, run: RunRow) -> bool:
        ledger = self._ledger
        if run.status in FINISHED:
            return run.status == CANCELLED
        if run.started_at is not None and run.status != Status.SUSPENDED:
            if run.cancel_at is None:
                run.cancel_at = ledger.now
                ledger.post(run, b"")
            return True
        # With no code that has run or can run, there is no clean-up to wait for.
        ended = Ended(ledger.now, CANCELLED)
        ledger.record(run, ended)
        run.cancel_at, run.detail = ledger.now, None
        ledger.release(run, CANCELLED, None)
        if run.started_at is not None:
            for gate in await ledger.session.select(GATES, "WHERE run_id = ?", run.id):
                ledger.remove(GATES, run.id, gate.step)
            await ledger.lock_where("parent", "= ? {lock}", run.id)
            # From the ledger, which also has those that this transaction has started.
            for child in [row for row in ledger.runs.values() if row.parent == run.id]:
                if child.tie in (Tie.ATTACHED, Tie.RERUN) and child.status not in FINISHED:
                    await self._abandon(child)
        await self._tell_parent(run, [encode_entries([report(run.id, run.parent_step, ended)])])
        return True

    async def _resume(self, run: RunRow, request: Resume) -> bool:
        request_id = f"resume {request.nonce}"
        if await self._is_repeat(run, request_id):
            return True
        if run.status not in STOPPED or (run.status == SUCCESS and not request.from_step):
            return False
        self._remember(run, request_id)
        self._reopen(run, ResumeRequested(self._ledger.now, request.from_step))
        return True

    def _reopen(self, run: RunRow, request: ResumeRequested | None) -> None:
        """Without a request it is a retry, which repeats no at-most-once step."""
        ledger = self._ledger
        if request is not None:
            ledger.record(run, request)
        if run.status in FINISHED:
            run.cancel_at = None
        elif run.cancel_at is not None:
            ledger.post(run, b"")  # a cancel that was waiting for the repair
        run.strikes, run.detail = 0, None
        ledger.release(run, PENDING, ledger.now)
