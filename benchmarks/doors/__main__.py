"""Times each feature through each door, at one size and at ten times that.

With no choice made, it takes slices of the whole: the doors on SQLite, and the databases through
the async client. With one, it takes every combination of what is chosen.
"""

import argparse
import sys
from contextlib import ExitStack
from functools import cache

from benchmarks.bench import database_maker
from benchmarks.doors.cases import CASES
from benchmarks.doors.doors import DOORS
from benchmarks.doors.stage import measure
from benchmarks.table import figure, print_table

FAR = "-2ms"
NEAR_DATABASES = ["sqlite", "postgresql", "mysql"]
FAR_DATABASES = [f"postgresql{FAR}", f"mysql{FAR}"]
GROWTH = 10
QUICK_CASES = [name for name in CASES if name != "backlog"]
# In the others, a door does the same as in the plain case.
_BY_DOOR = "plain lone text-large records-large many-children signals approvals updates queries"
# Cases, doors and databases.
SLICES = [
    ([*_BY_DOOR.split(), "stream", "other-worker", "any-language"], list(DOORS), ["sqlite"]),
    (["plain"], list(DOORS), NEAR_DATABASES),
    (QUICK_CASES, ["async"], NEAR_DATABASES),
    (["backlog"], ["async"], ["sqlite", "postgresql"]),
    (["plain", "lone", "signals", "approvals", "other-worker"], ["async"], FAR_DATABASES),
]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doors", description=__doc__)
    add = parser.add_argument
    for flag, choices, default in (
        ("--cases", CASES, "all but backlog"),
        ("--doors", DOORS, "async"),
        ("--dbs", NEAR_DATABASES + FAR_DATABASES, "sqlite"),
    ):
        about = f"{', '.join(choices)} or all (default: {default})"
        add(flag, nargs="+", choices=[*choices, "all"], metavar="NAME", help=about)
    add("--scale", type=float, default=1, help="multiplies each size")
    add("--sizes", choices=["small", "large", "both"], default="both")
    options = parser.parse_args()
    if not 0 < options.scale <= 1000:
        parser.error("--scale must be above 0, and at most 1000")
    return options


def slices_of(options):
    if not (options.cases or options.doors or options.dbs):
        return SLICES
    choices = (
        (options.cases or QUICK_CASES, CASES),
        (options.doors or ["async"], DOORS),
        (options.dbs or ["sqlite"], NEAR_DATABASES + FAR_DATABASES),
    )
    return [[list(every) if "all" in chosen else chosen for chosen, every in choices]]


def rate(sizes):
    return figure(sizes[-1].units / sizes[-1].seconds)


def cpu(sizes):
    return figure(1e3 * sizes[-1].cpu_seconds / sizes[-1].units)


def growth(sizes):
    small, large = sizes
    memory = large.peak_megabytes / small.peak_megabytes
    return f"{large.seconds / small.seconds:.1f}x, {memory:.1f}x"


def peak(sizes):
    return figure(sizes[-1].peak_megabytes)


def round_trips(sizes):
    return figure(sizes[-1].round_trips / sizes[-1].units) if sizes[-1].round_trips else ""


class Matrix:
    def __init__(self, options, stack):
        self.scale = options.scale
        self.factors = {"small": [1], "large": [GROWTH], "both": [1, GROWTH]}[options.sizes]
        self.maker = cache(lambda kind: database_maker(kind, stack))
        self.cell = cache(self._cell)

    def sizes(self, size):
        return [max(round(size * self.scale), 1) * factor for factor in self.factors]

    def _cell(self, case, door, database):
        """The figures at each size."""
        if not DOORS[door].takes(CASES[case]):
            return None
        new_database, found = self.maker(database.removesuffix(FAR)), []
        for size in self.sizes(DOORS[door].size_for(CASES[case])):
            found.append(measure(case, door, new_database(), database.endswith(FAR), size))
            progress = f"{case}, {door}, {database}, {size}: {found[-1].seconds:.2f} s"
            print(progress, file=sys.stderr)
        return found

    def print_slice(self, cases, doors, databases):
        """The columns are the doors, or the databases if there is one door."""
        by_door, rows = len(doors) > 1, []
        for case in cases:
            size = f"{self.sizes(CASES[case].size)[-1]:,} {CASES[case].unit}"
            if by_door:
                for database in databases:
                    cells = [self.cell(case, door, database) for door in doors]
                    rows.append((f"{case}, {database}" if databases[1:] else case, size, cells))
            else:
                rows.append((case, size, [self.cell(case, *doors, each) for each in databases]))
        rows = [row for row in rows if any(row[-1])]
        print(f"## Through {', '.join(doors)}; on {', '.join(databases)}\n")
        views = {"Per second": rate, "CPU milliseconds each": cpu, "Peak megabytes": peak}
        if len(self.factors) > 1:
            views["Growth of time and of peak memory, from a tenth of the size"] = growth
        if any(database.endswith(FAR) for database in databases):
            views["Round trips each, with polls and heartbeats"] = round_trips
        for title, view in views.items():
            print(f"{title}:\n")
            print_table(
                [["Case", "Size", *(doors if by_door else databases)]]
                + [[*head, *(view(c) if c else "" for c in cells)] for *head, cells in rows]
            )
            print(flush=True)


def main():
    options = parse_options()
    print(
        "The CLI makes 10 runs where others make many. The dashboard's figures count pages that "
        "show\nthe case's runs. CPU and memory are sums over the caller, the workers and the "
        "server.\n"
    )
    with ExitStack() as stack:
        matrix = Matrix(options, stack)
        for chosen in slices_of(options):
            matrix.print_slice(*chosen)


if __name__ == "__main__":
    main()
