"""Sagas: steps that are undone, in reverse, if what follows them fails or is cancelled."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

from perdure.authoring.remote import CallOptions
from perdure.core.command import Command
from perdure.core.execution import AT_ONCE, Execution
from perdure.model import codec
from perdure.model.errors import InvalidInput
from perdure.model.exceptions import error_message
from perdure.model.journal import Called, Kind
from perdure.model.policy import NO_RETRIES, RetryPolicy

UNDO_POLICY = RetryPolicy(max_retries=5, initial_delay=0.1)


class _Undo(NamedTuple):
    call: Callable[..., Any]
    arguments: bytes


class Saga:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._undos: list[_Undo] = []
        self._entry: Command | None = None
        self._cancelled = False

    def on_failure(self, undo: Any, /, *args: Any, **kwargs: Any) -> None:
        """Register an activity or workflow that undoes a step, with its arguments as they are now.

        An activity with no retry policy of its own is retried five times.
        """
        if self._entry is None:
            raise InvalidInput("use the saga as `async with ctx.saga() as saga:`")
        if not isinstance(undo, CallOptions) and not hasattr(undo, "signature"):
            raise InvalidInput(f"{undo!r:.60} is not decorated with @activity or @workflow")
        if hasattr(undo, "signature"):
            undo.signature.bind(args, kwargs)
        has_none = getattr(undo, "retry_policy", NO_RETRIES) is NO_RETRIES
        if isinstance(undo, CallOptions) and has_none and undo.chosen_policy is None:
            undo = undo.options(retry_policy=UNDO_POLICY)
        self._undos.append(_Undo(undo, codec.dump([list(args), kwargs])))

    async def __aenter__(self) -> Self:
        self._entry = self._execution.issue(Kind.SAGA, "saga", "", "", None, None)
        self._entry.due = AT_ONCE
        await self._entry
        return self

    async def __aexit__(
        self, _: object, error: BaseException | None, __: TracebackType | None
    ) -> None:
        execution, entry, self._entry = self._execution, self._entry, None
        is_failure = isinstance(error, Exception | BaseExceptionGroup | asyncio.CancelledError)
        if not (is_failure and self._undos and entry) or execution.loop.closed:
            return
        assert error is not None
        execution.undoing(entry.step, error)
        left: list[tuple[_Undo, Command | None]] = [(undo, None) for undo in reversed(self._undos)]
        while left := [failed for each in left if (failed := await self._try(*each))]:
            await self._wait(execution.issue(Kind.REPAIR, "repair", "", "", None, None), left)
        if self._cancelled and not isinstance(error, asyncio.CancelledError):
            raise asyncio.CancelledError from error

    async def _try(self, undo: _Undo, before: Command | None) -> tuple[_Undo, Command] | None:
        if before is not None:
            # The same step again, so that it has the same idempotency key.
            again = Called(0, before.step, before.kind, before.name, before.digest, "")
            self._execution.past().offer_too(again)
        args, kwargs = codec.load(undo.arguments)
        step = undo.call(*args, **kwargs)
        await self._wait(step)
        return None if step.exception() is None else (undo, step)

    async def _wait(self, command: Command, failed: Any = ()) -> None:
        """Nothing interrupts an undo: a cancel or timeout waits until all are done."""
        if failed:
            command.preview = "; ".join(_problem(step) for _, step in failed[:5])
            command.preview = self._execution.metadata.scrub(command.preview)
        while not command.done():
            try:
                await asyncio.wait([command])
            except asyncio.CancelledError:
                self._cancelled = True


def _problem(step: Command) -> str:
    error = step.exception()
    assert error is not None
    return (
        f"{step.name} (step {step.step}) raised {type(error).__name__}: {error_message(error):.200}"
    )
