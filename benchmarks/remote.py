"""Measures a remote worker's throughput in turns with a worker on the database, and with Restate.

A result is the median of the rounds' ratios. The exit code is 1 if a target is missed.
"""

import argparse
import shutil
import sys
from contextlib import ExitStack
from statistics import median

from benchmarks.__main__ import database_maker, figure, measure, print_table
from benchmarks.workloads import BASELINES

# With the least that the remote worker's throughput should be, as a multiple of theirs.
OTHERS = {"perdure": ("a worker on the database", 1 / 3), "restate": ("Restate", 2)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    add = parser.add_argument
    add("--restate", metavar="PATH", help="the restate-server program; without it, it is left out")
    add("--db", choices=BASELINES, default="sqlite")
    add("--rounds", type=int, default=3)
    add("--size", type=int, default=3000, help="runs of three steps (default: 3000)")
    options = parser.parse_args()
    if min(options.rounds, options.size) < 1:
        parser.error("--rounds and --size must be 1 or more")
    if options.restate and not shutil.which(options.restate):
        parser.error(f"{options.restate} is not a program")
    engines = ["perdure_remote", "perdure", *["restate"] * bool(options.restate)]
    figures = {engine: [] for engine in engines}
    with ExitStack() as stack:
        new_database = database_maker(options.db, stack)
        for number in range(options.rounds):
            for engine in reversed(engines) if number % 2 else engines:
                place = options.restate if engine == "restate" else new_database()
                figures[engine].append(measure(engine, "queued", place, options.size))
                print(f"{engine}: {figure(figures[engine][-1])}", file=sys.stderr)
    ours, all_met = figures.pop("perdure_remote"), True
    rows = [["Beside", "Its runs/s", "Remote worker's", "Ratio", "Range", "Target"]]
    for engine, theirs in figures.items():
        name, target = OTHERS[engine]
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        all_met &= (met := median(ratios) >= target)
        medians = figure(median(theirs)), figure(median(ours)), f"{median(ratios):.2f}x"
        verdict = f"{target:.2g}x, {'met' if met else 'MISSED'}"
        rows.append([name, *medians, f"{ratios[0]:.2f} to {ratios[-1]:.2f}", verdict])
    print_table(rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
