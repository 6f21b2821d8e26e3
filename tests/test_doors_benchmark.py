"""The benchmarks check their own results, so it is enough that they run and fill their tables."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read memory from /proc")


def first_table(command):
    done = subprocess.run(
        [sys.executable, "-m", *command.split()],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    table = done.stdout[done.stdout.index("|") :].partition("\n\n")[0]
    head, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_the_matrix_has_a_figure_for_every_door():
    (row,) = first_table("benchmarks.doors --cases plain --doors all --scale 0.01 --sizes small")
    assert (row.pop("Case"), row.pop("Size")) == ("plain", "2 runs")
    assert len(row) == 9
    assert all(float(rate.replace(",", "")) > 0 for rate in row.values())


def test_the_soak_reports_memory_at_each_tenth():
    rows = first_table("benchmarks.soak --runs 20")
    assert [int(row["Runs"]) for row in rows] == list(range(2, 21, 2))
    assert all(float(row["Worker MB"]) > 1 for row in rows)
