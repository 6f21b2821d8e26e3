"""Pipelines of `true` steps, timed as whole commands: beside flowa, and as they grow."""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import Stopwatch, expect

SHAPES = ("chained", "wide")
LEAST_SPEED_UP = 5


def pipeline(shape: str, steps: int) -> str:
    lines = [f"name: {shape}", "max_parallel: 4", "steps:"]
    for n in range(steps):
        lines += [f"  - name: s{n}", '    run: "true"']
        lines += [f"    depends_on: s{n - 1}"] * (shape == "chained" and n > 0)
    return "\n".join(lines) + "\n"


def cpu_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(program: list[str], shape: str, steps: int, scratch: str) -> tuple[float, float]:
    """Seconds on the clock and of CPU, in a new folder and so with a new database."""
    # Both get a cache of compiled modules, as after an installation.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PERDURE_", "FLOWA_"))}
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{scratch}/compiled"}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        Path(folder, "p.yaml").write_text(pipeline(shape, steps))
        cpu = cpu_of_children()
        with Stopwatch() as watch:
            done = subprocess.run(
                [*program, "run", "p.yaml"], cwd=folder, env=env, capture_output=True, text=True
            )
        cpu, said = cpu_of_children() - cpu, done.stdout + done.stderr
        if done.returncode or "FAILED" in said or "SKIPPED" in said:
            raise SystemExit(f"{program[-1]} failed:\n{said[-2000:]}")
        expect("the number of steps' logs", len([*Path(folder).rglob("s*.log")]), steps)
    return watch.seconds, cpu


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipelines", description=__doc__)
    parser.add_argument("--flowa", default=shutil.which("flowa"), help="default: from PATH")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--many", type=int, default=10_000, help="0 leaves this part out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    options = parser.parse_args()
    programs = {"perdure": [sys.executable, "-m", "perdure"]}
    if options.flowa:
        programs["flowa"] = [os.path.abspath(shutil.which(options.flowa) or options.flowa)]
    else:
        print("flowa is left out; install flowa-core and pass --flowa.", file=sys.stderr)

    print("| Shape | Program | Steps | Median seconds | Range | CPU seconds | Ratio |")
    print("|---|---|---|---|---|---|---|")

    def row(
        shape: str, name: str, steps: int, times: list[tuple[float, float]], ratio: str
    ) -> None:
        clock, cpu = zip(*times, strict=True)
        figures = f"{statistics.median(clock):.2f} | {min(clock):.2f} to {max(clock):.2f}"
        cells = f"{shape} | {name} | {steps:,} | {figures} | {statistics.median(cpu):.2f} | {ratio}"
        print(f"| {cells} |", flush=True)

    folder = os.path.abspath(options.folder)
    with tempfile.TemporaryDirectory(prefix=".databases-", dir=folder) as scratch:
        for program in programs.values():
            measure(program, "wide", 1, scratch)
        for shape in SHAPES:
            times: dict[str, list[tuple[float, float]]] = {name: [] for name in programs}
            for _ in range(options.rounds):
                for name, program in programs.items():
                    times[name].append(measure(program, shape, options.steps, scratch))
            medians = {name: statistics.median(t for t, _ in times[name]) for name in programs}
            row(shape, "perdure", options.steps, times["perdure"], "")
            if options.flowa:
                ratio = f"{medians['flowa'] / medians['perdure']:.1f}x (target: {LEAST_SPEED_UP}x)"
                row(shape, "flowa", options.steps, times["flowa"], ratio)
            if options.many:
                many = measure(programs["perdure"], shape, options.many, scratch)
                linear = options.many / options.steps
                ratio = f"{many[0] / medians['perdure']:.1f}x (at most {linear:.0f}x)"
                row(shape, "perdure", options.many, [many], ratio)


if __name__ == "__main__":
    main()
