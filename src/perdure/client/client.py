"""`Client`: starts runs, waits for them, and looks into and controls them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from perdure.authoring.activity import Activity
from perdure.authoring.calls import running_execution
from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.authoring.workflow import Workflow
from perdure.client import describing, starting
from perdure.client.events import Trail
from perdure.client.waiting import Waiters, hold_ups, read_stop
from perdure.core.execution import TIMERS
from perdure.model.errors import (
    InvalidInput,
    PerdureError,
    RunConflict,
    RunNotFound,
    did_you_mean,
)
from perdure.model.journal import Called, Entry, decode_entries, encode_entries
from perdure.model.limits import MAX_PAGE, check_name
from perdure.model.outcomes import result_of
from perdure.model.records import (
    DONE,
    Cancel,
    DefinitionInfo,
    Lane,
    Outcome,
    Peer,
    Resume,
    RunFilter,
    RunRecord,
    first_turn,
    new_token,
)
from perdure.model.status import STOPPED, Status
from perdure.model.times import SECOND, Duration, to_seconds
from perdure.model.views import Event, RunInfo, RunStatus, WorkerInfo
from perdure.store.link import Link, Pace
from perdure.store.url import parse_url

if TYPE_CHECKING:
    from perdure.worker.worker import Worker

R = TypeVar("R")


class Client:
    """Use it as `async with Client() as client`. With `auto_start_worker`, it also serves runs."""

    def __init__(self, database_url: str | None = None, *, auto_start_worker: bool = False) -> None:
        self._url = parse_url(database_url)
        self._worker: Worker | None = None
        if auto_start_worker:
            from perdure.worker import worker

            self._worker = worker.Worker(database_url)
        self._opening = asyncio.Lock()
        self._link: Link | None = None
        self._waiters: Waiters | None = None

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(self) -> Link:
        if running_execution() is not None:
            raise PerdureError("workflow code cannot use a Client; move that into an @activity")
        if self._link is not None:
            return self._link
        async with self._opening:
            if self._link is None:
                link = await Link.open(self._url)
                try:
                    if self._worker is not None:
                        await self._worker.start()
                except BaseException:
                    await link.close()
                    raise
                self._link, self._waiters = link, Waiters(link)
            return self._link

    async def close(self) -> None:
        if self._link is None:
            return
        try:
            if self._worker is not None:
                await self._worker.stop()
        finally:
            link, waiters, self._link, self._waiters = self._link, self._waiters, None, None
            if link is not None and waiters is not None:
                await waiters.close()
                await link.close()

    # Starting

    async def start_workflow(
        self,
        workflow: object,
        input_data: Any = None,
        *,
        run_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        queue: str | None = None,
        priority: int = 0,
        delay: Duration = 0,
        allow_unknown: bool = False,
        connection: Any = None,
    ) -> str:
        """Returns the run's id once the start is on disk. A known `run_id` joins that run.

        `allow_unknown` accepts a name that no worker has registered yet. With `connection`, the
        run is stored in that open transaction, and starts only if it commits.
        """
        wait = round(to_seconds("the delay", delay) * SECOND) if delay else 0
        link = await self._open()
        target = await starting.resolve(link.store, workflow, input_data, allow_unknown)
        run_id, new, created = starting.prepare(
            link.store, target, run_id, metadata, queue, priority
        )
        if connection is not None:
            start = first_turn(run_id, new, encode_entries([created]), new.created_at + wait)
            if first := await link.store.start_within(connection, start):
                starting.check_same_start(run_id, target, first)
            for worker in link.workers:
                worker.expect_work()
        elif (await starting.submit(link, run_id, new, created, wait)).outcome is not DONE:
            starting.check_same_start(run_id, target, await link.store.first_entry(run_id))
        return run_id

    async def schedule_delayed_workflow(
        self, /, workflow: object, delay_seconds: Duration, input_data: Any = None, **options: Any
    ) -> str:
        """`start_workflow` with a delay."""
        return await self.start_workflow(workflow, input_data, delay=delay_seconds, **options)

    @overload
    async def run_workflow(
        self,
        workflow: Workflow[..., R] | Activity[..., R],
        input_data: Any = None,
        *,
        timeout: Duration | None = None,
        **options: Any,
    ) -> R: ...
    @overload
    async def run_workflow(
        self,
        workflow: str | type,
        input_data: Any = None,
        *,
        timeout: Duration | None = None,
        **options: Any,
    ) -> Any: ...
    async def run_workflow(
        self,
        workflow: object,
        input_data: Any = None,
        *,
        timeout: Duration | None = None,
        **options: Any,
    ) -> Any:
        """`start_workflow`, with the same options, and then `get_workflow_result`."""
        patience = None if timeout is None else to_seconds("timeout", timeout)
        if options.get("connection") is not None:
            raise InvalidInput(
                "a run in your transaction starts after its commit: use start_workflow"
            )
        run_id = await self.start_workflow(workflow, input_data, **options)
        known = workflow if isinstance(workflow, Definition) else None
        return await self._result(run_id, patience, known)

    # Waiting

    async def get_workflow_result(self, run_id: str, timeout: Duration | None = None) -> Any:
        """Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowSuspended` or `TimeoutError`."""
        patience = None if timeout is None else to_seconds("timeout", timeout)
        return await self._result(_run_id(run_id), patience, None)

    async def _result(self, run_id: str, timeout: float | None, known: Definition | None) -> Any:
        link = await self._open()
        assert self._waiters is not None
        if timeout is None:
            lane, last = await self._waiters.wait(run_id)
        else:
            try:
                async with asyncio.timeout(timeout):
                    lane, last = await self._waiters.wait(run_id)
            except TimeoutError:
                lane, last = await self._last_look(link, run_id, timeout)
        definition = known or _definition(lane)
        return result_of(run_id, last, definition.signature.hints["return"] if definition else Any)

    async def _last_look(self, link: Link, run_id: str, timeout: float) -> tuple[Lane, Entry]:
        state = "has not finished"
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                for stop in (await link.store.progress([run_id])).stopped:
                    return read_stop(stop)
                (info,) = await self._describe([await self._record(run_id)])
                info.waiting_for = await self._hold_up(run_id) or info.waiting_for
                state = f"is {info.status}{f' ({info.waiting_for})' if info.waiting_for else ''}"
        raise TimeoutError(f"after {timeout:g}s, run {run_id} {state}") from None

    # Looking

    async def get_workflow_status(self, run_id: str) -> RunStatus:
        run, journal, _ = await self._journal(run_id)
        peers, now = await self._peers_for([run]), (await self._open()).store.now()
        status = describing.run_status(run, journal, _definition(run.lane), peers, now)
        if run.status not in STOPPED and any(step.child_run_id for step in status.steps):
            status.waiting_for = await self._hold_up(run_id) or status.waiting_for
        return status

    async def _hold_up(self, run_id: str) -> str | None:
        return (await hold_ups((await self._open()).store, [run_id])).get(run_id)

    async def get_workflow_events(self, run_id: str) -> list[Event]:
        """The audit trail, oldest first."""
        _, journal, _ = await self._journal(run_id)
        return Trail().read(_entries(run_id, journal))

    async def watch_workflow(self, run_id: str) -> AsyncIterator[list[Event]]:
        """The audit trail so far, then each new batch of events until the run stops."""
        trail, pace, seq = Trail(), Pace(0.1), 0
        while True:
            first = seq == 0
            run, journal, seq = await self._journal(run_id, seq)
            if (events := trail.read(_entries(run_id, journal))) or first:
                yield events
            if run.status in STOPPED:
                return
            await pace.sleep()

    async def list_workflows(
        self,
        status: Status | str | None = None,
        name: str | None = None,
        *,
        limit: int = 100,
        before: str | None = None,
    ) -> list[RunInfo]:
        """Newest first. For the next page, pass the last run's id as `before`."""
        if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
            raise InvalidInput(f"limit must be from 1 to {MAX_PAGE:,}, not {limit!r}")
        wanted = RunFilter(
            status=None if status is None else Status(status),
            name=None if name is None else check_name("a workflow's name", name),
            limit=limit,
            before=None if before is None else _run_id(before),
        )
        return await self._describe(await (await self._open()).store.list_runs(wanted))

    async def list_definitions(self) -> list[DefinitionInfo]:
        """The workflows and activities that workers have registered, now or earlier."""
        stored = await (await self._open()).store.definitions()
        return sorted(stored, key=lambda info: (info.kind != "workflow", info.name))

    async def list_workers(self) -> list[WorkerInfo]:
        peers = await (await self._open()).store.peers()
        return [describing.worker_info(peer) for peer in peers if peer.alive]

    # Controlling

    async def cancel_workflow(self, run_id: str) -> bool:
        """True if the run is or will be cancelled, and False if it had already ended otherwise."""
        link = await self._open()
        verdict = await link.batcher.write(Cancel(_run_id(run_id)))
        if verdict.outcome is Outcome.NOT_FOUND:
            raise RunNotFound(run_id)
        return verdict.outcome is Outcome.DONE

    async def resume_workflow(self, run_id: str, from_step: int | str | None = None) -> None:
        """Go on with a failed, cancelled or suspended run.

        `from_step`, a step's id or name, also runs that step and what depends on it again.
        """
        link = await self._open()
        step = None if from_step is None else await self._find_step(run_id, from_step)
        verdict = await link.batcher.write(Resume(_run_id(run_id), new_token(), step))
        if verdict.outcome is Outcome.NOT_FOUND:
            raise RunNotFound(run_id)
        if verdict.outcome is Outcome.REFUSED:
            way = "name a step to run it again from there"
            if verdict.status is not Status.SUCCESS:
                way = "only a failed, cancelled or suspended run can be resumed"
            raise RunConflict(f"run {run_id} is {verdict.status}; {way}")

    async def _find_step(self, run_id: str, wanted: int | str) -> int:
        history = describing.read_history((await self._journal(run_id))[1])
        calls = [e for e in (history.entries if history else ()) if type(e) is Called]
        named = [call.step for call in calls if call.name == wanted and call.kind not in TIMERS]
        found = named or [call.step for call in calls if str(call.step) == str(wanted)]
        if not found:
            advice = did_you_mean(str(wanted), (c.name for c in calls if c.kind not in TIMERS))
            raise InvalidInput(f"run {run_id} has no step {wanted!r}.{advice}")
        if len(found) > 1:
            ids = ", ".join(map(str, found[:10])) + (", ..." if len(found) > 10 else "")
            raise InvalidInput(f"run {run_id} has several steps {wanted!r}; give one's id: {ids}")
        return found[0]

    async def _record(self, run_id: str) -> RunRecord:
        run = await (await self._open()).store.get_run(_run_id(run_id))
        if run is None:
            raise RunNotFound(run_id)
        return run

    async def _journal(self, run_id: str, seq: int = 0) -> tuple[RunRecord, bytes, int]:
        found = await (await self._open()).store.read_journal(_run_id(run_id), seq)
        if found is None:
            raise RunNotFound(run_id)
        return found

    async def _peers_for(self, runs: list[RunRecord]) -> list[Peer]:
        needed = any(run.due_at is not None for run in runs)
        return await (await self._open()).store.peers() if needed else []

    async def _describe(self, runs: list[RunRecord]) -> list[RunInfo]:
        peers, now = await self._peers_for(runs), (await self._open()).store.now()
        return [describing.run_info(run, peers, now) for run in runs]


def _run_id(run_id: str) -> str:
    return check_name("a run id", run_id)


def _definition(lane: Lane) -> Definition | None:
    with suppress(InvalidInput):  # two share the name, and neither is needed to read the run
        return registry.find(lane.kind, lane.name, lane.version)
    return None


def _entries(run_id: str, journal: bytes) -> list[Entry]:
    try:
        return decode_entries(journal)
    except ValueError as error:
        raise PerdureError(f"the journal of run {run_id!r} cannot be read: {error}") from None
