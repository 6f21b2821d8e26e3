"""A journal with its rewinds applied."""

from collections.abc import Iterable

from perdure.model import codec
from perdure.model.errors import OutcomeUnknown
from perdure.model.journal import (
    EMPTY,
    Begun,
    Called,
    Completed,
    Created,
    Ended,
    Entry,
    Failed,
    Indexed,
    Resumed,
    ResumeRequested,
    Retrying,
    Rewound,
    Streaming,
)
from perdure.model.masking import Metadata

_UNKNOWN = OutcomeUnknown.__name__


def load_metadata(created: Created) -> Metadata:
    if created.metadata == EMPTY:
        return Metadata()
    return Metadata(codec.load(created.metadata, strict=False))


class History:
    """`entries` are those that still count; positions elsewhere are indexes into them."""

    def __init__(self, journal: Iterable[Entry]) -> None:
        self.entries: list[Entry] = []
        self.last_step = 0
        self.retries = 0
        self.failed_attempts: dict[int, int] = {}
        # Whether the entries that are being added are a rewind's copies of earlier ones.
        self.copying = False
        self.ended: Ended | None = None
        # A request that no worker has acted on yet.
        self.resume: ResumeRequested | None = None
        # Superseded calls that never succeeded. Made again, they keep their idempotency keys.
        self.unsettled: dict[int, Called] = {}
        # At-most-once steps that may have had their effect, and whether the workflow was told so.
        self.begun: dict[int, bool] = {}
        self.streamed: set[int] = set()
        self.searchable: dict[str, str | None] = {}
        for entry in journal:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if type(entry) is Called:
            self.last_step = max(self.last_step, entry.step)
            self.unsettled.pop(entry.step, None)
        elif type(entry) is not Completed:
            self._add_rare(entry)
        elif self.begun:
            self.begun.pop(entry.step, None)
        self.entries.append(entry)

    def _add_rare(self, entry: Entry) -> None:
        match entry:
            case Created():
                self.last_step = entry.last_step
                self.searchable |= entry.searchable or {}
            case Retrying() | Failed() if not self.copying:
                self.failed_attempts[entry.step] = self.failed_attempts.get(entry.step, 0) + 1
                if self.begun.pop(entry.step, None) is not None and entry.failure.type == _UNKNOWN:
                    self.begun[entry.step] = True
            case Ended():
                self.ended, self.resume = entry, None
                self.retries += entry.retry_at is not None
            case ResumeRequested():
                self.resume, self.retries = entry, 0
                # To resume a run that was told of an unknown outcome is to choose another try.
                self.begun = {step: told for step, told in self.begun.items() if not told}
            case Rewound():
                self._supersede(entry.to)
            case Resumed():
                self.resume, self.copying = None, False
            case Begun():
                self.begun[entry.step] = False
            case Streaming():
                self.streamed.add(entry.step)
            case Indexed():
                self.searchable |= entry.values

    def _supersede(self, to: int) -> None:
        for entry in self.entries[to:]:
            if type(entry) is Called:
                self.unsettled[entry.step] = entry
            elif type(entry) is Completed:
                self.unsettled.pop(entry.step, None)
        del self.entries[to:]
        self.ended, self.copying = None, True

    @property
    def created(self) -> Created:
        first = self.entries[0]
        if type(first) is not Created:
            raise ValueError("the journal does not begin with the run's creation")
        return first
