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


class Outgoing(NamedTuple):
    """A signal to another run, which is stored with the turn that sends it."""

    run_id: str
    line: bytes


def send_signal(execution: Execution, run_id: str, name: str, value: Any) -> None:
    message = Signalled(execution.now, check_name("a signal's name", name), Raw(codec.dump(value)))
    execution.send(Outgoing(check_name("a run id", run_id), encode_entries([message])))


def call_child(
    execution: Execution, child: Definition | str, data: dict[str, Any], queue: str | None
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
    # Known at once, unlike a step id, and no more dependent on the order of calls than that is.
    nth = execution.context.count_call(name + digest)
    key = sha256(f"{execution.seed}:{nth}:{digest}:{name}".encode()).hexdigest()
    call = ChildCall(
        f"{execution.created.at:014x}{key[:16]}", name, definition, queue, stored, searchable
    )
    decode = definition.load_result if definition else lambda data: codec.load(data, strict=False)
    return execution.issue(
        Kind.CHILD, check_name("a workflow's name", name), digest, preview, decode, call
    )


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
        send_signal(self._execution, self.run_id, name, value)


class ChildHandle(_Child[R]):
    """A child that has been started. Awaiting it gives its result."""

    def __await__(self) -> Generator[Any, None, R]:
        return self.result().__await__()


class StartedChild(_Child[R]):
    """What `start_child` returns: usable as it is, or awaited for the `ChildHandle`."""

    def __await__(self) -> Generator[Any, None, ChildHandle[R]]:
        yield from ()
        return ChildHandle(self._execution, self._command)
