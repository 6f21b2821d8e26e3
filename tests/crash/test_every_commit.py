"""Set CRASH_SEEDS to a range, such as 100-600, to explore other programs."""

import os
from itertools import groupby

import pytest

from perdure.core import replay
from perdure.model.journal import Completed
from perdure.store.sql.transitions import Transitions
from perdure.worker import run
from tests.crash import features
from tests.crash.definitions import Program, define
from tests.crash.programs import Construct, Gather, Sequence, Step
from tests.crash.trial import BrokenGuarantee, cut_everywhere

FIRST, END = map(int, os.environ.get("CRASH_SEEDS", "0-12").split("-"))
GROUPS = 6


@pytest.mark.parametrize("group", range(GROUPS))
async def test_guarantees_hold_whichever_commit_a_crash_falls_on(db_url, group, monkeypatch):
    if group % 2:
        # Waiting runs leave memory at once, so that each wait ends in a replay too.
        monkeypatch.setattr(run, "_GRACE", 0)
        monkeypatch.setattr(run, "_GRACE_PER_ENTRY", 0)
    programs = [Program.generate(seed) for seed in range(FIRST + group, END, GROUPS)]
    if db_url.startswith("sqlite"):
        cuts = [await cut_everywhere(db_url, program) for program in programs]
    else:
        some = programs[: len(programs) // 4 or 1]
        cuts = [await cut_everywhere(db_url, program, 3) for program in some]
    assert sum(cuts) > 0


def test_the_default_programs_use_every_feature():
    used = {type(each) for seed in range(12) for each in Program.generate(seed).constructs}
    assert used >= {
        kind for kind in Construct.__subclasses__() if kind.__module__ == features.__name__
    }


async def explore(url):
    """A program whose second step always ends before its first, and that goes on after both."""
    define()
    slow, quick, last = (
        Step(name, seconds, failures=0, max_retries=0, draws=False)
        for name, seconds in [("Slow", 0.012), ("Quick", 0), ("Last", 0)]
    )
    root = Sequence("Root", [Gather("Both", [slow, quick], return_exceptions=False), last])
    await cut_everywhere(url, Program(0, root))


async def test_the_check_fails_without_the_fence(sqlite_url, monkeypatch):
    fenced = Transitions._refusal

    def unfenced(row, turn):
        if row is not None:
            turn.token = row.token
        return fenced(row, turn)

    monkeypatch.setattr(Transitions, "_refusal", staticmethod(unfenced))
    with pytest.raises(BrokenGuarantee, match="committed after it had lost its lease"):
        await explore(sqlite_url)


async def test_the_check_fails_without_the_recorded_order(sqlite_url, monkeypatch):
    as_recorded = replay.replay_entries

    def is_result(entry):
        return type(entry) is Completed

    def in_call_order(execution, entries):
        reordered = []
        for _, group in groupby(entries, is_result):
            reordered += sorted(group, key=lambda entry: entry.step if is_result(entry) else 0)
        return as_recorded(execution, reordered)

    monkeypatch.setattr(replay, "replay_entries", in_call_order)
    with pytest.raises(BrokenGuarantee, match=r"a replay saw|unchanged code was suspended"):
        await explore(sqlite_url)
