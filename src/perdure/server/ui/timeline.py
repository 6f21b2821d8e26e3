"""A run's steps, attempts, timers and messages along one axis of time."""

from collections import defaultdict
from dataclasses import dataclass, field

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
from perdure.model.times import to_micros
from perdure.model.views import RunStatus, StepInfo
from perdure.server.ui.formats import cut, pretty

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


def rows_of(history: History, run: RunStatus) -> list[Row]:
    ended_at = to_micros(run.finished_at) if run.finished_at else None
    rows: list[Row] = []
    outcomes: dict[int, list[Entry]] = defaultdict(list)
    timers: list[Called] = []
    for position, entry in enumerate(history.entries):
        if type(entry) in _OF_A_STEP:
            outcomes[entry.step].append(entry)  # type: ignore[attr-defined]
        elif type(entry) is Called:
            if entry.kind in (Kind.SLEEP, Kind.TIMEOUT):
                timers.append(entry)
        elif isinstance(entry, Message):
            kind = "signal" if type(entry) is Signalled else "update"
            row = Row(f"m{position}", entry.name, kind, Status.SUCCESS, entry.at, entry.at)
            row.entries = [entry]
            rows.append(row)
    for call in timers:
        row = Row(f"s{call.step}", call.kind, "timer", Status.WAITING, call.at, due=call.due)
        for last in outcomes[call.step][-1:]:
            row.status = Status.SUCCESS if type(last) is Completed else Status.CANCELLED
            row.end, row.due = last.at, None
        if row.end is None and ended_at is not None:
            row.status, row.end, row.due = Status.CANCELLED, ended_at, None
        rows.append(row)
    for number, step in enumerate(run.steps):
        rows.append(
            Row(
                f"s{step.step_id}" if step.step_id else f"n{number}",
                *(step.name, step.kind, step.status, to_micros(step.started_at)),
                to_micros(step.finished_at) if step.finished_at else ended_at,
                to_micros(step.due_at) if step.due_at else None,
                step,
                outcomes[step.step_id],
            )
        )
    if run.status is Status.WAITING and all(row.end for row in rows):  # such as for a signal
        name, since = run.waiting_for or "a message", history.entries[-1].at
        rows.append(Row("wait", name, "wait", Status.WAITING, since))
    return sorted(rows, key=lambda row: row.start)
