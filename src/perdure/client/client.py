"""`Client`: starts runs, waits for them, and looks into and controls them."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar, overload

from perdure.authoring.activity import Activity
from perdure.authoring.definition import Definition
from perdure.authoring.workflow import Workflow
from perdure.client import describing, starting
from perdure.client.base import definition_for, read_entries
from perdure.client.events import Trail
from perdure.client.exporting import Exporting
from perdure.client.forking import forked_journal
from perdure.client.keys import Keys
from perdure.client.messaging import Messaging
from perdure.client.pruning import Pruning
from perdure.client.scheduling import Scheduling
from perdure.client.specs import Specs
from perdure.client.why import Why
from perdure.model import codec
from perdure.model.errors import (
    InvalidInput,
    RunConflict,
    RunNotFound,
    did_you_mean,
)
from perdure.model.history import History
from perdure.model.inputs import as_object
from perdure.model.journal import TIMERS, Called, Entry, Shown, encode_entries
from perdure.model.limits import check_name, check_page
from perdure.model.outcomes import result_of
from perdure.model.records import DefinitionInfo, RunFilter, new_token, search_text
from perdure.model.status import STOPPED, Status
from perdure.model.times import SECOND, Duration, to_seconds
from perdure.model.views import Event, RunInfo, RunStatus, WorkerInfo
from perdure.model.writes import DONE, Cancel, Outcome, Resume, first_turn
from perdure.store.link import Pace

R = TypeVar("R")


class Client(Exporting, Keys, Messaging, Pruning, Scheduling, Specs, Why):
    """Use it as `async with Client() as client`. With `auto_start_worker`, it also serves runs."""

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
        key: str | None = None,
        delay: Duration = 0,
        version: str | int | None = None,
        allow_unknown: bool = False,
        connection: Any = None,
    ) -> str:
        """Returns the run's id once the start is on disk. A known `run_id` joins that run.

        Higher priorities start first. Runs with different keys, such as tenants, take turns.
        By name, it starts the latest version unless `version` names another.
        `allow_unknown` accepts a name that no worker has registered yet. With `connection`, the
        run is stored in that open transaction, and starts only if it commits.
        """
        wait = round(to_seconds("the delay", delay) * SECOND) if delay else 0
        link = await self._open()
        if isinstance(workflow, Definition) and version is None:
            target = starting.target_of(workflow, input_data)
        else:
            target = await starting.resolve(
                link.store, workflow, input_data, allow_unknown, version
            )
        run_id, new, created = starting.prepare(
            link.store, target, run_id, metadata, queue, priority, key
        )
        if target.debounce and new.fresh:
            if connection is not None:
                raise InvalidInput(
                    f"{target.name} is debounced, so a start in a transaction needs a run_id"
                )
            due_at = new.created_at + max(wait, round(target.debounce * SECOND))
            return await link.store.start_debounced(
                first_turn(run_id, new, encode_entries([created]), due_at)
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
        lane, last = await self._wait(run_id, patience)
        return _result(
            run_id, last, workflow if isinstance(workflow, Definition) else definition_for(lane)
        )

    # Waiting

    async def get_workflow_result(self, run_id: str, timeout: Duration | None = None) -> Any:
        """Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowSuspended` or `TimeoutError`."""
        patience = None if timeout is None else to_seconds("timeout", timeout)
        await self._open()
        lane, last = await self._wait(_run_id(run_id), patience)
        return _result(run_id, last, definition_for(lane))

    # Looking

    async def get_workflow_status(self, run_id: str) -> RunStatus:
        run, journal, _ = await self._journal(run_id)
        peers, now = await self._peers_for([run]), (await self._open()).store.now()
        status = describing.run_status(run, journal, definition_for(run.lane), peers, now)
        if run.status not in STOPPED and any(step.child_run_id for step in status.steps):
            status.waiting_for = await self._hold_up(run_id) or status.waiting_for
        return status

    async def get_workflow_events(self, run_id: str) -> list[Event]:
        """The audit trail, oldest first."""
        _, journal, _ = await self._journal(run_id, 0)
        return Trail().read(read_entries(run_id, journal))

    async def watch_workflow(self, run_id: str) -> AsyncIterator[list[Event]]:
        """The audit trail so far, then each new batch of events until the run stops."""
        trail, pace = Trail(), Pace(0.1)
        seq: int | None = None
        while True:
            first = seq is None
            run, journal, seq = await self._journal(run_id, seq)
            if (events := trail.read(read_entries(run_id, journal))) or first:
                yield events
            if run.status in STOPPED:
                return
            await pace.sleep()

    async def list_workflows(
        self,
        status: Status | str | None = None,
        name: str | None = None,
        *,
        schedule_id: str | None = None,
        search: Mapping[str, Any] | None = None,
        parent_run_id: str | None = None,
        limit: int = 100,
        before: str | None = None,
    ) -> list[RunInfo]:
        """Newest first. For the next page, pass the last run's id as `before`."""
        terms = as_object("search", search).items()
        wanted = RunFilter(
            status=None if status is None else Status(status),
            name=None if name is None else check_name("a workflow's name", name),
            search={check_name("a searchable name", k): search_text(v) for k, v in terms},
            parent=None if parent_run_id is None else _run_id(parent_run_id),
            schedule=None if schedule_id is None else check_name("a schedule's id", schedule_id),
            limit=check_page(limit),
            before=None if before is None else _run_id(before),
        )
        return await self._describe(await (await self._open()).store.list_runs(wanted))

    async def list_definitions(self) -> list[DefinitionInfo]:
        """The workflows and activities that workers have registered, now or earlier."""
        stored = await (await self._open()).store.definitions()
        return sorted(stored, key=lambda info: (info.kind != "workflow", info.name))

    async def list_workers(self) -> list[WorkerInfo]:
        peers = await (await self._open()).store.peers()
        return [
            describing.worker_info(peer) for peer in peers if peer.alive and not peer.holds_one_task
        ]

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

    async def fork_workflow(
        self,
        run_id: str,
        from_step: int | str | None = None,
        input_data: Any = None,
        *,
        new_run_id: str | None = None,
    ) -> str:
        """A new run that keeps what does not depend on `from_step`, and returns its id.

        `input_data` replaces the values that it names, and a step whose arguments change with them
        runs again. With no step, a run that failed goes on from there, and any other starts over.
        """
        if remote := (link := await self._open()).remote:
            plain = codec.canonical(
                codec.to_json(as_object("the input", input_data), reveal=True), untagged=True
            )
            fork_id = new_run_id or starting.new_run_id(link.store.now())
            return await remote.fork(run_id, from_step, plain, fork_id)
        source, journal, _ = await self._journal(run_id)
        history, lane = describing.read_history(journal), source.lane
        if history is None or history.created.call or history.created.question:
            raise RunConflict(f"run {run_id} is not one that can be forked")
        step = None if from_step is None else await self._find_step(run_id, from_step)
        definition = definition_for(lane, history.created.origin)
        hint = definition.signature.argument_hint if definition else Any
        changes = as_object("the input", input_data)
        data = dict(codec.load(history.created.input, hint, strict=False)) | changes
        version = lane.version if lane.kind == "workflow" else None
        target = await starting.resolve(link.store, definition or lane.name, data, True, version)
        fork_id, new, created = starting.prepare(
            link.store, target, new_run_id, None, lane.queue, lane.priority, source.key
        )
        created.origin = history.created.origin
        if not changes:
            created.input = history.created.input
        body = forked_journal(run_id, journal, history, created, step, bool(changes))
        if body.count(b"\n") > 1:
            kept = {name: value for name, value in history.searchable.items() if value is not None}
            new.searchable = kept | (new.searchable or {})
        verdict = await link.batcher.write(first_turn(fork_id, new, body, new.created_at))
        if verdict.outcome is not DONE:
            first = await link.store.first_entry(fork_id)
            if (
                first is None
                or History(read_entries(fork_id, first[1])).created.forked_from != run_id
            ):
                raise RunConflict(f"run {fork_id!r} already exists, and is no fork of {run_id!r}")
        return fork_id

    async def _find_step(self, run_id: str, wanted: int | str) -> int | None:
        history = describing.read_history((await self._journal(run_id))[1])
        calls = [e for e in (history.entries if history else ()) if type(e) is Called]
        named = [call.step for call in calls if call.name == wanted and call.kind not in TIMERS]
        found = named or [call.step for call in calls if str(call.step) == str(wanted)]
        if not found:
            entries = history.entries if history else ()
            shown = {e.name: e.status for e in entries if type(e) is Shown}.get(str(wanted))
            ended = history.ended if history else None
            if shown is Status.SKIPPED and ended and ended.status is Status.FAILED:
                return None  # going on from the failure leads to it
            if shown is not None:
                raise InvalidInput(
                    f"the step {wanted!r} ({shown}) ran no command or task; name one that did"
                )
            advice = did_you_mean(str(wanted), (c.name for c in calls if c.kind not in TIMERS))
            raise InvalidInput(f"run {run_id} has no step {wanted!r}.{advice}")
        if len(found) > 1:
            ids = ", ".join(map(str, found[:10])) + (", ..." if len(found) > 10 else "")
            raise InvalidInput(f"run {run_id} has several steps {wanted!r}; give one's id: {ids}")
        return found[0]


def _run_id(run_id: str) -> str:
    return check_name("a run id", run_id)


def _result(run_id: str, last: Entry, definition: Definition | None) -> Any:
    return result_of(run_id, last, definition.signature.hints["return"] if definition else Any)
