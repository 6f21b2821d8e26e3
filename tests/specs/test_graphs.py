"""Random graphs, through crashes and resumes."""

import random
from collections import Counter
from pathlib import Path

import pytest

from perdure import Client, Status
from tests.specs.conftest import is_alive, lines, statuses, write
from tests.support.waiting import eventually, reaches

# A step that is in `broken` fails. One that is in `stuck` stays until it is killed.
COMMAND = """
echo $$ >> pids; echo "+ $PERDURE_STEP" >> trace
if [ -e "stuck/$PERDURE_STEP" ]; then touch reached; exec sleep 60; fi
sleep 0.01; echo "- $PERDURE_STEP" >> trace
[ ! -e "broken/$PERDURE_STEP" ]
"""


class Graph:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.limit = chance.randint(1, 4)
        self.needs = {}
        for n in range(chance.randint(8, 16)):
            self.needs[f"s{n}"] = chance.sample([*self.needs], min(n, chance.randint(0, 2)))
        steps = [{"name": n, "run": COMMAND, "depends_on": d} for n, d in self.needs.items()]
        chance.shuffle(steps)
        self.source = {"max_parallel": self.limit, "steps": steps}

    def after(self, names):
        found = set()
        for name, needs in self.needs.items():
            if (found | set(names)).intersection(needs):
                found.add(name)
        return found

    def mark(self, kind, count):
        Path(kind).mkdir(exist_ok=True)
        for path in Path(kind).iterdir():
            path.unlink()
        names = self.random.sample([*self.needs], count)
        for name in names:
            Path(kind, name).touch()
        return set(names)

    def started(self, done=()):
        """The steps that started since the last look, checked for their order and the limit."""
        running, ended, started = set(), set(done), Counter()
        for sign, name in map(str.split, lines("trace")):
            if sign == "+":
                assert ended.issuperset(self.needs[name])
                running.add(name)
                started[name] += 1
                assert len(running) <= self.limit
            else:
                running.remove(name)
                ended.add(name)
        Path("trace").unlink(missing_ok=True)
        assert set(started.values()) <= {1}
        return set(started)


def having(run, status):
    return {name for name, found in statuses(run).items() if found == status}


@pytest.mark.parametrize("seed", range(12))
async def test_a_resume_runs_exactly_the_steps_that_it_must(pipes, seed):
    graph = Graph(seed)
    broken, everything = graph.mark("broken", 2), set(graph.needs)
    run = await pipes.run(graph.source)
    skipped = graph.after(broken)
    assert (having(run, "FAILED"), having(run, "SKIPPED")) == (broken - skipped, skipped)
    assert graph.started() == everything - skipped

    graph.mark("broken", 0)
    await pipes.client.resume_workflow(run.run_id)
    assert having(await pipes.end(run.run_id), "SUCCESS") == everything
    assert graph.started(everything - broken - skipped) == broken | skipped

    first = graph.random.choice([*graph.needs])
    again = graph.after([first]) | {first}
    await pipes.client.resume_workflow(run.run_id, first)
    run = await pipes.end(run.run_id)
    assert sorted((s.name, s.status) for s in run.steps) == [
        (name, "SUCCESS") for name in sorted(everything)
    ]
    assert graph.started(everything - again) == again


@pytest.mark.parametrize("seed", range(100, 103))
async def test_kill_9_keeps_order_and_limits_and_repeats_no_recorded_step(cli, sqlite_url, seed):
    graph, done = Graph(seed), set()
    command = "run", write(graph.source), "--run-id", "r"
    async with Client(sqlite_url) as client:
        for _ in range(2):
            while graph.mark("stuck", 1) <= done:
                pass
            process = cli.start(*command)
            await eventually(Path("reached").exists)
            process.kill()
            process.wait()
            # Its commands have ended once the trace's writers are gone.
            await eventually(lambda: not any(map(is_alive, lines("pids"))))
            Path("reached").unlink()
            assert not graph.started(done) & done
            done = having(await client.get_workflow_status("r"), "SUCCESS")
        graph.mark("stuck", 0)
        cli(*command)
        assert graph.started(done) == set(graph.needs) - done
        assert (await client.get_workflow_status("r")).status is Status.SUCCESS


async def test_a_resume_from_a_skipped_step_goes_on_from_the_failure(pipes, tmp_path):
    steps = [
        {"name": "a", "run": f"test -e '{tmp_path}/mended'"},
        {"name": "b", "run": "true", "depends_on": "a"},
    ]
    run = await pipes.run({"steps": steps})
    (tmp_path / "mended").touch()
    await pipes.client.resume_workflow(run.run_id, "b")
    await reaches(pipes.client, run.run_id, "SUCCESS")
