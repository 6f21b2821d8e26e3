"""`python -m benchmarks.chaos --db postgresql`. Exits with 1 if a guarantee was broken."""

import argparse
import asyncio
import logging
import sys
from collections import Counter

from benchmarks.chaos.trial import run_trial


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--db", dest="kind", choices=["postgresql", "mysql"], required=True)
    parser.add_argument("--runs", type=int, default=10_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=0, help="picks the faults and their victims")
    parser.add_argument("--lease", type=float, default=2, help="seconds")
    parser.add_argument("--slack", type=float, default=1, help="for a takeover, beyond the lease")
    parser.add_argument("--at-once", type=int, default=100, help="runs under way")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for all the runs")
    logging.getLogger("perdure").setLevel(logging.ERROR)
    findings = asyncio.run(run_trial(**vars(parser.parse_args())))

    faults = Counter(fault.kind for fault in findings.faults)
    print(f"{findings.runs:,} runs in {findings.seconds:.0f} s")
    print(f"{findings.steps:,} steps, {findings.remote_steps:,} of them on another worker")
    print("faults:", ", ".join(f"{count} {kind}" for kind, count in sorted(faults.items())))
    print(f"{findings.interrupted:,} attempts were cut short and ran again")
    print("takeovers:", " ".join(f"{s:.2f}" for s in sorted(findings.takeovers.values())), "s")
    for check, found in findings.violations.items():
        print(f"{check}: {len(found)}", *found[:5], sep="\n  ")
    return any(findings.violations.values())


if __name__ == "__main__":
    sys.exit(main())
