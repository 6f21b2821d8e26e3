"""Runs a workflow's code over an exported journal, with no database and no step."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.core.command import Command, describe
from perdure.core.execution import Execution
from perdure.core.loop import running_loop
from perdure.core.mismatch import Mismatch, position
from perdure.core.replay import look_back, replay_entries
from perdure.model import codec
from perdure.model.errors import Divergence, InvalidInput, UnknownWorkflow
from perdure.model.exports import NO_DIGEST, Export, read_export
from perdure.model.history import History
from perdure.model.inputs import as_object
from perdure.model.journal import NULL, Called, Completed, Ended, Entry, Kind, Trigger
from perdure.model.masking import MASK
from perdure.model.status import Status

_MASKS = re.compile(f'"?{re.escape(MASK)}"?')
_MASKED = (
    "This export has *** in place of the run's masked values. If the code depends on one, that "
    "alone can explain the difference: give the value, or a stand-in, as metadata or input."
)


class Replayed(Struct, kw_only=True):
    """Where the code has got to when the journal ends. `WAITING` means that it has not ended."""

    run_id: str
    workflow_name: str
    status: Status
    recorded_status: Status
    result: Any
    error: BaseException | None
    # The calls that have no recorded outcome.
    open_calls: list[str]
    masked: bool


def replay(
    file: str | os.PathLike[str],
    *,
    metadata: Mapping[str, Any] | None = None,
    input_data: Mapping[str, Any] | None = None,
) -> Replayed:
    """Replay an export on the imported code. Raises `Divergence` if that does something else.

    `metadata` and `input_data` put back values that the export left out.
    """
    try:
        export, history = read_export(Path(file).expanduser().read_bytes(), os.fspath(file))
    except OSError as error:
        raise InvalidInput(f"{file} cannot be read: {error.strerror}") from None
    created = history.created
    created.metadata = _with(created.metadata, as_object("metadata", metadata))
    created.input = _with(created.input, as_object("the input", input_data))
    definition = _definition(export, created.origin)
    if running_loop() is None:
        return _replay(export, history, definition)
    with ThreadPoolExecutor(1) as thread:  # a workflow's tasks cannot run inside the caller's
        return thread.submit(_replay, export, history, definition).result()


def spec_definition(body: str, version: str) -> Definition:
    from perdure.specs.definition import define
    from perdure.specs.model import Spec

    return define(Spec.decode(body), version, from_file=False)


def failed_instead(execution: Execution, recorded: str) -> Mismatch:
    assert execution.main and execution.ended and execution.ended.failure
    failure = execution.ended.failure
    return Mismatch.at(
        position(execution.main),
        f"it now raises {failure.type}",
        recorded,
        f"raises {failure.summary}",
    )


def _with(stored: Raw, values: dict[str, Any]) -> Raw:
    return Raw(codec.dump(codec.load(stored, strict=False) | values)) if values else stored


def _definition(export: Export, origin: str) -> Definition:
    if export.spec != NULL:
        return spec_definition(bytes(export.spec).decode(), export.version)
    if found := registry.find(export.kind, export.name, export.version, origin):
        return found
    version = f" in version {export.version!r}" if export.version else ""
    module = f", which was in {origin.partition(':')[0]}" if ":" in origin else ""
    raise UnknownWorkflow(f"import the {export.kind} {export.name!r}{version} first{module}")


def _replay(export: Export, history: History, definition: Definition) -> Replayed:
    entries = list(history.entries)
    recorded = next((entry for entry in entries if type(entry) is Ended), None)
    if recorded is not None and recorded.status is Status.SUCCESS:
        # With a turn after it, the last one may no more add calls than any other.
        entries.append(Completed(recorded.at, 0))
    kind = _MaskedExecution if export.masked else Execution
    execution = kind(export.run_id, definition.name, history.created, definition.execute)
    if isinstance(execution, _MaskedExecution):
        execution.recorded = entries
    try:
        look_back(execution, history, history.redraws)
        extra = replay_entries(execution, entries)
        _compare_ends(execution, recorded, export.masked)
        ended = execution.ended
        status = Status.WAITING if ended is None or ended.status is Status.PENDING else ended.status
        return Replayed(
            run_id=export.run_id,
            workflow_name=export.name,
            status=status,
            recorded_status=export.status,
            result=definition.load_result(ended.value)
            if ended and status is Status.SUCCESS
            else None,
            error=execution.error if status is Status.FAILED else None,
            open_calls=[describe(call) for call in [*execution.pending.values(), *extra]],
            masked=export.masked,
        )
    except Mismatch as mismatch:
        lines = [f"run {export.run_id} diverges at {mismatch.where}.", *mismatch.sides.split("\n")]
        message = "\n  ".join([*lines, _MASKED] if export.masked else lines)
        raise Divergence(execution.metadata.scrub(message)) from execution.error
    finally:
        execution.close()


def _compare_ends(execution: Execution, recorded: Ended | None, masked: bool) -> None:
    """Code that gets past a recorded failure has been mended, which is no divergence."""
    ended, failure = execution.ended, recorded and recorded.failure
    if execution.main is None or (recorded and recorded.status is Status.CANCELLED):
        return
    was = f"the run failed with {failure.summary}" if failure else "the run goes on"
    if recorded and recorded.status is Status.SUCCESS:
        was = f"the run returned {_shown(recorded.value):.200}"
    if ended and ended.status is Status.FAILED and ended.failure:
        if not failure or failure.type != ended.failure.type:
            raise failed_instead(execution, was)
    elif recorded and recorded.status is Status.SUCCESS:
        now = "does not end there"
        if ended and ended.status is Status.SUCCESS:
            result, expected = _shown(ended.value), _shown(recorded.value)
            if masked:
                result = execution.metadata.scrub(result)
            if result == expected or (masked and _may_be(result, expected)):
                return
            now = f"returns {result:.200}"
        raise Mismatch.at(position(execution.main), "it ends differently", was, now)


def _shown(value: Raw) -> str:
    # Through the canonical form, in which a set has one order.
    plain = codec.stored_to_json(codec.canonical(codec.load(value, strict=False)))
    return msgspec.json.encode(plain, order="sorted").decode()


def _may_be(text: str, recorded: str) -> bool:
    """Whether they agree, if each mask in `text` may stand for anything."""
    first, *pieces = _MASKS.split(text)
    if text == recorded or not pieces:
        return text == recorded
    if text.endswith("...") or recorded.endswith("..."):  # cut short, each at its own place
        return recorded.startswith(first)
    if not recorded.startswith(first):
        return False
    at = len(first)
    for piece in pieces[:-1]:
        if (found := recorded.find(piece, at)) < 0:
            return False
        at = found + len(piece)
    return recorded[at:].endswith(pieces[-1])


class _MaskedExecution(Execution):
    """Knows a call whose arguments had masked values by what the export shows of them."""

    recorded: list[Entry]
    _listed_turn = -1
    _unasked: dict[tuple[Kind, str], deque[Called]]

    def issue(
        self,
        kind: Kind,
        name: str,
        digest: str,
        preview: str,
        decode: Callable[[Raw], Any] | None,
        detail: Any,
    ) -> Command:
        if kind in (Kind.ACTIVITY, Kind.CHILD):
            calls = self._calls_of_turn().get((kind, name), deque())
            found = next((call for call in calls if _is(call, digest, preview)), None)
            if found := found or next((c for c in calls if _could_be(c, preview)), None):
                calls.remove(found)
                digest = found.digest
        return super().issue(kind, name, digest, preview, decode, detail)

    def _calls_of_turn(self) -> dict[tuple[Kind, str], deque[Called]]:
        if self._listed_turn != self.turn:
            self._listed_turn, self._unasked = self.turn, {}
            for at in range(self.turn + 1, len(self.recorded)):
                if isinstance(entry := self.recorded[at], Trigger):
                    break
                if type(entry) is Called:
                    self._unasked.setdefault((entry.kind, entry.name), deque()).append(entry)
        return self._unasked


def _is(call: Called, digest: str, preview: str) -> bool:
    return call.preview == preview if call.digest.startswith(NO_DIGEST) else call.digest == digest


def _could_be(call: Called, preview: str) -> bool:
    return MASK in preview and _may_be(preview, call.preview)
