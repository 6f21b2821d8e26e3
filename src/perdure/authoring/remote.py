"""Activities called by name, whose code may be on another worker."""

import dataclasses
from copy import copy
from typing import Any, Generic, Self, TypeVar, overload

from msgspec import Raw

from perdure.authoring.calls import Step, call_activity, running_execution
from perdure.authoring.definition import check_policy
from perdure.model import codec
from perdure.model.classes import class_name, find_exception
from perdure.model.errors import PerdureError
from perdure.model.limits import check_name
from perdure.model.policy import RetryPolicy
from perdure.model.times import Duration, to_timeout
from perdure.model.typed import fit

R = TypeVar("R")


class CallOptions:
    """What a caller chooses for a call. Where it chooses nothing, the activity's own holds."""

    name: str
    queue: str | None = None
    label: str | None = None
    chosen_timeout: float | None = None
    chosen_policy: RetryPolicy | None = None

    def options(
        self,
        *,
        timeout: Duration | None = None,
        retry_policy: RetryPolicy | None = None,
        queue: str | None = None,
        label: str | None = None,
    ) -> Self:
        """The same activity with other options, for one call. A `label` is the step's name."""
        changed = copy(self)
        changed.label = self.label if label is None else check_name("a label", label)
        changed.chosen_timeout = to_timeout(timeout) or self.chosen_timeout
        changed.chosen_policy = check_policy(retry_policy) or self.chosen_policy
        changed.queue = self.queue if queue is None else check_name("a queue", queue)
        return changed


class RemoteActivity(CallOptions, Generic[R]):
    def __init__(self, name: str, returns: Any = Any) -> None:
        self.name = check_name("an activity's name", name)
        self._returns = returns

    def __repr__(self) -> str:
        return f"<remote activity {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Step[R]:
        execution = running_execution()
        if execution is None:
            raise PerdureError(
                f"the remote activity {self.name!r} can only be called in a workflow"
            )
        # Not bound to a signature, so that the call is the same on a worker that has the code.
        given = {f"#{position}": value for position, value in enumerate(args, 1)} | kwargs
        return call_activity(execution, self, given, args, kwargs, self._load_result)

    def _load_result(self, data: Raw) -> Any:
        value = codec.load(data, self._returns, strict=False)
        return fit(value, self._returns, f"the result of {self.name}")


@overload
def remote_activity(
    name: str,
    *,
    returns: type[R],
    timeout: Duration | None = None,
    retry_policy: RetryPolicy | None = None,
    queue: str | None = None,
) -> RemoteActivity[R]: ...
@overload
def remote_activity(
    name: str,
    *,
    returns: Any = Any,
    timeout: Duration | None = None,
    retry_policy: RetryPolicy | None = None,
    queue: str | None = None,
) -> RemoteActivity[Any]: ...
def remote_activity(
    name: str,
    *,
    returns: Any = Any,
    timeout: Duration | None = None,
    retry_policy: RetryPolicy | None = None,
    queue: str | None = None,
) -> RemoteActivity[Any]:
    """A callable for an activity that some worker has. Its result is checked against `returns`."""
    stub: RemoteActivity[Any] = RemoteActivity(name, returns)
    return stub.options(timeout=timeout, retry_policy=retry_policy, queue=queue)


def pack_policy(policy: RetryPolicy | None) -> dict[str, Any] | None:
    if policy is None:
        return None
    return dataclasses.asdict(policy) | {"no_retry": sorted(map(class_name, policy.no_retry))}


def unpack_policy(packed: dict[str, Any] | None) -> RetryPolicy | None:
    if packed is None:
        return None
    known = filter(None, map(find_exception, packed["no_retry"]))
    fields: dict[str, Any] = packed | {"no_retry": tuple(known)}
    return RetryPolicy(**fields)
