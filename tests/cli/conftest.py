import json

import pytest

FLOWS = """
import asyncio, os, subprocess
from dataclasses import dataclass
from pathlib import Path
from perdure import activity, workflow

@dataclass
class Sum:
    total: int

@activity
def add(a: int, b: int) -> int:
    with open("effects", "a") as file:
        file.write(f"add {a} {b}\\n")
    return a + b

@activity
async def gate() -> None:
    Path("reached").touch()
    while not os.path.exists("open"):
        await asyncio.sleep(0.01)

@activity
def fragile(message: str) -> None:
    if not os.path.exists("mended"):
        raise ValueError(message)

@activity
def chatter() -> None:
    print("from print")
    subprocess.run(["echo", "from a subprocess"])

@activity
async def same(value):
    return value

@workflow
async def total(a: int, b: int = 1) -> Sum:
    '''Adds up.'''
    return Sum(await add(a, b))

@workflow
async def gated() -> int:
    first = await add(1, 2)
    await gate()
    return await add(first, 4)

@workflow
async def brittle(message: str = "broken") -> int:
    first = await add(1, 2)
    await fragile(message)
    return first

@workflow
async def echo(ctx):
    return ctx.input_data

@workflow
async def odd():
    return [float("nan"), b"\\xff", {(1, 2): {3}}]

@workflow
async def wide(n: int) -> int:
    return sum(await asyncio.gather(*map(same, range(n))))
"""


class Cli:
    """The real command, in a folder that holds `flows.py`."""

    def __init__(self, processes):
        self.processes = processes
        self.folder = processes.folder
        processes.write("flows.py", FLOWS)

    # -P keeps the current folder off sys.path, as it is for the installed command.
    def __call__(self, *arguments, code=0, **options):
        done = self.processes.run("-P", "-m", "perdure", *arguments, **options)
        assert done.returncode == code, done.stderr
        return done

    def start(self, *arguments):
        return self.processes.start("-P", "-m", "perdure", *arguments)

    def json(self, *arguments, **options):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self(*arguments, **options).stdout, parse_constant=refuse)

    def refusal(self, *arguments, code=2, **options):
        done = self(*arguments, code=code, **options)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def effects(self):
        return (self.folder / "effects").read_text().splitlines()


@pytest.fixture
def cli(processes):
    return Cli(processes)
