"""Says in a sentence what a run is doing, or what it waits for."""

from perdure.client.base import ClientBase
from perdure.client.describing import read_history, steps_of
from perdure.client.waiting import unserved
from perdure.model.history import load_metadata
from perdure.model.journal import Kind
from perdure.model.records import AND_FOR, FullLimit, Peer, RunRecord
from perdure.model.status import FINISHED, Status
from perdure.model.times import describe_duration, describe_time, to_micros, to_seconds
from perdure.model.views import StepInfo
from perdure.model.writes import Gate

_MOST_NAMED = 5
_DEEPEST = 8
_ENDINGS = {Status.SUCCESS: "succeeded", Status.FAILED: "failed", Status.CANCELLED: "was cancelled"}


class Why(ClientBase):
    async def why(self, run_id: str) -> str:
        """What the run is doing or waiting for, followed down through its children."""
        state = await self._state(run_id, await (await self._open()).store.peers(), 0)
        return f"Run {run_id} {state}{'' if state.endswith(('.', '?')) else '.'}"

    async def _state(self, run_id: str, peers: list[Peer], depth: int) -> str:
        """The words that follow the run's name."""
        run, journal, _ = await self._journal(run_id)
        cause = f": {' '.join(run.detail.split())}" if run.detail else ""
        if run.status in FINISHED:
            return f"{_ENDINGS[run.status]} at {describe_time(run.finished_at or 0)}{cause}"
        if run.status is Status.SUSPENDED:
            return f"is suspended until someone resumes or cancels it{cause}"
        state = await self._unfinished(run, journal, peers, depth)
        return f"is being cancelled, and {state}" if run.cancel_at else state

    async def _unfinished(
        self, run: RunRecord, journal: bytes, peers: list[Peer], depth: int
    ) -> str:
        holder = next((p for p in peers if p.worker_id == run.owner and p.alive), None)
        nobody = None if holder else unserved(run, peers)
        also = f", but {nobody}" if nobody else ""
        if run.owner and not holder:
            lost = f"was with the worker {run.owner}, which has stopped answering"
            return f"{lost}, and waits to be taken over{also}"
        if run.status is Status.PENDING and run.schedule and run.detail:
            return await self._behind_schedule(run, run.schedule)
        if run.due_at is not None and run.due_at <= (await self._open()).store.now():
            return f"cannot go on: {nobody}" if nobody else await self._queued(run)
        if run.status is Status.PENDING and run.due_at is not None:
            return f"waits for its start time, {describe_time(run.due_at)}{also}"
        steps = _open_steps(run, journal)
        if holder and run.status is Status.RUNNING:
            own = [step for step in steps if not step.child_run_id and step.kind == Kind.ACTIVITY]
            names = [_attempt(step) for step in own if step.status is Status.RUNNING]
            what = f" {_some(names)}" if names else ""
            return f"is running{what} on the worker {holder.worker_id} ({holder.host})"
        return f"waits for {await self._awaited(run, steps, peers, depth)}{also}"

    async def _behind_schedule(self, run: RunRecord, schedule_id: str) -> str:
        for stored in await (await self._open()).store.schedules(schedule_id):
            state, most = stored.state, stored.spec.max_instances
            if state.tripped:
                return f"waits for {run.detail}, which is paused: {state.paused}"
            if state.active:
                return f"waits for {run.detail}, which runs {most} at a time: {_some(state.active)}"
        return f"waits for {run.detail}"

    async def _queued(self, run: RunRecord) -> str:
        if full := await (await self._open()).store.full_limits(run.run_id):
            return "is held by " + ", and by ".join(_limit(limit, run) for limit in full)
        return "is ready, and waits for a worker to have room for it"

    async def _awaited(
        self, run: RunRecord, steps: list[StepInfo], peers: list[Peer], depth: int
    ) -> str:
        store, detail = (await self._open()).store, run.detail or "a message"
        gates = await store.gates(run.run_id, None, _MOST_NAMED)
        waits = [_person(gate) for gate in gates]
        retries = [step for step in steps if step.error and step.due_at and not step.child_run_id]
        if retry := min(retries, key=lambda step: step.due_at or 0, default=None):
            waits.append(_retry(retry))
        if children := {step.child_run_id: step for step in steps if step.child_run_id}:
            # One that cannot move says more than one that is busy.
            stuck = (found.run_id for _, found in await store.held_up([run.run_id]))
            child_id = next((key for key in stuck if key in children), next(iter(children)))
            step, others = children[child_id], len(children) - 1
            what = f"the {step.kind} {step.name!r} in run {child_id}"
            what = f"{others + 1:,} runs, among them {what}" if others else what
            if depth < _DEEPEST:
                what += f", which {await self._state(child_id, peers, depth + 1)}"
            waits.append(what)
        # Timers and signals are known only by the worker's own note.
        told = ("the approval ", "a retry of ", f"the {Kind.CHILD} ", f"the {Kind.ACTIVITY} ")
        noted = [wait for wait in detail.split(AND_FOR) if not (waits and wait.startswith(told))]
        return AND_FOR.join([*noted, *waits])


def _open_steps(run: RunRecord, journal: bytes) -> list[StepInfo]:
    if (history := read_history(journal)) is None or history.ended is not None:
        return []
    detached = {step for step, entry in history.delegated.items() if entry.detached}
    steps = steps_of(history, load_metadata(history.created), run.status)
    return [step for step in steps if step.finished_at is None and step.step_id not in detached]


def _some(names: list[str], total: int = 0) -> str:
    more = max(total, len(names)) - len(names[:_MOST_NAMED])
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more else "")


def _attempt(step: StepInfo) -> str:
    return f"{step.name} (attempt {step.attempts})" if step.attempts > 1 else step.name


def _retry(step: StepInfo) -> str:
    assert step.due_at is not None
    when, error = describe_time(to_micros(step.due_at)), " ".join(str(step.error).split())
    return f"a retry of {step.name} at {when}, after attempt {step.attempts} failed with {error}"


def _person(gate: Gate) -> str:
    until = f" before {describe_time(gate.due_at)}" if gate.due_at else ""
    who = repr(gate.assignee) if gate.assignee else "a person"
    return f"{who} to decide the approval {gate.name!r}{until}"


def _limit(full: FullLimit, run: RunRecord) -> str:
    (kind, _, name), limits = full.scope.partition(" "), full.limits
    owner = f"the limit of the {kind} {name!r}"
    if full.bound == "rate":
        span = describe_duration(to_seconds("per", limits.per))
        return f"{owner}, {limits.rate:,} starts per {span}, until {describe_time(full.open_at)}"
    most = f"{limits.concurrency} at once"
    if full.bound == "per_key":
        most = f"{limits.per_key} at once with the key {run.key!r}"
    return f"{owner}, {most}, whose slots are with {_some(full.holders, full.taken)}"
