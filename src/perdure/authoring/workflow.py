"""`@workflow`: async code whose progress survives crashes."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from perdure.authoring.calls import Step, running_execution
from perdure.authoring.children import call_child
from perdure.authoring.context import WorkflowContext
from perdure.authoring.definition import Definition, check_version
from perdure.authoring.lint import warn_about
from perdure.authoring.messages import handlers_of
from perdure.authoring.registry import registry
from perdure.authoring.signature import Signature
from perdure.core.execution import ContinueAsNew, Execution
from perdure.model import codec
from perdure.model.errors import InvalidInput, PerdureError, did_you_mean
from perdure.model.flow import Limits
from perdure.model.policy import RetryPolicy
from perdure.model.times import Duration, to_seconds
from perdure.model.typed import signature_of

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Workflow(Definition, Generic[P, R]):
    kind = "workflow"

    def __init__(
        self,
        target: Any,
        name: str | None,
        retry_policy: RetryPolicy | None,
        timeout: Duration | None,
        queue: str | None,
        limits: Limits | None,
        debounce: Duration | None,
        version: str | int,
        searchable: Iterable[str],
    ) -> None:
        super().__init__(target, name, retry_policy, timeout, queue, limits)
        self.run_timeout, self.run_policy = self.timeout, self.retry_policy
        self._is_class = isinstance(target, type)
        function = getattr(target, "run", None) if self._is_class else target
        if function is None or not inspect.iscoroutinefunction(inspect.unwrap(function)):
            raise InvalidInput(
                f"workflow {self.name!r} must be an `async def`, or a class with `async def run`"
            )
        parameters = list(signature_of(function).parameters.values())[self._is_class :]
        self._takes_context = bool(parameters) and (
            parameters[0].name == "ctx" or "WorkflowContext" in str(parameters[0].annotation)
        )
        self.signature = Signature(function, self.name, self._is_class + self._takes_context)
        self.takes_any_input = len(parameters) == self._takes_context
        self.debounce = None if debounce is None else to_seconds("debounce", debounce)
        self.version = check_version(version)
        self.searchable = (searchable,) if isinstance(searchable, str) else tuple(searchable)
        for key in self.searchable:
            if not self.takes_any_input and key not in self.signature.parameters:
                advice = did_you_mean(key, self.signature.parameters)
                raise InvalidInput(f"{self.name} has no input {key!r} to search by.{advice}")
        if self._is_class:
            self.handlers = handlers_of(target)
        warn_about(target, self.name)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step[R]:
        """Inside a workflow, a child workflow."""
        execution = running_execution()
        if execution is None:
            raise PerdureError(
                f"{self.name} is a workflow; start it with `client.run_workflow({self.name}, ...)`"
            )
        data = (
            kwargs if self.takes_any_input and not args else self.signature.as_input(args, kwargs)
        )
        return cast("Step[R]", call_child(execution, self, data, None))

    async def execute(self, execution: Execution) -> bytes:
        instance = self.target() if self._is_class else None
        context = execution.context = WorkflowContext(execution, self, instance)
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        if not self.takes_any_input:
            args, kwargs = self.signature.arguments_for(self.load_input(execution.created.input))
        if self.searchable and execution.created.searchable is None:
            context.set_searchable(**self.search_values(context.input_data))
        if self._takes_context:
            args = context, *args
        if instance is None:
            return codec.dump(await self.target(*args, **kwargs))
        if execution.early_messages:
            context.inbox  # noqa: B018  (making it hands carried messages to their handlers)
        try:
            result = await instance.run(*args, **kwargs)
        except ContinueAsNew:
            await context.inbox.let_handlers_finish()
            raise
        await context.inbox.let_handlers_finish()
        return codec.dump(result)


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> type[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, target: Callable[Concatenate[WorkflowContext, P], Coroutine[Any, Any, R]], /
    ) -> Workflow[P, R]: ...
    @overload
    def __call__(self, target: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...


@overload
def workflow(target: type[T], /) -> type[T]: ...  # type: ignore[overload-overlap]
@overload
def workflow(
    target: Callable[Concatenate[WorkflowContext, P], Coroutine[Any, Any, R]], /
) -> Workflow[P, R]: ...
@overload
def workflow(target: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
    limits: Limits | None = None,
    debounce: Duration | None = None,
    version: str | int = "",
    searchable: Iterable[str] = (),
) -> _Decorator: ...
def workflow(
    target: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
    limits: Limits | None = None,
    debounce: Duration | None = None,
    version: str | int = "",
    searchable: Iterable[str] = (),
) -> Any:
    """Declare a workflow: an `async def`, or a class with `async def run`.

    A retry goes on from the failed step. `timeout` limits each attempt at the run, waits included.
    A run stays with its `version`. `searchable` names the inputs that runs can be listed by.
    With `debounce`, starts with one key that come this close together make one run, of the last.
    """

    def declare(target: Any) -> Any:
        definition: Workflow[..., Any] = Workflow(
            target, name, retry_policy, timeout, queue, limits, debounce, version, searchable
        )
        registry.add(definition)
        if not isinstance(target, type):
            return definition
        target.__perdure__ = definition  # type: ignore[attr-defined]
        return target

    return declare if target is None else declare(target)
