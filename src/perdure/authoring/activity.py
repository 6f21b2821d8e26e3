"""`@activity`: a unit of work that a workflow runs as a durable step."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from copy import copy
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from perdure.authoring.attempt import ActivityContext, new_key, run_attempt, running_thread
from perdure.authoring.calls import Step, freeze, identify, running_execution
from perdure.authoring.definition import Definition, check_policy
from perdure.authoring.registry import registry
from perdure.authoring.signature import Signature
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.errors import InvalidInput
from perdure.model.journal import Kind
from perdure.model.limits import check_name
from perdure.model.policy import RetryPolicy
from perdure.model.times import Duration, to_timeout

P = ParamSpec("P")
R = TypeVar("R")


class Activity(Definition, Generic[P, R]):
    """Call it and await the call: a durable step in a workflow, a plain call anywhere else."""

    kind = "activity"

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        retry_policy: RetryPolicy | None,
        timeout: Duration | None,
        queue: str | None,
    ) -> None:
        super().__init__(function, name, retry_policy, timeout, queue)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"activity {self.name!r} is a generator; return a list instead")
        self.is_async = inspect.iscoroutinefunction(function)
        self.signature = Signature(function, self.name)

    def options(
        self,
        *,
        timeout: Duration | None = None,
        retry_policy: RetryPolicy | None = None,
        queue: str | None = None,
    ) -> "Activity[P, R]":
        """The same activity with other options, for one call."""
        changed = copy(self)
        changed.timeout = to_timeout(timeout) or self.timeout
        changed.retry_policy = check_policy(retry_policy) or self.retry_policy
        changed.queue = self.queue if queue is None else check_name("a queue", queue)
        return changed

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step[R]:
        execution = running_execution()
        bound = self.signature.bind(args, kwargs)
        if execution is None:
            return cast("Step[R]", self._call_plainly(args, kwargs))
        frozen = freeze(args, kwargs)
        digest, preview = identify(bound, frozen, execution.metadata)
        detail = self, frozen
        step: Any = execution.issue(
            Kind.ACTIVITY, self.name, digest, preview, self.load_result, detail
        )
        return step  # type: ignore[no-any-return]

    async def _call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, attempt = new_key(), 0
        while True:
            attempt += 1
            context = ActivityContext(self.name, attempt, key)
            try:
                return await run_attempt(
                    context, self.target, self.is_async, args, kwargs, self.timeout
                )
            except Exception as error:
                delay = self.retry_policy.delay_after(error, attempt)
                if delay is None:
                    raise
            if thread := running_thread(context):
                await asyncio.shield(thread)
            await asyncio.sleep(delay)

    async def execute(self, execution: Execution) -> bytes:
        """An activity that is started alone is a run of one step."""
        args, kwargs = self.signature.arguments_for(self.load_input(execution.created.input))
        return codec.dump(await self(*args, **kwargs))


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Activity[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Activity[P, R]: ...


@overload
def activity(function: Callable[P, Coroutine[Any, Any, R]], /) -> Activity[P, R]: ...
@overload
def activity(function: Callable[P, R], /) -> Activity[P, R]: ...
@overload
def activity(
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
) -> _Decorator: ...
def activity(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
) -> Any:
    """Declare a unit of work: an `async def`, or a `def`, which runs in a thread.

    `timeout` is per attempt. There are no retries unless a policy is given.
    """

    def declare(function: Callable[..., Any]) -> Activity[..., Any]:
        definition: Activity[..., Any] = Activity(function, name, retry_policy, timeout, queue)
        registry.add(definition)
        return definition

    return declare if function is None else declare(function)
