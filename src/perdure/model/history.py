"""A journal with its rewinds applied."""

from collections.abc import Iterable
from typing import NamedTuple

from perdure.model import codec
from perdure.model.errors import OutcomeUnknown
from perdure.model.journal import (
    EMPTY,
    Begun,
    Called,
    Completed,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Indexed,
    Message,
    Resumed,
    ResumeRequested,
    Retrying,
    Rewound,
    Streaming,
    Trigger,
)
from perdure.model.masking import Metadata, WithHidden

_UNKNOWN = OutcomeUnknown.__name__


def load_metadata(created: Created) -> Metadata:
    if created.masked or created.hidden:
        data = codec.stored_to_json(created.input, reveal=True) if created.masked else {}
        hidden = [
            *created.hidden,
            *(data[key] for key in created.masked if data.get(key) is not None),
        ]
        return WithHidden(codec.load(created.metadata, strict=False), hidden)
    if created.metadata == EMPTY:
        return Metadata()
    return Metadata(codec.load(created.metadata, strict=False))


def turn_name(trigger: Entry, messages: int) -> str:
    """Unlike its position, this outlasts a rewind. `messages` counts those up to the turn."""
    if isinstance(trigger, Message):
        return f"message {messages}"
    return f"{type(trigger).__name__} {getattr(trigger, 'step', 0)} {trigger.at}"


class Redraw(NamedTuple):
    """From this many calls into a turn, random draws differ from those before a rewind."""

    turn: str
    calls: int
    generation: int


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
        # Whether someone has asked for this attempt at the run, which is then no automatic retry.
        self.is_requested = False
        # By step, superseded or not: the child that the code was told of, and the latest one.
        self.child_ids: dict[int, str] = {}
        self.delegated: dict[int, Delegated] = {}
        self.redraws: list[Redraw] = []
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
                self.begun.pop(entry.step, None)
                if entry.failure.type == _UNKNOWN:
                    self.begun[entry.step] = True
            case Ended():
                self.ended, self.resume, self.is_requested = entry, None, False
                self.retries += entry.retry_at is not None
            case ResumeRequested():
                self.resume, self.retries, self.is_requested = entry, 0, True
                # To resume a run that was told of an unknown outcome is to choose another try.
                self.begun = {step: told for step, told in self.begun.items() if not told}
            case Rewound():
                self._supersede(entry.to)
            case Resumed():
                self.resume, self.copying = None, False
            case Begun():
                self.begun[entry.step] = False
            case Delegated():
                self.child_ids.setdefault(entry.step, entry.child)
                self.delegated[entry.step] = entry
            case Streaming():
                self.streamed.add(entry.step)
            case Indexed():
                self.searchable |= entry.values

    def turn_of(self, step: int) -> tuple[int, int] | None:
        """The position of the turn that called a step, and how many calls it made before."""
        turn = calls = 0
        for position, entry in enumerate(self.entries):
            if isinstance(entry, Trigger):
                turn, calls = position, 0
            elif type(entry) is Called:
                if entry.step == step:
                    return turn, calls
                calls += 1
        return None

    def redraws_after_rewind(self) -> list[Redraw]:
        """A step that had succeeded is not run again with the ids that were drawn for it."""
        resume, entries = self.resume, self.entries
        if resume is None or not resume.from_step or not (found := self.turn_of(resume.from_step)):
            return self.redraws
        if not any(type(e) is Completed and e.step == resume.from_step for e in entries):
            return self.redraws
        turn, calls = found
        messages = sum(isinstance(entry, Message) for entry in entries[: turn + 1])
        return [*self.redraws, Redraw(turn_name(entries[turn], messages), calls, resume.at)]

    def _supersede(self, to: int) -> None:
        self.redraws = self.redraws_after_rewind()
        if self.ended is not None and self.ended.retry_at is None:
            self.retries = 0  # its parent's retry has reopened it, if nobody resumed it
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
