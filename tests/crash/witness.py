"""Keeps its own account of one run, outside the engine, and holds the engine to its guarantees."""

from itertools import count, takewhile, zip_longest
from typing import NamedTuple

from tests.crash.programs import SETBACKS


class Effect(NamedTuple):
    name: str
    label: str
    key: str
    attempt: int
    succeeds: bool


def undo_label(effect):
    return f"undo {effect.strip('<>')}"


class Witness:
    def __init__(self, program):
        self.program = program
        self.faults = []
        self.effects = []
        # What the execution in memory has seen, and what had been seen by the last commit.
        self.seen = None
        self.committed = []
        self.run_id = None
        self.resumed_from_step = self.is_forked = False
        self.resumes = 0  # that a person asked for
        self._single_attempts = set()
        self._written = b""
        self._numbers = count(1)

    def fault(self, description):
        self.faults.append(description)

    def has_rewound(self):
        return b'["rewound"' in self._written

    def saw(self, construct, what):
        """The details of such sights, as far as they are committed."""
        return [sight[2] for sight in self.committed if sight[:2] == (construct.name, what)]

    def is_undone(self, effect):
        return any(e.label == undo_label(effect) and e.succeeds for e in self.effects)

    def single_attempt(self, label, key):
        if (key, self.resumes) in self._single_attempts:
            self.fault(f"{label} ran a second time, which nobody had asked for")
        self._single_attempts.add((key, self.resumes))

    def watch_execution(self, run_id):
        self.run_id, self.seen = run_id, []
        return self.seen

    def effect(self, label, key, attempt, succeeds):
        """A step begins. Its outcome will carry the name that this returns."""
        if f'{label}\\"'.encode() not in self._written:
            self.fault(f"{label} began before its call was committed")
        for earlier in self.effects:
            recorded = earlier.name.encode() in self._written
            if earlier.key == key and earlier.label != label:
                self.fault(f"{label} has the idempotency key of {earlier.label}")
            if earlier.key == key and recorded and (earlier.succeeds or earlier.attempt == attempt):
                self.fault(f"{label} ran again though {earlier} is recorded")
        same = [earlier for earlier in self.effects if earlier.label == label]
        if same and same[-1].key != key and not self._may_change_key(same):
            self.fault(f"{label} ran again with another idempotency key")
        name = f"<effect {next(self._numbers)}>"
        self.effects.append(Effect(name, label, key, attempt, succeeds))
        return name

    def _may_change_key(self, same):
        """Only the rewind of a step that had succeeded makes it a new step."""
        return self.is_forked or any(
            effect.succeeds and b'"rewound"' in self._written.partition(effect.name.encode())[2]
            for effect in same
            if effect.key == same[-1].key
        )

    def commit(self, body, seen):
        """`body` is on disk, from an execution that had `seen` this much."""
        self._written += body
        if seen is None:
            return
        kept = self.committed
        if b'["rewound"' in body:
            # A rewind goes back no further than the first thing that went wrong, or its saga.
            undone = {sight[0] for sight in kept if sight[1] == "undoing"}
            kept = [] if self.resumed_from_step else kept
            kept = list(
                takewhile(lambda sight: sight[1] not in SETBACKS and sight[0] not in undone, kept)
            )
        for before, now in zip_longest(kept, seen[: len(kept)]):
            if before != now:
                self.fault(f"a replay saw {now} where an earlier execution saw {before}")
                break
        for name, what, detail, _ in seen:
            if what == "counts on" and self.is_undone(detail.strip("'")):
                self.fault(f"{name} counts on {detail}, which was undone")
        self.committed = [] if b',"PENDING",' in body else seen
