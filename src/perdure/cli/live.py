"""The live display of a run. Only this module imports rich, which is slow to load."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from perdure import Event, Status, StepInfo
from perdure.cli.output import count, local_time, printable
from perdure.cli.progress import Report, print_lines

_MOST_SHOWN = 8
_TROUBLE = ("_failed", "_retrying", "_rejected", "_timed_out", "_undoing")


class _Board:
    """Updated on the event loop, and drawn by rich's thread from one finished snapshot."""

    def __init__(self, title: str, recorded: Sequence[StepInfo]) -> None:
        self._title = printable(title)
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")
        self._done = sum(step.status is Status.SUCCESS for step in recorded)
        self._open = {s.step_id: f"{s.name} {s.arguments}" for s in recorded if not s.finished_at}
        self.update([])

    def update(self, events: list[Event]) -> None:
        for event in events:
            kind, data = event.event_type, event.event_data
            if (step := data.get("step_id")) is None or kind == "step_delegated":
                continue
            if due := data.get("due_at") or data.get("retry_at"):
                self._open[step] = f"{data['name']} waits until {local_time(due)}"
            elif kind == "approval_requested":
                self._open[step] = f"{data['name']} waits for approval {data['message']}"
            elif kind.endswith("_started"):
                self._open[step] = f"{data['name']} {data.get('arguments', '')}"
            else:
                self._open.pop(step, None)
                self._done += kind.endswith(("_completed", "_decided"))
        lines = [printable(line) for line in islice(self._open.values(), _MOST_SHOWN)]
        if more := len(self._open) - len(lines):
            lines.append(f"and {more:,} more")
        self._snapshot = f"{count(self._done, 'step')} done, {len(self._open):,} open", lines
        print_lines([event for event in events if event.event_type.endswith(_TROUBLE)])

    def __rich__(self) -> Group:
        tally, lines = self._snapshot
        elapsed = f"  {tally}, {time.monotonic() - self._began:.0f}s"
        self._spinner.update(text=Text.assemble((self._title, "bold"), elapsed))
        steps = (Text(f"  {line}", "dim", no_wrap=True, overflow="ellipsis") for line in lines)
        return Group(self._spinner, *steps)


@contextmanager
def live_display(title: str, recorded: Sequence[StepInfo]) -> Iterator[Report]:
    # What is printed meanwhile passes through this console, and must stay as it is.
    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
    if not console.is_interactive:
        yield print_lines
        return
    board = _Board(title, recorded)
    with Live(board, console=console, transient=True, refresh_per_second=8):
        # Live hides the cursor, and after kill -9 nothing would bring it back.
        console.show_cursor()
        yield board.update
