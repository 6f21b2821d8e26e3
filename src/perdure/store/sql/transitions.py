"""What each kind of write does to a run. These rules hold on every database."""

from collections.abc import Iterator, Sequence

from perdure.model.journal import Ended, ResumeRequested, encode_entries, last_entry
from perdure.model.outcomes import report
from perdure.model.records import (
    DONE,
    Cancel,
    Effects,
    Outcome,
    Resume,
    Tie,
    Turn,
    Verdict,
    Write,
    split,
)
from perdure.model.status import CANCELLED, FINISHED, PENDING, STOPPED, SUCCESS, Status
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.parts import read_journals
from perdure.store.sql.schema import SEEN, RunRow

_OWN_ENDINGS = FINISHED - {CANCELLED}


def touched(writes: Sequence[Write]) -> Iterator[tuple[str, bool]]:
    """Each run that the writes name, and whether its id was made up just now."""
    for write in writes:
        if type(write) is not Turn:
            yield write.run_id, False
            continue
        yield write.run_id, write.new is not None and write.new.fresh
        if (effects := write.effects) is not None:
            yield from touched(effects.children)
            for run_id in effects.cancels:
                yield run_id, False
            if effects.parent is not None:
                yield effects.parent, False


class Transitions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._seen: set[tuple[str, str]] = set()

    async def apply(self, writes: Sequence[Write]) -> list[Verdict]:
        """The runs that they touch are already locked."""
        runs, verdicts = self._ledger.runs, []
        for write in writes:
            run = runs.get(write.run_id)
            if type(write) is Turn:
                verdict = self._refusal(run, write)
                if verdict is None:
                    run = self._turn(run, write)
                    if write.effects is not None:
                        await self._effects(run, write.effects)
                    verdict = Verdict(DONE, run.seq)
            elif run is None:
                verdict = Verdict(Outcome.NOT_FOUND)
            else:
                outcome = DONE if await self._request(run, write) else Outcome.REFUSED
                verdict = Verdict(outcome, run.seq, Status(run.status))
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
            return Verdict(Outcome.CANCEL_FIRST)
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

    async def _effects(self, run: RunRow, effects: Effects) -> None:
        runs = self._ledger.runs
        for start in effects.children:
            if (child := runs.get(start.run_id)) is None:
                self._turn(None, start)
            elif start.new is not None:
                await self._rejoin(run, child, start.new.tie)
        for run_id in effects.cancels:
            if child := runs.get(run_id):
                await self._abandon(child)
        await self._tell_parent(run, effects.reports)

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

    async def _rejoin(self, parent: RunRow, child: RunRow, tie: Tie) -> None:
        """A parent that was taken back waits again for a child that it had started."""
        ledger = self._ledger
        was_abandoned = child.tie in (Tie.NONE, Tie.RERUN)
        child.tie = tie
        ledger.changed[child.id] = child
        if child.status not in FINISHED:
            if was_abandoned and child.cancel_at is not None:
                child.tie = Tie.RERUN
        elif child.status == SUCCESS or tie is Tie.DETACHED:
            tails = await read_journals(ledger.session, [child], tails=True)
            if child.id in tails:  # else it has ended in this very transaction
                ended = last_entry(tails[child.id])
            else:
                ended = last_entry(ledger.appended(child))
            assert type(ended) is Ended
            ledger.post(parent, encode_entries([report(child.id, child.parent_step, ended)]))
        else:
            self._reopen(child, None)

    # Requests from outside

    async def _request(self, run: RunRow, request: Write) -> bool:
        if type(request) is Cancel:
            return await self._cancel(run)
        assert type(request) is Resume
        return await self._resume(run, request)

    async def _is_repeat(self, run: RunRow, request_id: str) -> bool:
        sql = "SELECT 1 FROM perdure_seen WHERE run_id = ? AND id = ?"
        key = run.id, request_id
        return key in self._seen or bool(await self._ledger.session.fetch(sql, *key))

    def _remember(self, run: RunRow, request_id: str) -> None:
        self._seen.add((run.id, request_id))
        self._ledger.add(SEEN, run.id, request_id)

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
            for child in await ledger.lock_where("parent", "= ? {lock}", run.id):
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
        self._reopen(run, request.from_step)
        return True

    def _reopen(self, run: RunRow, from_step: int | None) -> None:
        ledger = self._ledger
        ledger.record(run, ResumeRequested(ledger.now, from_step))
        if run.status in FINISHED:
            run.cancel_at = None
        elif run.cancel_at is not None:
            ledger.post(run, b"")  # a cancel that was waiting for the repair
        run.strikes, run.detail = 0, None
        ledger.release(run, PENDING, ledger.now)
