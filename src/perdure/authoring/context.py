"""`WorkflowContext`: what workflow code can ask of its run."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, overload
from uuid import UUID

from msgspec import Raw

from perdure.authoring.activity import Activity
from perdure.authoring.approvals import Request, wait_for_decision
from perdure.authoring.calls import Step, running_execution
from perdure.authoring.children import StartedChild, call_child, send_signal
from perdure.authoring.definition import Definition, definition_of
from perdure.authoring.digests import ListDigests
from perdure.authoring.logger import RunLogger
from perdure.authoring.messages import Inbox
from perdure.authoring.remote import RemoteActivity
from perdure.authoring.saga import Saga
from perdure.authoring.streams import dump_chunk
from perdure.core.execution import ContinueAsNew, Execution
from perdure.core.throttle import Throttle
from perdure.model import codec
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.exceptions import readable
from perdure.model.inputs import as_object
from perdure.model.journal import Assigned, Indexed, Kind, Message, Shown
from perdure.model.limits import check_name
from perdure.model.masking import Metadata
from perdure.model.records import search_text
from perdure.model.status import Status
from perdure.model.times import (
    Duration,
    describe_duration,
    describe_time,
    to_datetime,
    to_micros,
    to_seconds,
)
from perdure.model.views import Decision
from perdure.model.writes import Chunk

if TYPE_CHECKING:
    from perdure.authoring.workflow import Workflow

P = ParamSpec("P")
R = TypeVar("R")


class WorkflowContext:
    """Everything here gives the same answer on replay."""

    def __init__(self, execution: Execution, definition: Definition, instance: object) -> None:
        self._execution = execution
        self._definition = definition
        self._instance = instance

    @property
    def run_id(self) -> str:
        return self._execution.run_id

    @property
    def workflow_name(self) -> str:
        return self._execution.name

    @property
    def parent_run_id(self) -> str | None:
        parent = self._execution.created.parent
        return parent.run_id if parent else None

    def __repr__(self) -> str:
        return f"<run {self.run_id} of {self.workflow_name}>"

    @property
    def metadata(self) -> Metadata:
        return Metadata(self._execution.metadata)

    @property
    def schedule_id(self) -> str | None:
        tick = self._execution.created.tick
        return tick.schedule_id if tick else None

    @property
    def scheduled_for(self) -> datetime | None:
        tick = self._execution.created.tick
        return to_datetime(tick.at) if tick else None

    @cached_property
    def logger(self) -> logging.LoggerAdapter[logging.Logger]:
        """Logs to `perdure.workflow`, and is silent during replay."""
        return RunLogger(self._execution)

    @cached_property
    def input_data(self) -> dict[str, Any]:
        return self._definition.load_input(self._execution.created.input)

    def get_input(self, key: str, default: Any = None) -> Any:
        return self.input_data.get(key, default)

    @property
    def activity_results(self) -> list[Any]:
        """The results so far, in order of completion."""
        stored, read = self._execution.results, 2 * len(self._results)
        for decode, data in zip(stored[read::2], stored[read + 1 :: 2], strict=True):
            self._results.append(decode(data))
        return list(self._results)

    @cached_property
    def _results(self) -> list[Any]:
        return []

    @overload
    def execute_activity(
        self, activity: Activity[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Step[R]: ...
    @overload
    def execute_activity(
        self, activity: str | RemoteActivity[Any], /, *args: Any, **kwargs: Any
    ) -> Step[Any]: ...
    def execute_activity(self, activity: Any, /, *args: Any, **kwargs: Any) -> Step[Any]:
        """A step, by function or by name."""
        return _as_activity(activity)(*args, **kwargs)

    def execute_parallel(self, *calls: Sequence[Any]) -> Awaitable[list[Any]]:
        """Steps given as `(activity, args, kwargs)`, all at once. Results keep that order."""
        steps = []
        for call in calls:
            if not isinstance(call, tuple | list) or not 1 <= len(call) <= 3:
                raise InvalidInput(f"each call must be (activity, args, kwargs), not {call!r:.60}")
            activity = call[0]
            args = call[1] if len(call) > 1 else ()
            kwargs = call[2] if len(call) > 2 else {}
            if not isinstance(args, tuple | list):
                raise InvalidInput(f"a call's args must be a tuple, as in ({args!r:.60},)")
            steps.append(self.execute_activity(activity, *args, **kwargs))
        return asyncio.gather(*steps)

    def now(self) -> datetime:
        """The recorded time, in UTC, of the latest thing that happened to the run."""
        return to_datetime(self._execution.now)

    def uuid(self) -> UUID:
        return UUID(int=self.random.getrandbits(128), version=4)

    @property
    def random(self) -> Random:
        return self._execution.random()

    async def sleep_until(self, when: datetime) -> None:
        due = to_micros(when)
        timer = self._execution.issue(
            Kind.SLEEP, "sleep_until", str(due), describe_time(due), None, None
        )
        timer.due = due
        await timer

    # Messages and people

    @overload
    async def wait_for_signal(
        self, name: str, type: type[R], timeout: Duration | None = None
    ) -> R: ...
    @overload
    async def wait_for_signal(
        self, name: str, type: Any = Any, timeout: Duration | None = None
    ) -> Any: ...
    async def wait_for_signal(
        self, name: str, type: Any = Any, timeout: Duration | None = None
    ) -> Any:
        """The next signal of that name, however early it came. Raises `TimeoutError`."""
        taking = self.inbox.take(check_name("a signal's name", name), type)
        return await _within(timeout, taking, f"no signal {name!r} came")

    async def wait_until(
        self, predicate: Callable[[], object], timeout: Duration | None = None
    ) -> None:
        """Wait for state that handlers change. Raises `TimeoutError`."""

        async def holds() -> None:
            while not predicate():
                await self._execution.until(predicate, "a condition")

        await _within(timeout, holds(), "the condition did not hold")

    async def wait_for_approval(
        self,
        name: str = "approval",
        timeout: Duration | None = None,
        *,
        message: str | None = None,
        form: Any = None,
        assignee: str | None = None,
    ) -> Decision:
        """Wait for a person. `form` is the type of the data that an approval must come with."""
        request = Request(
            None if message is None else str(message),
            form,
            None if assignee is None else check_name("an assignee", assignee),
        )
        seconds = None if timeout is None else to_seconds("timeout", timeout)
        name = check_name("an approval's name", name)
        return await wait_for_decision(self._execution, name, seconds, request)

    def signal_workflow(self, run_id: str, name: str, value: Any = None) -> None:
        """Send another run a signal, once. It is dropped if that run has finished or is unknown."""
        send_signal(self._execution, run_id, name, value)

    # Children and sagas

    @overload
    def start_child(
        self,
        workflow: "Workflow[..., R]",
        input_data: Any = None,
        detached: bool = False,
        *,
        queue: str | None = None,
        label: str | None = None,
    ) -> StartedChild[R]: ...
    @overload
    def start_child(
        self,
        workflow: object,
        input_data: Any = None,
        detached: bool = False,
        *,
        queue: str | None = None,
        label: str | None = None,
    ) -> StartedChild[Any]: ...
    def start_child(
        self,
        workflow: object,
        input_data: Any = None,
        detached: bool = False,
        *,
        queue: str | None = None,
        label: str | None = None,
    ) -> StartedChild[Any]:
        """A child workflow. A `detached` one outlives this run and is not cancelled with it."""
        child = workflow if isinstance(workflow, str) else definition_of(workflow)
        queue = None if queue is None else check_name("a queue", queue)
        command = call_child(
            self._execution, child, as_object("the input", input_data), queue, label
        )
        if detached:
            command.detached = True
        return StartedChild(self._execution, command)

    def saga(self) -> Saga:
        """`async with ctx.saga() as saga:` undoes its steps if the block fails or is cancelled."""
        return Saga(self._execution)

    # Long lives

    def patched(self, change_id: str) -> bool:
        """True, except in a run that passed this point before the change was made."""
        return self._execution.patched(check_name("a change's id", change_id))

    def continue_as_new(self, input_data: Any = None) -> NoReturn:
        """Start over with an empty journal, keeping the id, unread signals and the stream."""
        checked = self._definition.check_input(as_object("the input", input_data))
        stored = codec.dump(checked)
        if declared := self._definition.searchable:
            self.set_searchable(**dict.fromkeys(declared) | self._definition.search_values(checked))
        raise ContinueAsNew(stored)

    @cached_property
    def indexed(self) -> dict[str, str | None]:
        """The searchable values as they are now, which the next generation starts with."""
        return dict(self._execution.created.searchable or {})

    def set_searchable(self, /, **values: Any) -> None:
        """Values that the run can be listed by. None removes one."""
        texts = {
            check_name("a searchable name", name): None if value is None else search_text(value)
            for name, value in values.items()
        }
        self.indexed.update(texts)
        note = Indexed(self._execution.now, texts)
        self._execution.record(note)
        self._execution.send(note)

    def emit(self, value: Any) -> None:
        """Add a value to the run's stream."""
        self._execution.send(Chunk(self._execution.now, 0, dump_chunk(value)))

    def limit_parallel(self, most: int) -> None:
        """Have at most this many steps and children under way. Unlike a semaphore, it ties no step
        to those before it, so a retry does not repeat later ones that have succeeded."""
        if type(most) is not int or most < 1:
            raise InvalidInput(f"the limit must be 1 or more, not {most!r:.60}")
        throttle = self._execution.throttle = self._execution.throttle or Throttle(most)
        throttle.most = most

    def show_step(self, name: str, status: Status | str, error: str | None = None) -> None:
        """Set the status that the latest step of that name is shown with, or add such a step."""
        run, name = self._execution, check_name("a step's name", name)
        run.record(
            Shown(run.now, name, Status(status), error and readable(run.metadata.scrub(error)))
        )

    def show_variables(self, values: Mapping[str, Any]) -> None:
        """Add to the `variables` of the run's status."""
        data = codec.dump(as_object("the variables", values))
        self._execution.record(Assigned(self._execution.now, Raw(data)))

    # For the engine

    @cached_property
    def inbox(self) -> Inbox:
        return Inbox(self._execution, self._definition.handlers, self._instance)

    def receive(self, message: Message) -> None:
        self.inbox.receive(message)

    def unread(self) -> list[Message]:
        return self.inbox.unread()

    def count_call(self, call: str) -> int:
        self._calls[call] += 1
        return self._calls[call]

    @cached_property
    def _calls(self) -> Counter[str]:
        return Counter()

    @cached_property
    def list_digests(self) -> ListDigests:
        return ListDigests()


async def _within(timeout: Duration | None, work: Coroutine[Any, Any, R], otherwise: str) -> R:
    if timeout is None:
        return await work
    try:
        seconds = to_seconds("timeout", timeout)
        async with asyncio.timeout(seconds) as limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(f"{otherwise} within {describe_duration(seconds)}") from None
    finally:
        work.close()


def _as_activity(activity: Any) -> Callable[..., Step[Any]]:
    if isinstance(activity, str):
        return RemoteActivity(activity)
    if not isinstance(activity, Activity | RemoteActivity):
        raise InvalidInput(f"{activity!r:.60} is not decorated with @activity")
    return activity


def current_context() -> WorkflowContext:
    """The context of the workflow whose code is running."""
    execution = running_execution()
    if execution is None:
        raise PerdureError("current_context() was called outside a workflow")
    context: WorkflowContext | None = execution.context
    if context is None:
        raise PerdureError("current_context() is not there yet in __init__; use it in run()")
    return context
