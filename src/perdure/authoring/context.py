"""`WorkflowContext`: what workflow code can ask of its run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import cached_property
from random import Random
from typing import Any, ParamSpec, TypeVar, overload
from uuid import UUID

from perdure.authoring.activity import Activity
from perdure.authoring.calls import Step, running_execution
from perdure.authoring.definition import Definition
from perdure.authoring.logger import RunLogger
from perdure.authoring.remote import RemoteActivity
from perdure.core.execution import Execution
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.journal import Kind
from perdure.model.masking import Metadata
from perdure.model.times import describe_time, to_datetime, to_micros

P = ParamSpec("P")
R = TypeVar("R")


class WorkflowContext:
    """Everything here gives the same answer on replay."""

    def __init__(self, execution: Execution, definition: Definition) -> None:
        self._execution = execution
        self._definition = definition
        self._results: list[Any] = []
        self.run_id = execution.run_id
        self.workflow_name = execution.name

    def __repr__(self) -> str:
        return f"<run {self.run_id} of {self.workflow_name}>"

    @property
    def metadata(self) -> Metadata:
        return self._execution.metadata

    @property
    def schedule_id(self) -> str | None:
        return None

    @property
    def scheduled_for(self) -> datetime | None:
        return None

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
        unread = self._execution.results[len(self._results) :]
        self._results += [decode(data) for decode, data in unread]
        return list(self._results)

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
    context: WorkflowContext = execution.context
    return context
