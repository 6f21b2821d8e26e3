import os
import subprocess
import sys

import pytest

from benchmarks.measuring import ROOT
from benchmarks.table import Series, alone, compared
from benchmarks.workloads import WORKLOADS


def benchmark(*words):
    """What it prints, with no peer's program to be found."""
    tiny = "--db", "sqlite", "--size", "2", "--rounds", "1"
    command = [sys.executable, "-m", "benchmarks", *words, *tiny]
    env = os.environ | {"PATH": os.devnull}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == ("MISSED" in done.stdout), done.stdout + done.stderr
    assert "Rounds: 1" in done.stdout, done.stderr
    return done.stdout


def rows(printed):
    lines = [line for line in printed.splitlines() if line.startswith("| SQLite")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_every_workload_gives_a_figure_for_perdure_and_a_missing_peer_is_named():
    printed = benchmark(*WORKLOADS, "--peers", "temporal")
    for (_, ours, _, theirs, *_), workload in zip(rows(printed), WORKLOADS.values(), strict=True):
        number, unit = ours.split()
        assert float(number.replace(",", "")) > 0
        assert (unit, theirs) == (workload.unit, "not installed")
    assert "Temporal needs" in printed


def test_other_work_gives_figures_with_no_peer():
    found = rows(benchmark("pipelines", "resume", "--peers", "none"))
    assert len(found) == 7
    assert all(ours[0].isdigit() for _, ours, *_ in found)


@pytest.mark.parametrize(
    ("unit", "ratio", "verdict"), [("runs/s", "4.00x", "met"), ("ms", "0.25x", "MISSED")]
)
def test_a_ratio_is_the_median_round_in_the_direction_of_better(unit, ratio, verdict):
    row = compared("work", unit, Series([8, 30, 20]), "peer", Series([2, 10, 2]), target=3)
    assert (row.ratio, row.verdict) == (ratio, verdict)


def test_a_target_with_no_figure_is_not_met():
    failed = Series(problem="failed")
    assert compared("work", "ms", Series([1]), "peer", failed, target=1).verdict == "not measured"
    assert alone("work", "ms", failed, under=1).verdict == "not measured"
