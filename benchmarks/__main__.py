"""Measures Perdure and its peers in turns, and prints each section as a Markdown table.

A ratio says how many times better Perdure's figure is. The exit code is 1 if a target is missed
or a measurement fails.
"""

import argparse
import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module

from benchmarks.bench import DATABASES, Bench, Failed, NotInstalled
from benchmarks.peers import PEERS
from benchmarks.table import FAILED, HEADINGS, MISSED, NOT_INSTALLED, Row, print_table
from benchmarks.workloads import WORKLOADS, workload_rows

# Each names a function `(bench, kind of database)` that yields rows, and says what it measures.
OTHER_WORK = {
    "remote": ("remote.remote", "queued runs, with a client and a worker that use HTTP"),
    "pipelines": ("pipelines.beside_peers", "`true` steps, as a whole command"),
    "schedules": (
        "schedules.aligned",
        "schedules that are all due at the same instant each second",
    ),
    "sleepers": ("sleepers.sleepers", "what sleeping runs cost their worker (Linux only)"),
    "resume": ("replay.long_runs", "from a new worker's start until a long run answers a signal"),
    "history": ("history.history", "claims, lists, search and pages with many finished runs"),
    "startup": ("startup.startup", "an import and a command, each as a whole process"),
}
ON_REQUEST = {
    "long-pipelines": ("pipelines.long", "pipelines of many `true` steps"),
    "spread-schedules": ("schedules.spread", "schedules that are due evenly over each second"),
    "idle-schedules": ("schedules.idle", "what daily schedules cost a worker meanwhile"),
    "agent": ("replay.agents", "resuming a run that passes its whole conversation to each step"),
    "bloat": ("history.bloat", "an old snapshot on PostgreSQL"),
    "pruning": ("pruning.pruning", "runs that go on while a big history is pruned"),
    "rest": ("rest.rest", "durable starts over REST"),
    "check": ("check.check", "`perdure check`, as a whole command (Linux only)"),
}
SECTIONS = OTHER_WORK | ON_REQUEST
TITLES = {name: workload.title for name, workload in WORKLOADS.items()}
TITLES |= {name: title for name, (_, title) in SECTIONS.items()}
ONLY_ON = {"bloat": "postgresql"} | dict.fromkeys(("pipelines", "long-pipelines"), "sqlite")


def parse_options() -> argparse.Namespace:
    lines = [f" {' *'[name in ON_REQUEST]}{name:18}{title}" for name, title in TITLES.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections (* only when named):", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add(
        "--db",
        action="append",
        choices=DATABASES,
        help="repeatable; default: all for the first seven sections, and sqlite for the others",
    )
    add("--peers", default=",".join(PEERS), help="some of %(default)s; or none")
    add("--rounds", type=int, default=3, help="fewer than 3 only show that it works (default: 3)")
    add("--size", type=int, help="runs or steps per measurement, instead of each section's own")
    add("--seconds", type=int, default=5, help="per round of schedules or idleness (default: 5)")
    add("--prefill", type=int, default=0, metavar="N", help="finished runs in Perdure's database")
    options = parser.parse_args()
    options.peers = set(options.peers.split(",")) - {"none"}
    if unknown := set(options.sections) - TITLES.keys():
        parser.error(f"no section is named {min(unknown)!r}; use {', '.join(TITLES)}")
    if unknown := options.peers - PEERS.keys():
        parser.error(f"no peer is named {min(unknown)!r}; use {', '.join(PEERS)} or none")
    for name in "rounds", "size", "seconds", "prefill":
        least, value = int(name != "prefill"), getattr(options, name)
        if value is not None and value < least:
            parser.error(f"--{name} must be {least} or more")
    return options


def rows_of(bench: Bench, name: str, kinds: list[str] | None) -> Iterator[Row]:
    if name in WORKLOADS:
        yield from workload_rows(bench, name, kinds or list(DATABASES))
        return
    module, function = SECTIONS[name][0].split(".")
    for kind in [ONLY_ON[name]] if name in ONLY_ON else kinds or ["sqlite"]:
        try:
            for row in getattr(import_module(f"benchmarks.{module}"), function)(bench, kind):
                yield row._replace(work=f"{DATABASES[kind]}: {row.work}")
        except ModuleNotFoundError as error:
            bench.notes[f"{name} needs {error.name}: `pip install -e '.[bench]'`."] = None
            yield Row(DATABASES[kind], NOT_INSTALLED)
        except (Failed, NotInstalled) as error:
            bench.notes[str(error)] = None
            yield Row(DATABASES[kind], FAILED if isinstance(error, Failed) else NOT_INSTALLED)


def print_method(bench: Bench, minutes: float) -> None:
    versions = [found for name in sorted(bench.used_peers) for found in PEERS[name].versions()]
    for kind, server in bench.servers.items():
        asked = "SHOW server_version" if kind == "postgresql" else "SELECT version()"
        versions.append(f"{DATABASES[kind]} {server.sql(asked)[0][0]}")
    print(
        f"Rounds: {bench.rounds}, in {minutes:.1f} minutes. A ratio is how many times better "
        f"Perdure's figure is.\nPython {platform.python_version()} on {platform.system()} "
        f"{platform.machine()}, {os.cpu_count()} cores{''.join(f'; {v}' for v in versions)}."
    )
    if bench.prefill:
        print(f"{bench.prefill:,} finished runs were stored beforehand.")


def main() -> int:
    options, rows, began = parse_options(), [], time.monotonic()
    with ExitStack() as stack:
        settings = options.rounds, options.size, options.seconds, options.prefill, options.peers
        bench = Bench(stack, *settings)
        for name in options.sections or [*WORKLOADS, *OTHER_WORK]:
            print(f"### {name}: {TITLES[name]}", flush=True)
            rows += (section := list(rows_of(bench, name, options.db)))
            print()
            print_table([HEADINGS, *section])
            print("".join(f"\n{note}\n" for note in bench.notes), flush=True)
            bench.notes.clear()
        print_method(bench, (time.monotonic() - began) / 60)
    if verdicts := Counter(row.verdict for row in rows if row.verdict):
        print(f"Targets: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}.")
    return any(MISSED in row or FAILED in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
