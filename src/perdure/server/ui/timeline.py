"""A run's steps, attempts, timers and messages along one axis of time."""

from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter

from msgspec import Raw

from perdure.model import codec
from perdure.model.history import History
from perdure.model.journal import (
    Abandoned,
    Called,
    Completed,
    Entry,
    Failed,
    Kind,
    Message,
    Retrying,
    Signalled,
)
from perdure.model.masking import Metadata
from perdure.model.status import Status
from perdure.model.times import to_datetime, to_micros
from perdure.model.views import RunStatus, StepInfo
from perdure.server.ui.formats import cut, pretty

_TIMERS = frozenset({Kind.SLEEP, Kind.TIMEOUT})
_LARGEST_PARSED = 200_000
_LONGEST_SHOWN = 3000
_OF_A_STEP = frozenset({Completed, Failed, Retrying, Abandoned})


@dataclass(slots=True)
class Row:
    id: str
    name: str
    kind: str
    status: Status
    start: int
    end: int | None = None
    due: int | None = None
    step: StepInfo | None = None
    entries: list[Entry] = field(default_factory=list)

    @property
    def started_at(self) -> datetime:
        return to_datetime(self.start)

    def spans(self, now: int) -> list[tuple[Status, int, int]]:
        """Each attempt, and each pause between two."""
        spans, at = [], self.start
        for entry in self.entries:
            if type(entry) is Retrying:
                again = min(entry.due, self.end or now)
                spans += [(Status.FAILED, at, entry.at), (Status.PENDING, entry.at, again)]
                at = again
        is_timer = self.kind == "timer" and self.status is Status.SUCCESS
        return [*spans, (Status.WAITING if is_timer else self.status, at, self.end or now)]

    def details(self, secrets: Metadata) -> list[tuple[str, str]]:
        """Its value, and its latest errors."""
        failures = [e.failure for e in self.entries if isinstance(e, Failed | Retrying)]
        found = [
            (f"Attempt {number} failed", secrets.scrub(failure.summary))
            for number, failure in list(enumerate(failures, 1))[-5:]
        ]
        if failures and failures[-1].traceback:  # its end says most
            found.append(("Traceback", secrets.scrub(failures[-1].traceback)[-_LONGEST_SHOWN:]))
        if self.step and self.step.error and not failures:
            found.append(("Error", secrets.scrub(self.step.error)))
        for entry in self.entries[-1:] if self.kind != "timer" else ():
            if isinstance(entry, Completed | Message):
                title = "Result" if type(entry) is Completed else "Value"
                found.append((title, _shown(entry.value, secrets)))
        return [(title, cut(text, _LONGEST_SHOWN)) for title, text in found]


def _shown(value: Raw, secrets: Metadata) -> str:
    if len(value) > _LARGEST_PARSED:
        return f"({len(value):,} bytes)"
    return secrets.scrub(pretty(secrets.without_hidden(codec.stored_to_json(value))))


def rows_of(history: History, run: RunStatus) -> list[Row | StepInfo]:
    """Oldest first. Steps may be very many, so only those of one page are `drawn`."""
    ended_at = to_micros(run.finished_at) if run.finished_at else None
    rows: list[Row] = []
    timers: dict[int, Row] = {}
    for position, entry in enumerate(history.entries):
        if type(entry) is Called:
            if entry.kind in _TIMERS:
                row = Row(f"s{entry.step}", entry.kind, "timer", Status.WAITING, entry.at)
                row.due, timers[entry.step] = entry.due, row
        elif type(entry) is Completed or type(entry) is Abandoned:
            if timer := timers.get(entry.step):
                timer.status = Status.SUCCESS if type(entry) is Completed else Status.CANCELLED
                timer.end, timer.due = entry.at, None
        elif isinstance(entry, Message):
            kind = "signal" if type(entry) is Signalled else "update"
            row = Row(f"m{position}", entry.name, kind, Status.SUCCESS, entry.at, entry.at)
            row.entries = [entry]
            rows.append(row)
    for timer in timers.values():
        if timer.end is None and ended_at is not None:
            timer.status, timer.end, timer.due = Status.CANCELLED, ended_at, None
        rows.append(timer)
    is_idle = all(row.end for row in rows) and all(step.finished_at for step in run.steps)
    every: list[Row | StepInfo] = [*rows, *run.steps]
    if run.status is Status.WAITING and is_idle:  # such as for a signal
        name, since = run.waiting_for or "a message", history.entries[-1].at
        every.append(Row("wait", name, "wait", Status.WAITING, since))
    return sorted(every, key=attrgetter("started_at"))


def drawn(shown: list[Row | StepInfo], history: History, run: RunStatus) -> list[Row]:
    rows = [each if isinstance(each, Row) else _row_of(each, run) for each in shown]
    by_step = {row.step.step_id: row for row in rows if row.step}
    for entry in history.entries:
        if type(entry) in _OF_A_STEP and (row := by_step.get(entry.step)):  # type: ignore[attr-defined]
            row.entries.append(entry)
    return rows


def _row_of(step: StepInfo, run: RunStatus) -> Row:
    start, end = to_micros(step.started_at), step.finished_at or run.finished_at
    return Row(
        f"s{step.step_id}" if step.step_id else f"n{start}-{step.name}",
        *(step.name, step.kind, step.status, start),
        to_micros(end) if end else None,
        to_micros(step.due_at) if step.due_at else None,
        step,
    )
