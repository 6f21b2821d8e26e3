"""Turns a call in workflow code into a command: its identity, and a copy of its arguments."""

from asyncio import Future
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Raw

from perdure.authoring.digests import LONG, ListDigests
from perdure.authoring.signature import Arguments
from perdure.core.execution import Execution
from perdure.core.loop import WorkflowLoop, running_loop
from perdure.model import codec
from perdure.model.journal import Kind
from perdure.model.masking import Metadata

_PREVIEW_LENGTH = 120
_ACTIVITY = Kind.ACTIVITY
_is_simple = codec.SIMPLE.issuperset
R = TypeVar("R")

if TYPE_CHECKING:

    class Step(Future[R], Coroutine[Any, Any, R]):
        """A call under way. It suits `await`, `gather`, `wait` and `create_task` alike."""

else:
    Step = Future


def running_execution() -> Execution | None:
    loop = running_loop()
    return loop.owner if type(loop) is WorkflowLoop else None


def call_activity(
    execution: Execution,
    callee: Any,
    bound: dict[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    decode: Callable[[Raw], Any],
) -> "Step[Any]":
    # The arguments are kept as they are now, safe from whatever the workflow does to them next.
    frozen: Arguments | bytes = args, kwargs
    if _is_simple(map(type, args)) and (not kwargs or _is_simple(map(type, kwargs.values()))):
        digest, shown = identify(bound, False, execution.metadata)
    elif execution.context and any(type(v) is list and len(v) >= LONG for v in bound.values()):
        digest, shown = _identify_long(execution, callee.name, bound)
        # A step that will not run again needs no copy, which keeps such a replay linear.
        if execution.recall is None or digest not in execution.recall.settled:
            frozen = codec.dump([list(args), kwargs])
    else:
        frozen = codec.dump([list(args), kwargs])
        digest, shown = identify(bound, codec.has_tags(frozen), execution.metadata)
    detail, name = (callee, frozen), callee.name
    if callee.label is not None:
        name, digest = callee.label, codec.digest(f"{name} {digest}".encode())
    return execution.issue(_ACTIVITY, name, digest, shown, decode, detail)  # type: ignore[return-value]


def _identify_long(execution: Execution, name: str, bound: dict[str, Any]) -> tuple[str, str]:
    long = {
        key: value for key, value in bound.items() if type(value) is list and len(value) >= LONG
    }
    lists: ListDigests = execution.context.list_digests
    digests = [f"{key}={lists.of(f'{name} {key}', long[key])}" for key in sorted(long)]
    summary = bound | {key: f"[{len(value)} items]" for key, value in long.items()}
    digest, shown = identify(summary, True, execution.metadata)
    return codec.digest(" ".join([digest, *digests]).encode()), shown


def identify(bound: dict[str, Any], tagged: bool, metadata: Metadata) -> tuple[str, str]:
    """The digest of a call's arguments, and a short preview of them for people."""
    data = codec.canonical(bound, untagged=not tagged)
    digest = codec.digest(data)
    if tagged:
        data = codec.canonical(codec.stored_to_json(data), untagged=True)
    return digest, preview(data[1:-1], metadata)


def preview(data: bytes, metadata: Metadata) -> str:
    # Masked before it is cut, since half a token could not be recognised later.
    if not metadata and len(data) <= _PREVIEW_LENGTH:
        return data.decode()
    if metadata:
        text = metadata.scrub(data[: 64 * 1024].decode(errors="ignore"))
    else:
        text = data[: 4 * _PREVIEW_LENGTH + 4].decode(errors="ignore")
    return text if len(text) <= _PREVIEW_LENGTH else f"{text[:_PREVIEW_LENGTH]}..."
