"""`@workflow`: async code whose progress survives crashes."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from perdure.authoring.calls import Step
from perdure.authoring.context import WorkflowContext
from perdure.authoring.definition import Definition
from perdure.authoring.lint import warn_about
from perdure.authoring.registry import registry
from perdure.authoring.signature import Signature
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.policy import RetryPolicy
from perdure.model.times import Duration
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
    ) -> None:
        super().__init__(target, name, retry_policy, timeout, queue)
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
        warn_about(target, self.name)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step[R]:
        raise PerdureError(
            f"{self.name} is a workflow; run it with `client.run_workflow({self.name}, {{...}})`"
        )

    async def execute(self, execution: Execution) -> bytes:
        context = execution.context = WorkflowContext(execution, self)
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        if not self.takes_any_input:
            args, kwargs = self.signature.arguments_for(self.load_input(execution.created.input))
        if self._takes_context:
            args = context, *args
        function = self.target().run if self._is_class else self.target
        return codec.dump(await function(*args, **kwargs))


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
) -> _Decorator: ...
def workflow(
    target: Any = None,
    /,
    *,
    name: str | None = None,
    retry_policy: RetryPolicy | None = None,
    timeout: Duration | None = None,
    queue: str | None = None,
) -> Any:
    """Declare a workflow: an `async def`, or a class with `async def run`.

    A retry goes on from the failed step. `timeout` limits each attempt at the run, waits included.
    """

    def declare(target: Any) -> Any:
        definition: Workflow[..., Any] = Workflow(target, name, retry_policy, timeout, queue)
        registry.add(definition)
        if not isinstance(target, type):
            return definition
        target.__perdure__ = definition  # type: ignore[attr-defined]
        return target

    return declare if target is None else declare(target)
