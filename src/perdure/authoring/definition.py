"""What workflows and activities have in common: both can be registered and started."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, update_wrapper
from typing import Any, Literal

from msgspec import Raw

from perdure.authoring.messages import Handlers
from perdure.authoring.signature import Signature
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.classes import class_name
from perdure.model.errors import InvalidInput
from perdure.model.flow import Limits, check_limits
from perdure.model.lanes import DEFAULT_QUEUE, DefinitionKind
from perdure.model.limits import check_name
from perdure.model.policy import NO_RETRIES, RetryPolicy
from perdure.model.records import DefinitionInfo, search_text
from perdure.model.schedules import ScheduleSpec
from perdure.model.times import Duration, to_timeout


class Definition:
    kind: DefinitionKind
    version = ""
    signature: Signature
    takes_any_input = False
    searchable: tuple[str, ...] = ()
    handlers: Handlers
    schedules: tuple[ScheduleSpec, ...] = ()
    debounce: float | None = None
    masked: tuple[str, ...] = ()
    source: Literal["code", "pipeline", "spec"] = "code"
    # Of a run as a whole, as opposed to an attempt at a step.
    run_timeout: float | None = None
    run_policy = NO_RETRIES

    def __init__(
        self,
        target: Any,
        name: str | None,
        retry_policy: RetryPolicy | None,
        timeout: Duration | None,
        queue: str | None,
        limits: Limits | None,
    ) -> None:
        if not callable(target):
            raise InvalidInput(f"@{self.kind} takes its options by keyword: @{self.kind}(name=...)")
        update_wrapper(self, target, updated=())  # type: ignore[arg-type]
        self.handlers = {}
        self.limits = check_limits(limits)
        self.target: Callable[..., Any] = target
        self.name = check_name(f"the {self.kind}'s name", name or getattr(target, "__name__", None))
        # Tells apart two definitions that share a name.
        has_place = hasattr(target, "__qualname__") and hasattr(target, "__module__")
        self.origin = class_name(target) if has_place else self.name
        self.retry_policy = check_policy(retry_policy) or NO_RETRIES
        self.timeout = to_timeout(timeout)
        self.queue = None if queue is None else check_name("a queue", queue)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    async def execute(self, execution: Execution) -> bytes:
        """The body of a run of this definition; returns the stored result."""
        raise TypeError(f"{self!r} cannot be run")

    def check_input(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return dict(data) if self.takes_any_input else self.signature.check_input(data)

    def search_values(self, data: Mapping[str, Any]) -> dict[str, str]:
        values = {
            name: data.get(name, self.signature.defaults.get(name)) for name in self.searchable
        }
        return {name: search_text(value) for name, value in values.items() if value is not None}

    def load_input(self, data: Raw) -> dict[str, Any]:
        stored = codec.load(data, self.signature.argument_hint, strict=False)
        return dict(stored) if self.takes_any_input else self.signature.check_input(stored, False)

    def load_result(self, data: Raw) -> Any:
        return codec.load(data, self.signature.hints["return"])

    @cached_property
    def info(self) -> DefinitionInfo:
        summary = inspect.cleandoc(self.target.__doc__ or "").partition("\n\n")[0]
        schema = self.signature.input_schema(closed=not self.takes_any_input)
        queue = self.queue or DEFAULT_QUEUE
        return DefinitionInfo(
            self.kind,
            self.name,
            self.version,
            queue,
            summary,
            schema,
            list(self.searchable),
            self.debounce,
            self.masked,
            self.source,
            self.signature.takes_more_args,
            self.queue is not None,
        )


def check_policy(policy: RetryPolicy | None) -> RetryPolicy | None:
    if policy is None or isinstance(policy, RetryPolicy):
        return policy
    raise InvalidInput(f"retry_policy must be a RetryPolicy, not {policy!r:.60}")


def check_version(version: str | int) -> str:
    return check_name("a version", str(version)) if version != "" else ""


def definition_of(target: object) -> Definition:
    """The definition behind a decorated function or class."""
    found = vars(target).get("__perdure__") if isinstance(target, type) else target
    if not isinstance(found, Definition):
        name = getattr(target, "__name__", None) or repr(target)
        raise InvalidInput(f"{name:.60} is not decorated with @workflow or @activity")
    return found
