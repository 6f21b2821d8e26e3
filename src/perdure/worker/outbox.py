"""What a run shows to the outside besides its journal: streams, searchable values and gates."""

from typing import Any

from perdure.authoring.approvals import Request
from perdure.authoring.children import Outgoing
from perdure.core.command import Command
from perdure.core.execution import Execution
from perdure.model.exceptions import readable
from perdure.model.history import History
from perdure.model.journal import (
    NULL,
    Abandoned,
    Called,
    Completed,
    Entry,
    Indexed,
    Kind,
    Streaming,
    encode_entries,
)
from perdure.model.typed import json_schema
from perdure.model.writes import Chunk, Effects, Gate


class Outbox:
    """Only runs that use one of these have one."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._waiting: list[object] = []
        self._streamed: set[int] = set()
        self._open_gates: set[int] = set()
        self._closed: list[int] = []
        parent = execution.created.parent
        # A run that is one step of another emits as that step.
        self._parent = parent if execution.created.call else None

    @staticmethod
    def is_needed(history: History) -> bool:
        gates = (type(e) is Called and e.kind is Kind.APPROVAL for e in history.entries)
        return bool(history.streamed or history.unsettled) or any(gates)

    def recall(self, history: History, rewound: bool, old_steps: int, now: int) -> None:
        """After the run is restored."""
        execution = self._execution
        self._streamed = set(history.streamed)
        if not rewound:
            pending = execution.pending.items()
            self._open_gates = {s for s, c in pending if c.kind is Kind.APPROVAL and s <= old_steps}
            return
        self._closed = [s for s, call in history.unsettled.items() if call.kind is Kind.APPROVAL]
        for step in self._streamed - {e.step for e in history.entries if type(e) is Called}:
            self._void(step, now)

    @property
    def has_news(self) -> bool:
        return bool(self._waiting)

    def emit(self, step: int, value: bytes, now: int) -> None:
        if step not in self._streamed:
            self._streamed.add(step)
            self._execution.deliver(Streaming(now, step))
            if parent := self._parent:  # which voids the items if a rewind gives the step up
                notice = encode_entries([Streaming(now, parent.step)])
                self._waiting.append(Outgoing(parent.run_id, notice))
        self._waiting.append(Chunk(now, self._parent.step if self._parent else step, value))

    def starts_again(self, step: int, now: int) -> None:
        if step in self._streamed:
            self._void(step, now)

    def _void(self, step: int, now: int) -> None:
        self._waiting.append(Chunk(now, self._parent.step if self._parent else step, None))

    def open_gate(self, command: Command, now: int) -> None:
        if command.step not in self._open_gates:
            self._open_gates.add(command.step)
            request: Request = command.detail
            run, message = self._execution, request.message
            self._waiting.append(
                Gate(
                    run.run_id,
                    command.step,
                    run.name,
                    command.name,
                    message and readable(run.metadata.scrub(message)),
                    request.assignee,
                    None if request.form is None else _schema(request.form),
                    now,
                    command.due,
                )
            )

    def add_to(self, effects: Effects, entries: list[Entry]) -> None:
        items, self._waiting = [*self._waiting, *self._execution.outbox], []
        self._execution.outbox = []
        for item in items:
            if type(item) is Chunk:
                effects.chunks.append(item)
            elif type(item) is Gate:
                effects.opened.append(item)
            elif type(item) is Outgoing:
                effects.signals.append((item.run_id, item.line))
            elif type(item) is Indexed:
                effects.searchable |= item.values
        if self._parent and effects.chunks:
            effects.parent, effects.streams_to_parent = self._parent.run_id, True
        effects.closed, self._closed = self._closed, []
        for entry in entries if self._open_gates else ():
            if isinstance(entry, Completed | Abandoned) and entry.step in self._open_gates:
                self._open_gates.remove(entry.step)
                effects.closed.append(entry.step)
                if getattr(entry, "value", None) == NULL:
                    effects.expired.append(entry.step)


def _schema(form: Any) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    schema = json_schema(form, definitions)
    return schema | {"$defs": definitions} if definitions else schema
