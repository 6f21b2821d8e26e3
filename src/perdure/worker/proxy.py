"""Takes a run of one step forward on behalf of a worker that is not Python."""

import asyncio
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec import Raw, Struct

from perdure.authoring.activity import Activity
from perdure.core.execution import Execution
from perdure.core.loop import outside_tasks
from perdure.model import codec
from perdure.model.failure import Failure
from perdure.model.history import History
from perdure.model.journal import (
    CancelRequested,
    Completed,
    Entry,
    Failed,
    Retrying,
    Started,
    Suspended,
    decode_entries,
    encode_entries,
)
from perdure.model.records import MAX_STRIKES, Claim
from perdure.model.redacting import mask_end
from perdure.model.status import RUNNING, WAITING, Status
from perdure.model.times import SECOND
from perdure.model.writes import Turn
from perdure.worker.family import reports_for
from perdure.worker.recovery import quarantine, restore

# A stored value, or the error.
Result: TypeAlias = bytes | Exception


class Task(Struct, kw_only=True):
    task_id: str = ""
    activity: str
    args: list[Any]
    kwargs: dict[str, Any]
    run_id: str
    attempt: int
    idempotency_key: str
    metadata: dict[str, Any]
    timeout: float | None
    # Heartbeat well within this, or another worker gets the task.
    lease_seconds: float = 0


async def _elsewhere(*args: Any, **kwargs: Any) -> None:
    await asyncio.sleep(0)


@lru_cache(maxsize=256)
def _stand_in(name: str) -> Activity[..., Any]:
    return Activity(_elsewhere, name, None, None, None, None, False)


async def advance(claim: Claim, result: Result | None, now: int) -> tuple[Turn, Task | None]:
    """What to store and, if an attempt is to start, the task."""
    return await outside_tasks(lambda: _advance(claim, result, now))


def _advance(claim: Claim, result: Result | None, now: int) -> tuple[Turn, Task | None]:
    history = History(decode_entries(claim.journal))
    turn = Turn(claim.run_id, claim.token, claim.seq, b"", RUNNING, progress=result is not None)
    if claim.strikes >= MAX_STRIKES and result is None:
        turn.detail = str(quarantine(claim.run_id, history, claim.strikes))
        turn.body = encode_entries([Suspended(now, turn.detail)])
        turn.status, turn.release = Status.SUSPENDED, True
        return turn, None
    stand_in = _stand_in(claim.lane.name)
    made: list[Execution] = []

    def fresh() -> Execution:
        made.append(Execution(claim.run_id, claim.lane.name, history.created, stand_in.execute))
        return made[-1]

    try:
        return turn, _take_on(restore(fresh, history, [], now), claim, result, turn, now)
    finally:
        for execution in made:
            execution.close()


def _take_on(
    execution: Execution, claim: Claim, result: Result | None, turn: Turn, now: int
) -> Task | None:
    if execution.main is None:
        execution.deliver(Started(now, None, 0))
    if claim.mail is not None:
        turn.mail_taken = claim.mail.sent
        if claim.mail.cancel_at is not None and execution.ended is None:
            execution.deliver(CancelRequested(now))
    task = None
    for command in list(execution.pending.values()):
        activity, frozen = command.detail
        if result is None:
            task = _task(execution, activity, frozen, command.step)
            continue
        outcome: Entry
        if isinstance(result, bytes):
            outcome = Completed(now, command.step, Raw(result))
        elif (delay := activity.policy.delay_after(result, command.failures + 1)) is None:
            outcome = Failed(now, command.step, Failure.of(result))
        else:
            outcome = Retrying(now, command.step, Failure.of(result), now + round(delay * SECOND))
            turn.status, turn.release, turn.due_at = WAITING, True, outcome.due
        execution.deliver(outcome)
    entries = execution.entries
    if (ended := execution.ended) is not None:
        if ended.failure is not None:
            turn.detail = mask_end(ended, execution.metadata)[:2000]
        entries, turn.status, turn.release = [*entries, ended], ended.status, True
    turn.body, turn.effects = (
        encode_entries(entries),
        reports_for(execution.created, claim.run_id, entries),
    )
    return task


def _task(execution: Execution, activity: Activity[..., Any], frozen: Any, step: int) -> Task:
    plain = codec.stored_to_json(frozen, reveal=True) if isinstance(frozen, bytes) else frozen
    return Task(
        activity=activity.name,
        args=list(plain[0]),
        kwargs=plain[1],
        run_id=execution.caller_id,
        attempt=execution.attempt_at(step),
        idempotency_key=execution.idempotency_key(step),
        metadata=codec.stored_to_json(execution.created.metadata, reveal=True),
        timeout=activity.chosen_timeout,
    )
