"""`@activity`: a unit of work that a workflow runs as a durable step."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

from perdure.authoring.attempt import PlainCall, as_current, running_thread, start_attempt
from perdure.authoring.calls import Step, call_activity, running_execution
from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.authoring.remote import CallOptions, unpack_policy
from perdure.authoring.signature import Arguments, Signature
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.errors import InvalidArguments, InvalidInput
from perdure.model.flow import Limits
from perdure.model.journal import Kind
from perdure.model.policy import RetryPolicy
from perdure.model.times import Duration
from perdure.model.typed import fit

P = ParamSpec("P")
R = TypeVar("R")

# Set by the test kit: the functions that run in place of activities, by name.
replacements: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("perdure_replacements")


class Activity(Definition, CallOptions, Generic[P, R]):
    """Call it and await the call: a durable step in a workflow, a plain call anywhere else."""

    kind = "activity"
    _by_name = False
    stays_local = False  # it runs where its workflow does, registered or not

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        retry_policy: RetryPolicy | None,
        timeout: Duration | None,
        queue: str | None,
        limits: Limits | None,
        at_most_once: bool,
    ) -> None:
        super().__init__(function, name, retry_policy, timeout, queue, limits)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"activity {self.name!r} is a generator; return a list instead")
        if inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",):
            raise InvalidInput(
                f"activity {self.name!r} is a method; declare it on an instance, "
                f"as in activity(service.{function.__name__})"
            )
        self.at_most_once = at_most_once
        self.is_async = inspect.iscoroutinefunction(function)
        self.signature = Signature(function, self.name)

    @property
    def policy(self) -> RetryPolicy:
        return self.chosen_policy or self.retry_policy

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step[R]:
        execution = running_execution()
        bound = self.signature.bind(args, kwargs)
        if execution is None:
            return cast("Step[R]", self._call_plainly(PlainCall(self.name, bound), args, kwargs))
        return call_activity(execution, self, bound, args, kwargs, self.load_result)

    async def _call_plainly(
        self, call: PlainCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        attempt, timeout = 0, self.chosen_timeout or self.timeout
        target = replacements.get({}).get(self.name, self.target)
        is_async = inspect.iscoroutinefunction(target)
        while True:
            attempt += 1
            context = call.attempt(attempt)
            try:
                with as_current(context):
                    return await start_attempt(context, target, is_async, args, kwargs, timeout)
            except Exception as error:
                delay = self.policy.delay_after(error, attempt)
                if delay is None:
                    raise
            if thread := running_thread(context):
                await asyncio.shield(thread)
            await asyncio.sleep(delay)

    def as_called(self, timeout: float | None, policy: RetryPolicy | None, by_name: bool) -> Self:
        called = self.options(timeout=timeout, retry_policy=policy)
        called._by_name = by_name
        return called

    def arguments(self, frozen: Arguments | bytes) -> Arguments:
        """A copy of a call's arguments for one attempt."""
        if type(frozen) is tuple and not self._by_name:
            return frozen
        signature = self.signature
        if isinstance(frozen, bytes):
            frozen = codec.load(frozen, signature.argument_hint, strict=not self._by_name)
        if not self._by_name:
            return cast("Arguments", frozen)
        args, kwargs = cast("Arguments", frozen)
        try:
            signature.bind(tuple(args), kwargs)
        except TypeError as error:
            raise InvalidArguments(str(error)) from None

        def checked(name: str | None, value: Any) -> Any:
            if name is None or name not in signature.parameters:
                return value
            try:
                return fit(value, signature.hints[name], f"{self.name}(): argument {name}")
            except InvalidInput as error:
                raise InvalidArguments(str(error)) from None

        named = [n for n, p in signature.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        args = tuple(map(checked, chain(named, repeat(None)), args))
        return args, {name: checked(name, value) for name, value in kwargs.items()}

    async def execute(self, execution: Execution) -> bytes:
        """A run of one step: started alone, or on behalf of a workflow on another worker."""
        data, call = execution.created.input, execution.created.call
        if call is None:
            args, kwargs = self.signature.arguments_for(self.load_input(data))
            return codec.dump(await self(*args, **kwargs))
        detail = self.as_called(call.timeout, unpack_policy(call.policy), call.by_name), bytes(data)
        step = execution.issue(Kind.ACTIVITY, self.name, "", "", bytes, detail)
        step.failures = call.failures
        result: bytes = await step
        return result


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
    limits: Limits | None = None,
    at_most_once: bool = False,
) -> _Decorator: ...
def activity(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
    limits: Limits | None = None,
    at_most_once: bool = False,
) -> Any:
    """Declare a unit of work: an `async def`, or a `def`, which runs in a thread.

    `timeout` is per attempt. There are no retries unless a policy is given. With `at_most_once`,
    an attempt that is cut off is not repeated: the workflow gets `OutcomeUnknown`.
    """

    def declare(function: Callable[..., Any]) -> Activity[..., Any]:
        definition: Activity[..., Any] = Activity(
            function, name, retry_policy, timeout, queue, limits, at_most_once
        )
        registry.add(definition)
        return definition

    return declare if function is None else declare(function)
