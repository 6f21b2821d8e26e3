"""Measures Perdure and a baseline in turns, each time in a new process on a new database.

A result is the median of the rounds' ratios. The exit code is 1 if a target is missed.
"""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.measuring import ROOT, command
from benchmarks.workloads import BASELINES, WORKLOADS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    add("--db", choices=BASELINES, default="sqlite")
    add("--rounds", type=int, default=3, help="at least 3 (default: 3)")
    add("--size", type=int, help="runs or steps per measurement, instead of each workload's own")
    add("--prefill", type=int, default=0, metavar="N", help="finished runs in Perdure's database")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {min(unknown)!r}; use {', '.join(WORKLOADS)}")
    if options.rounds < 3:
        parser.error("--rounds must be 3 or more, since single measurements vary too much")
    if options.prefill < 0 or (options.size is not None and options.size < 1):
        parser.error("--size must be 1 or more, and --prefill 0 or more")
    if not find_spec(BASELINES[options.db][0]):
        parser.error("the baseline is not installed; run `pip install -e '.[bench]'`")
    return options


def database_maker(kind: str, stack: ExitStack) -> Callable[[], str]:
    if kind == "sqlite":
        # In the checkout: the system's temporary folder may be in memory, where syncs are free.
        folder = stack.enter_context(TemporaryDirectory(prefix=".databases-", dir=ROOT))
        return lambda: f"sqlite:///{mkdtemp(dir=folder)}/benchmark.db"
    from tests.support.servers import running_server

    return stack.enter_context(running_server(kind)).new_database


def measure(engine: str, workload: str, url: str, size: int) -> float:
    done = subprocess.run(command(engine, workload, url, size), cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"{engine} failed at {workload}")
    return float(done.stdout.split()[-1])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def main() -> int:
    options = parse_options()
    sides = subject, baseline = ("perdure", options.db), BASELINES[options.db]
    rows = [["Workload", "Unit", *map(" on ".join, sides), "Ratio", "Range", "Target"]]
    all_met = True
    with ExitStack() as stack:
        new_database = {kind: database_maker(kind, stack) for kind in {subject[1], baseline[1]}}

        @cache
        def filled(kind: str) -> str:
            measure("perdure", "throughput", url := new_database[kind](), options.prefill)
            return url

        for name in options.workloads or WORKLOADS:
            workload, figures = WORKLOADS[name], {side: [] for side in sides}
            for number in range(options.rounds):
                # They take turns at going first, so that a drifting machine favours neither.
                for engine, kind in reversed(sides) if number % 2 else sides:
                    is_filled = options.prefill and engine == "perdure" and name != "enqueue"
                    url = filled(kind) if is_filled else new_database[kind]()
                    value = measure(engine, name, url, options.size or workload.size)
                    figures[engine, kind].append(value)
                    print(f"{name}, {engine} on {kind}: {figure(value)}", file=sys.stderr)
            ratios = sorted(map(workload.advantage, figures[subject], figures[baseline]))
            target = getattr(workload, options.db)
            met = median(ratios) >= target
            all_met &= met
            medians = [figure(median(figures[side])) for side in sides]
            ratio, spread = f"{median(ratios):.2f}x", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            verdict = f"{target:g}x, {'met' if met else 'MISSED'}"
            rows.append([name, workload.unit, *medians, ratio, spread, verdict])
    print_table(rows)
    print(
        f"\nMedians of {options.rounds} rounds; Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores; "
        f"{options.prefill:,} finished runs stored beforehand."
    )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
