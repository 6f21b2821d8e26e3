"""Explains, to someone new to replay, why a run and its code no longer agree."""

import traceback
from typing import Any

from perdure.core.command import Command, describe, is_library
from perdure.core.loop import Task
from perdure.model.exceptions import error_message
from perdure.model.journal import Called


class Mismatch(Exception):
    """The code does not repeat what the journal recorded."""

    where = ""
    # In words that hold for every run that differs in the same way.
    cause = "it cannot be taken back"
    # What this run recorded, and what the code does now.
    sides = ""

    @classmethod
    def at(cls, where: str, cause: str, was: str, now: str, advice: str = "") -> "Mismatch":
        where = where or "the end of the workflow"
        mismatch = cls(
            f"the workflow no longer does what this run recorded, at {where}.\n"
            f"  Recorded: {was}\n  Now: it {now}{advice}"
        )
        mismatch.where, mismatch.cause = where, cause
        mismatch.sides = f"Recorded: {was}\nNow: it {now}"
        return mismatch


def explain(
    run_id: str,
    main: Task,
    asked: Command | None,
    recorded: Called | None,
    following: Called | None,
) -> Mismatch:
    """`following` is the next recorded call, for when the code asks for one more than before."""
    where = (asked and asked.where) or position(main)
    culprit = recorded or following
    if recorded:
        was = f"{describe(recorded)} as step {recorded.step}"
    else:
        was = "no such call at this point"
        if following:
            was += f" (next came step {following.step}, {describe(following)})"
    now = f"asks for {describe(asked)}" if asked else _instead(main)
    way_out = f"put the earlier code back, then run `perdure resume {run_id}`"
    if culprit:
        way_out += (
            f"; or keep this code and run `perdure resume {run_id} --from {culprit.step}`, which "
            f"runs step {culprit.step} and what depends on it again"
        )
    advice = (
        "\n  Why: its code changed, or it depends on something that varies, such as the clock, "
        "random numbers or a global. No step was run.\n"
        f"  To go on: {way_out}."
    )
    return Mismatch.at(where, _cause(asked, recorded), was, now, advice)


def _cause(asked: Command | None, recorded: Called | None) -> str:
    if asked is None:
        return f"it no longer calls {recorded.name if recorded else 'what it did'}"
    if recorded is None:
        return f"it has a new call of {asked.name}"
    if (asked.kind, asked.name) == (recorded.kind, recorded.name):
        return f"it calls {asked.name} with other arguments"
    return f"it calls {asked.name} in place of {recorded.name}"


def _instead(main: Task) -> str:
    if not main.done():
        return "does not ask for it"
    if main.cancelled():
        return "is cancelled"
    if error := main.exception():
        return f"raises {type(error).__name__}: {error_message(error):.200}"
    return "returns without asking for it"


def position(main: Task) -> str:
    """The innermost line of the user's code at which the workflow waits or has raised."""
    lines = []
    if not main.done():
        waiting: Any = main.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            lines.append((frame, frame.f_lineno))
            waiting = waiting.cr_await
    elif not main.cancelled() and (error := main.exception()):
        lines += traceback.walk_tb(error.__traceback__)
    for frame, line in reversed(lines):
        if not is_library(frame.f_globals.get("__name__", "")):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
