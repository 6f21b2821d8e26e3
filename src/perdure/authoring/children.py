"""Child workflows."""

import asyncio
from collections.abc import Generator
from hashlib import sha256
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Raw

from perdure.authoring.calls import identify
from perdure.authoring.definition import Definition
from perdure.core.command import Command
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.classes import is_default
from perdure.model.journal import Kind, Signalled, encode_entries
from perdure.model.limits import check_name

R = TypeVar("R")


class ChildCall(NamedTuple):
    run_id: str
    name: str
    definition: Definition | None
    queue: str | None
    input: bytes
    searchable: dict[str, str] | None
    # Signals that went to it in the past, which it needs if it is started over.
    past_signals: list[bytes]


class Outgoing(NamedTuple):
    """A signal to another run, which is stored with the turn that sends it."""

    run_id: str
    line: bytes


def send_signal(execution: Execution, run_id: str, name: str, value: Any) -> bytes:
    message = Signalled(execution.now, check_name("a signal's name", name), Raw(codec.dump(value)))
    line = encode_entries([message])
    execution.send(Outgoing(check_name("a run id", run_id), line))
    return line


def child_id_prefix(execution: Execution) -> str:
    """It tells a fork's own children from those of the run that it was copied from."""
    return f"{execution.created.at:014x}{sha256(execution.run_id.encode()).hexdigest()[:8]}"


def _child_id(execution: Execution, name: str, digest: str) -> str:
    """Known at once, unlike a step id. A call that is made again gets the recorded one."""
    call = f"{execution.turn}:{digest}:{name}"
    nth, recall = execution.context.count_call(call), execution.recall
    if recall and (known := recall.child_id((Kind.CHILD, name, digest), nth - 1)):
        return known
    # A child that is cancelled at once is not on record, so replay must work out the same id.
    key, prefix = f"{execution.seed()}:{nth}:{digest}:{name}", child_id_prefix(execution)
    while True:
        key = prefix + sha256(key.encode()).hexdigest()[:16]
        if recall is None or key not in recall.used_ids:
            return key


def call_child(
    execution: Execution,
    child: Definition | str,
    data: dict[str, Any],
    queue: str | None,
    label: str | None = None,
) -> Command:
    definition, name = (None, child) if isinstance(child, str) else (child, child.name)
    shown, searchable = data, None
    if definition is not None:
        data = definition.check_input(data)
        defaults, searchable = definition.signature.defaults, definition.search_values(data)
        shown = {
            k: v for k, v in data.items() if not (k in defaults and is_default(v, defaults[k]))
        }
    stored = codec.dump(data)
    digest, preview = identify(shown, codec.has_tags(stored), execution.metadata)
    if label is not None:
        digest = codec.digest(f"{name} {digest} {check_name('a label', label)}".encode())
    check_name("a workflow's name", name)
    call = ChildCall(
        _child_id(execution, name, digest), name, definition, queue, stored, searchable, []
    )
    decode = definition.load_result if definition else lambda data: codec.load(data, strict=False)
    return execution.issue(Kind.CHILD, label or name, digest, preview, decode, call)


class _Child(Generic[R]):
    def __init__(self, execution: Execution, command: Command) -> None:
        self._execution = execution
        self._command = command
        self.run_id: str = command.detail.run_id

    def __repr__(self) -> str:
        return f"<child {self.run_id} of {self._command.name}>"

    async def result(self) -> R:
        """Its result, or its own error. Giving up on this cancels it, unless it is detached."""
        command = self._command
        result: R = await (asyncio.shield(command) if command.detached else command)
        return result

    def cancel(self) -> None:
        if not self._command.done():
            self._command.detached = False
            self._command.cancel()

    def signal(self, name: str, value: Any = None) -> None:
        execution = self._execution
        line = send_signal(execution, self.run_id, name, value)
        if execution.replaying or execution.copying:
            self._command.detail.past_signals.append(line)


class ChildHandle(_Child[R]):
    """A child that has been started. Awaiting it gives its result."""

    def __await__(self) -> Generator[Any, None, R]:
        return self.result().__await__()


class StartedChild(_Child[R]):
    """What `start_child` returns: usable as it is, or awaited for the `ChildHandle`."""

    def __await__(self) -> Generator[Any, None, ChildHandle[R]]:
        yield from ()
        return ChildHandle(self._execution, self._command)
