"""Runs a scenario again and again, with a crash or a reordered race wherever one can fall."""

import inspect
import re
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from random import Random
from typing import Any, TypeVar
from unittest.mock import patch

from perdure.model import policy, records
from perdure.model.errors import InvalidInput
from perdure.testing.environment import Environment
from perdure.testing.script import Script

_LINES_OF_CONTEXT = 12
# Fixed, since a run's random draws depend on its times.
_START = datetime(2030, 1, 1, tzinfo=UTC)

R = TypeVar("R")
Choices = dict[int, int]


class CrashFailure(AssertionError):
    """A scenario failed. `case` repeats it, and `__cause__` is the scenario's own error."""

    def __init__(self, report: str, case: str = "") -> None:
        super().__init__(report)
        self.case = case


class _Scripted(Environment):
    def __init__(self, script: Script, options: dict[str, Any]) -> None:
        self._script = script
        self._tokens, self._jitter = Random(0), Random(0)
        super().__init__(**options)

    def _alone(self, go: Callable[[], R]) -> R:
        # Runs' seeds and retries' jitter repeat, so that cases differ only by their disturbances.
        def seeded() -> R:
            with (
                patch.object(records, "urandom", self._tokens.randbytes),
                patch.object(policy, "_jitter", self._jitter),
            ):
                return go()

        return super()._alone(seeded)


def explore_crashes(
    scenario: Callable[[Environment], object],
    *,
    depth: int = 1,
    case: str | None = None,
    **options: Any,
) -> int:
    """Run `scenario` in a new `Environment(**options)` for each way of disturbing it.

    A disturbance is a crash just before or after a commit, or a step that comes before or after
    those it races with. A case has up to `depth` of them, and cases with fewer come first, so the
    `CrashFailure` that this raises is a smallest one. Returns the number of cases that passed.
    """
    __tracebackhide__ = True
    if not callable(scenario) or inspect.iscoroutinefunction(scenario):
        raise InvalidInput("a scenario is a plain `def` that takes an Environment")
    if type(depth) is not int or depth < 1:
        raise InvalidInput(f"depth must be 1 or more, not {depth!r:.60}")
    options["now"] = options.get("now") or _START
    waiting, passed = deque([{} if case is None else _read_case(case)]), 0
    while waiting:
        choices = waiting.popleft()
        script = Script(choices)
        with _Scripted(script, options) as environment:
            try:
                outcome = scenario(environment)
            except BaseException as error:
                # What `pytest.fail` and `pytest.raises` raise is no Exception.
                if not isinstance(error, Exception) and type(error).__name__ != "Failed":
                    raise
                raise _failure(script, choices, passed, error) from error
        if outcome is False:
            raise _failure(script, choices, passed, AssertionError("the scenario returned False"))
        if not script.points:
            raise InvalidInput("the scenario ran no workflow in the environment that it was given")
        if case is not None and script.disturbances < len(choices):
            raise InvalidInput(f"the scenario does not reach the case {case!r}; explore it anew")
        passed += 1
        if case is None and len(choices) < depth:
            later = range(max(choices, default=-1) + 1, len(script.points))
            waiting += (choices | {at: n} for at in later for n in range(1, script.points[at]))
    return passed


def _read_case(case: str) -> Choices:
    if not isinstance(case, str) or not re.fullmatch(r"(\d{1,9}:\d{1,9} ?)*", case.strip()):
        raise InvalidInput(f"a case is as a failure prints it, such as '4:1', not {case!r:.60}")
    return {int(at): int(option) for at, option in re.findall(r"(\d+):(\d+)", case)}


def _failure(script: Script, choices: Choices, passed: int, error: BaseException) -> CrashFailure:
    case = " ".join(f"{at}:{option}" for at, option in choices.items())
    count = script.disturbances
    how = f"with {count} disturbance{'s' * (count > 1)}" if count else "even undisturbed"
    lines = [f"The scenario fails {how} (case {passed + 1}):", "", *_story(script), ""]
    lines.append(f"{type(error).__name__}: {error}")
    lines.append(f"Run this case alone with explore_crashes(..., case={case!r})")
    return CrashFailure("\n".join(lines), case)


def _story(script: Script) -> list[str]:
    """What happened near a disturbance and near the end."""
    story, lines = script.story, list[str]()
    marks = [at for at, (_, disturbs) in enumerate(story) if disturbs] + [len(story)]
    for at, (line, disturbs) in enumerate(story):
        if any(abs(at - mark) <= _LINES_OF_CONTEXT for mark in marks):
            lines.append(f"{'=>' if disturbs else '  '} {line}")
        elif lines[-1:] != ["   ..."]:
            lines.append("   ...")
    return lines
