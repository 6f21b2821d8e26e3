"""Gates at which a run waits for a person."""

from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Raw

from perdure.authoring.calls import preview
from perdure.authoring.messages import reject
from perdure.core.execution import Execution
from perdure.model import codec
from perdure.model.exceptions import readable
from perdure.model.journal import NULL, Kind
from perdure.model.times import SECOND
from perdure.model.typed import fit
from perdure.model.views import Decision


class Request(NamedTuple):
    message: str | None
    form: Any
    assignee: str | None


async def wait_for_decision(
    execution: Execution, name: str, timeout: float | None, request: Request
) -> Decision:
    deadline = None if timeout is None else execution.now + round(timeout * SECOND)
    while True:
        left = "" if deadline is None else str(max(deadline - execution.now, 0))
        decision = await _open(execution, name, left, request)
        try:
            if request.form is not None and (decision.approved or decision.data is not None):
                decision.data = _filled(request.form, decision.data)
        except Exception as error:
            # A schema cannot say all that a class checks, so the gate opens again.
            reject(execution, name, error)
        else:
            return decision


def _filled(form: Any, data: Any) -> Any:
    if data is None:
        with suppress(Exception):  # a form's own validator may not expect None
            return fit(None, form, "data")
    return fit({} if data is None else data, form, "data")


def _open(execution: Execution, name: str, timeout: str, request: Request) -> Awaitable[Decision]:
    shown = preview(readable(request.message or "").encode(), execution.metadata)
    return execution.issue(
        Kind.APPROVAL, name, timeout, shown, partial(_read, request.form), request
    )


def _read(form: Any, data: Raw) -> Decision:
    if data == NULL:
        return Decision(approved=False, timed_out=True)
    # The hint mentions the form, so that its class is found, but the whole decision cannot fit it.
    hint = Any if form is None else tuple.__class_getitem__((form,))
    fields = codec.load(data, hint, strict=False)
    del fields["at"]
    return Decision(**fields)
