"""A journal with its rewinds applied."""

from collections.abc import Iterable

from perdure.model import codec
from perdure.model.journal import (
    EMPTY,
    Called,
    Completed,
    Created,
    Ended,
    Entry,
    Failed,
    Resumed,
    ResumeRequested,
    Retrying,
    Rewound,
)
from perdure.model.masking import Metadata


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
        for entry in journal:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        if type(entry) is Called:
            self.last_step = max(self.last_step, entry.step)
            self.unsettled.pop(entry.step, None)
        elif type(entry) is Completed:
            pass
        elif (type(entry) is Retrying or type(entry) is Failed) and not self.copying:
            self.failed_attempts[entry.step] = self.failed_attempts.get(entry.step, 0) + 1
        elif type(entry) is Ended:
            self.ended, self.resume = entry, None
            self.retries += entry.retry_at is not None
        elif type(entry) is ResumeRequested:
            self.resume, self.retries = entry, 0
        elif type(entry) is Rewound:
            self._supersede(entry.to)
        elif type(entry) is Resumed:
            self.resume, self.copying = None, False
        self.entries.append(entry)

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
