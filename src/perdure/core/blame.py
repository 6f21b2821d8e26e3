"""Works out which steps made a run fail, so that a retry repeats those and nothing else."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from perdure.model.failure import Failure


class _Setback(NamedTuple):
    step: int
    turn: int
    error: BaseException | None = None
    failure: Failure | None = None


class Blame:
    """Turns are named by the position of their trigger in the history."""

    __slots__ = ("_failed", "_last_timeout", "_stopped_at", "_unanswered", "_undone")

    def __init__(self) -> None:
        self._failed: dict[int, _Setback] = {}  # by the id of the error, which it keeps alive
        self._last_timeout: _Setback | None = None
        self._unanswered: list[_Setback] = []
        self._stopped_at: int | None = None
        # By the id of the error that set a saga's undoing off: the error, and how things stood.
        self._undone: dict[int, tuple[BaseException, int, list[_Setback]]] = {}

    def failed(self, step: int, turn: int, error: BaseException, failure: Failure) -> None:
        if self._stopped_at is None:
            setback = self._failed[id(error)] = _Setback(step, turn, error, failure)
            self._unanswered.append(setback)

    def timed_out(self, step: int, turn: int) -> None:
        if self._stopped_at is None:
            self._last_timeout = _Setback(step, turn)
            self._unanswered.append(self._last_timeout)

    def acted(self) -> None:
        """The workflow went on to another step, which may be its answer to earlier failures."""
        if self._unanswered and self._stopped_at is None:
            self._unanswered = []

    def undoing(self, turn: int, error: BaseException) -> None:
        """A saga's undo steps are no answer to the error, which goes on after them."""
        self._undone.setdefault(id(error), (error, turn, list(self._unanswered)))

    def stopped(self, turn: int) -> None:
        """From here on there is only clean-up."""
        if self._stopped_at is None:
            self._stopped_at = turn

    def rewind_point(self, error: BaseException | None) -> tuple[int, tuple[int, ...]]:
        """The turn to go on from, and the steps to do again."""
        assert self._stopped_at is not None
        causes = [] if error is None else [*self._causes(error, set()), *self._unanswered]
        _, undone_at, unanswered = self._undone.get(id(error), (None, self._stopped_at, []))
        causes += unanswered
        cut = min([self._stopped_at, undone_at, *(cause.turn for cause in causes)])
        return cut, tuple(sorted({cause.step for cause in causes}))

    def failure_of(self, error: BaseException) -> Failure:
        """A step's error keeps the traceback from where it was first raised."""
        failure = Failure.of(error)
        setback = self._failed.get(id(error))
        if setback is None or setback.failure is None:
            return failure
        trace = f"{setback.failure.traceback}\nIt reached the workflow:\n\n{failure.traceback}"
        return replace(setback.failure, traceback=trace)

    def _causes(self, error: BaseException | None, seen: set[int]) -> Iterator[_Setback]:
        if error is None or id(error) in seen:
            return
        seen.add(id(error))
        if id(error) in self._failed:
            yield self._failed[id(error)]
        elif isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                yield from self._causes(member, seen)
        elif isinstance(error, TimeoutError) and self._last_timeout:
            yield self._last_timeout
        else:
            yield from self._causes(error.__cause__ or error.__context__, seen)
