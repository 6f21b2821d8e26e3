import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from perdure import Client
from tests.specs.conftest import lines, write
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
WAIT = "until [ -e open ]; do sleep 0.01; done"


def chain(*commands):
    return [
        {"name": "abc"[n], "run": command, "depends_on": list("abc"[:n])}
        for n, command in enumerate(commands)
    ]


def test_a_failed_run_ends_with_a_table_and_a_log_and_resumes_with_no_worker(cli):
    noisy = r"seq 100; printf '\033]0;title\007'; echo b >> did; test -e mended"
    command = "run", write(chain("echo a >> did", noisy, "echo c >> did")), "--run-id", "r"
    done = cli(*command, code=1)
    assert done.stdout == ""
    table = re.findall(r"^[\d ]+ ([abc]) +([A-Z]+) ", done.stderr, re.MULTILINE)
    assert table == [("a", "SUCCESS"), ("b", "FAILED"), ("c", "SKIPPED")]
    assert re.findall(r"activity_(completed a|failed b)", done.stderr) == [
        "completed a",
        "failed b",
    ]
    assert "\n  100\n" in done.stderr
    assert "\n  50\n" not in done.stderr
    assert "\x1b" not in done.stderr + cli("logs", "r").stdout

    Path("mended").touch()
    cli("resume", "r")
    cli(*command)
    cli("resume", "r", "--from", "b")
    cli(*command)
    assert lines("did") == [*"abbcbc"]


async def test_after_a_crash_a_run_goes_on_with_the_version_that_it_started_with(cli):
    source = {"params": {"x": 1}, "steps": chain("echo a >> did", WAIT, "echo old >> did")}
    process = cli.start("run", write(source), "--run-id", "r", "--input", '{"x": 2}')
    await eventually(Path("logs/r/b.1.log").exists)
    process.kill()
    process.wait()
    Path("open").touch()
    done = cli("run", write(chain("echo new >> did")), "--run-id", "r", "--input", '{"x": 2}')
    assert "has changed" in done.stderr
    assert lines("did") == ["a", "old"]
    assert re.search(r'Variables +\{"x": 2\}', cli("status", "r").stdout)


def test_a_bad_file_is_refused_by_every_verb_and_nothing_is_stored(cli):
    path = write("name: p\nsteps:\n- {name: a, sleep: x}\n- {name: b, sleep: 1, depends_on: c}")
    for verb in "validate", "deploy", "run":
        said = cli(verb, path, code=2).stderr.splitlines()
        assert [line.split(": ")[0] for line in said] == [f"{path}:3", f"{path}:4"]
    done = cli("validate", "absent.yaml", write(chain("true"), "good.yml"), path, code=2)
    assert "good.yml: p is valid" in done.stdout
    assert len(done.stderr.splitlines()) == 3
    assert not list(Path().glob("perdure.db*"))


def test_a_pipeline_runs_the_tasks_that_are_imported_for_it(cli):
    steps = [{"name": "a", "task": "add", "args": [1, 2]}]
    path = write({"steps": steps, "output": "${{ steps.a.result }}"})
    assert "--import-workflows" in cli("run", path, code=2).stderr
    assert cli.json("run", path, "--import-workflows", "flows.py") == 3


async def test_a_bare_worker_serves_the_folder_and_its_logs_are_followed_elsewhere(cli, sqlite_url):
    write(chain(f"echo first; {WAIT}; printf 'x\\ty'", "echo second"), "jobs/p.yml")
    cli.start("worker", "--pipelines", "jobs")
    async with Client(sqlite_url) as client:
        await eventually(client.list_workers)
        await client.start_workflow("p", run_id="r")
    follower = cli.start("logs", "r", "a", "--follow")
    await eventually(lambda: lines(follower.log) == ["first"])
    Path("open").touch()
    assert follower.wait(30) == 0
    assert lines(follower.log) == ["first", "x\ty"]
    shutil.rmtree("logs")
    assert cli("logs", "r").stdout == "a | first\na | x\ty\nb | second\n"
    assert "has no step 'z'" in cli.refusal("logs", "r", "z")


async def test_the_etl_example_loads_its_totals_when_its_schedule_fires(cli, sqlite_url):
    shutil.copytree(EXAMPLES / "etl", ".", dirs_exist_ok=True)
    cli.start("worker")
    async with Client(sqlite_url) as client:
        (schedule,) = await eventually(client.list_schedules)
        assert "09:00" in schedule.description
        run_id = await client.trigger_schedule("sales")
        assert await client.get_workflow_result(run_id) == {"orders": 4}
        assert "Loaded 4 orders" in await client.get_step_logs(run_id, "report")
    with closing(sqlite3.connect("out/sales.db")) as database:
        totals = dict(database.execute("SELECT * FROM sales"))
    assert totals == {"north": 5000, "south": 1250, "west": 9900}


async def test_the_signup_example_runs_its_task_in_a_separate_worker(cli, sqlite_url):
    spec = EXAMPLES / "signup_spec.py"
    assert "open_account" in cli("deploy", spec, code=2).stderr
    cli.start("worker", "--import-workflows", EXAMPLES / "signup_tasks.py")
    async with Client(sqlite_url) as client:
        await eventually(client.list_workers)
        assert cli("deploy", spec).stdout.startswith("signup ")
        data = json.dumps({"email": "ada@example.com", "seats": 3})
        run_id, result = cli("start", "signup", "--input", data, "--wait").stdout.splitlines()
        assert json.loads(result)["cents"] == 2700
        found = await client.list_workflows(search={"email": "ada@example.com"})
        assert [run.run_id for run in found] == [run_id]
        large = await client.start_workflow("signup", {"email": "b@example.com", "seats": 200})
        await eventually(client.list_approvals)
        await client.approve_workflow(large)
        assert (await client.get_workflow_result(large))["cents"] == 140_000
