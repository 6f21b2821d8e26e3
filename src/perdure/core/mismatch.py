"""Explains, to someone new to replay, why a run and its code no longer agree."""

import traceback
from typing import Any

from perdure.core.command import Command, describe, is_library
from perdure.core.loop import Task
from perdure.model.exceptions import error_message
from perdure.model.journal import Called


class Mismatch(Exception):
    """The code does not repeat what the journal recorded."""


def explain(
    run_id: str,
    main: Task,
    asked: Command | None,
    recorded: Called | None,
    following: Called | None,
) -> Mismatch:
    """`following` is the next recorded call, for when the code asks for one more than before."""
    where = (asked and asked.where) or _position(main) or "the end of the workflow"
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
    return Mismatch(
        f"the workflow no longer does what this run recorded, at {where}.\n"
        f"  Recorded: {was}\n"
        f"  Now: it {now}\n"
        "  Why: its code changed, or it depends on something that varies, such as the clock, "
        "random numbers or a global. No step was run.\n"
        f"  To go on: {way_out}."
    )


def _instead(main: Task) -> str:
    if not main.done():
        return "does not ask for it"
    if main.cancelled():
        return "is cancelled"
    if error := main.exception():
        return f"raises {type(error).__name__}: {error_message(error):.200}"
    return "returns without asking for it"


def _position(main: Task) -> str:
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
