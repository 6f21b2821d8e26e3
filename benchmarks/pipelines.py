"""Pipelines of `true` steps, timed as whole commands: beside flowa and doit, and as they grow."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Failed
from benchmarks.commands import PERDURE, timed_command
from benchmarks.table import Row, alone, compared

SHAPES = ("chained", "wide")
AT_ONCE = 4
COMMANDS = {
    "perdure": [*PERDURE, "run", "p.yaml"],
    "flowa": ["flowa", "run", "p.yaml"],
    "doit": [sys.executable, "-m", "doit", f"--process={AT_ONCE}", "--parallel-type=thread"],
}
BASELINES = {"flowa": ("flowa", 5), "doit": ("doit, which keeps no history", None)}


def write_pipeline(folder: Path, shape: str, steps: int) -> None:
    yaml, dodo = [f"name: {shape}", f"max_parallel: {AT_ONCE}", "steps:"], []
    for n in range(steps):
        after = [f"s{n - 1}"] * (shape == "chained" and n > 0)
        yaml += [f"  - name: s{n}", '    run: "true"', *(f"    depends_on: {s}" for s in after)]
        dodo.append(f"def task_s{n}(): return dict(actions=['true'], task_dep={after})")
    for name, lines in ("p.yaml", yaml), ("dodo.py", dodo):
        (folder / name).write_text("\n".join(lines) + "\n")


def seconds(bench: Bench, cache: str, program: str, shape: str, steps: int) -> float:
    """In a new folder, and so with a new database."""
    bench.require(program)
    write_pipeline(folder := Path(bench.new_folder()), shape, steps)
    took, said = timed_command(COMMANDS[program], folder, cache)
    ran = said.count(".  s") if program == "doit" else len([*folder.rglob("s*.log")])
    if ran != steps or "FAILED" in said or "SKIPPED" in said:
        raise Failed(f"{program} did not run all {steps} steps: {said[-2000:]}")
    return took


def warmed_up(bench: Bench, programs: list[str]) -> partial:
    timed = partial(seconds, bench, bench.new_folder())
    for program in programs:
        bench.once(partial(timed, program, "wide", 1))
    return timed


def beside_peers(bench: Bench, _: str) -> Iterator[Row]:
    steps, peers = bench.size or 200, bench.chosen(*BASELINES)
    timed = warmed_up(bench, programs := ["perdure", *peers])
    for shape in SHAPES:
        ours, *others = bench.in_turns(*(partial(timed, p, shape, steps) for p in programs))
        if not others:
            yield alone(f"{steps:,} {shape}", "s", ours)
        for peer, theirs in zip(peers, others, strict=True):
            title, target = BASELINES[peer]
            yield compared(f"{steps:,} {shape}", "s", ours, title, theirs, target)


def long(bench: Bench, _: str) -> Iterator[Row]:
    steps, timed = bench.size or 10_000, warmed_up(bench, ["perdure"])
    for shape in SHAPES:
        yield alone(f"{steps:,} {shape}", "s", bench.once(partial(timed, "perdure", shape, steps)))
