"""A run's events as they happen, on stderr."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from perdure import Event, StepInfo
from perdure.cli.output import local_time, note, printable, shorten

Report = Callable[[list[Event]], None]
_ALSO_SHOWN = {
    "workflow_retrying",
    "workflow_continued",
    "signal_received",
    "update_received",
    "update_failed",
    "message_rejected",
    "saga_undoing",
}


@contextmanager
def progress(title: str, recorded: Sequence[StepInfo]) -> Iterator[Report]:
    """A live display on a terminal, and otherwise a line for each event."""
    if not sys.stderr.isatty():
        yield print_lines
        return
    from perdure.cli.live import live_display

    with live_display(title, recorded) as report:
        yield report


def as_steps_start(events: list[Event]) -> list[Event]:
    """A step that `max_parallel` holds back is told when it starts, and not when it is called."""
    held = {e.event_data["step_id"] for e in events if e.event_type == "step_queued"}
    return [
        Event(e.timestamp, "step_started", e.event_data) if e.event_type == "step_dequeued" else e
        for e in events
        if not (
            e.event_type.endswith(("_started", "_queued")) and e.event_data.get("step_id") in held
        )
    ]


def print_lines(events: list[Event]) -> None:
    lines = [
        printable(f"{event.timestamp.astimezone():%T} {event.event_type} {details(event)}").rstrip()
        for event in events
        # The verb itself tells how the run begins and ends.
        if "step_id" in event.event_data or event.event_type in _ALSO_SHOWN
    ]
    if lines:
        note("\n".join(lines))


def details(event: Event) -> str:
    data = dict(event.event_data)
    words = [f"{data.pop('name')} #{data.pop('step_id')}"] if "step_id" in data else []
    if data.get("attempt") == 1:
        del data["attempt"]
    for key, value in data.items():
        if value or value is False:
            text = local_time(value) if isinstance(value, datetime) else shorten(str(value), 200)
            words.append(f"{key}={text}")
    return " ".join(words)
