import runpy
import textwrap
import warnings

import pytest

from perdure import DeterminismWarning

PRELUDE = """\
import asyncio, datetime as dt, os, random, secrets, subprocess, time, uuid
from datetime import datetime
from pathlib import Path
from random import choice
from time import sleep as nap
from perdure import activity, workflow

@activity
def step(*args):
    return time.time(), open("file")

def stamp():
    return time.time()

"""


@pytest.fixture
def warnings_of(tmp_path):
    def define(source):
        path = tmp_path / "flows.py"
        path.write_text(PRELUDE + textwrap.dedent(source))
        with warnings.catch_warnings(record=True, action="always") as caught:
            runpy.run_path(str(path))
        lines = path.read_text().splitlines()
        assert all(w.category is DeterminismWarning for w in caught)
        return [(lines[w.lineno - 1].strip(), str(w.message)) for w in caught]

    return define


def in_workflow(body):
    return "@workflow\nasync def main(ctx, items):\n" + textwrap.indent(body, "    ")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("datetime.now()", "ctx.now()"),
        ("dt.date.today().isoformat()", "ctx.now()"),
        ("await step(uuid.uuid4())", "ctx.uuid()"),
        ("random.random()", "ctx.random"),
        ("[choice(item) for item in items]", "ctx.random"),
        ("nap(1)", "asyncio.sleep"),
        ("import requests; requests.get(items)", "@activity"),
        ("open(items)", "@activity"),
        ("Path(items).read_text()", "@activity"),
        ("for item in set(items): await step(item)", "sorted("),
    ],
)
def test_a_call_that_varies_is_reported_with_its_line_and_replacement(warnings_of, line, advice):
    ((where, message),) = warnings_of(in_workflow(line))
    assert where == line and advice in message and "'main'" in message


def test_helpers_and_inherited_methods_are_looked_into(warnings_of):
    source = """
        class Base:
            async def run(self):
                return stamp(), self.pick()

        @workflow
        class Main(Base):
            @staticmethod
            def pick():
                return random.random()
    """
    assert [line for line, _ in warnings_of(source)] == [
        "return time.time()",
        "return random.random()",
    ]


@pytest.mark.parametrize(
    "body",
    [
        "await step(ctx.now(), ctx.uuid(), ctx.random.random(), datetime(2030, 1, 1))",
        "await asyncio.sleep(dt.timedelta(days=1).total_seconds())",
        "random.Random(7).random(), uuid.uuid5(uuid.NAMESPACE_DNS, 'a'), os.path.join('a', 'b')",
        "random = ctx.random\nreturn lambda: random.random()",
        "[secrets.get('a') for secrets in items]",
        "sorted(items, key=lambda time: time.time())",
        "secrets.compare_digest('a', 'b')",
        "raise subprocess.CalledProcessError(1, 'ls')",
        "for item in sorted(set(items)): await step(item)",
        "return sum(item for item in set(items))",
        "@activity\ndef inner():\n    return time.time()",
    ],
)
def test_sound_code_gets_no_warning(warnings_of, body):
    assert warnings_of(in_workflow(body)) == []
