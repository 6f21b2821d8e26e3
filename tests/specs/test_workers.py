"""What workers load, and what they refuse to."""

import sqlite3
from contextlib import closing
from pathlib import Path

from perdure import Status
from perdure.specs.reader import read_pipeline
from tests.specs.conftest import lines, write
from tests.support.waiting import eventually, reaches


def saying(word, **keys):
    wait = {"name": "wait", "wait_for": "go"}
    return {
        "steps": [wait, {"name": "a", "run": f"echo {word} >> said", "depends_on": "wait"}]
    } | keys


async def test_an_edit_is_noticed_and_a_run_keeps_its_version(pipes_on_each):
    pipes, client = pipes_on_each, pipes_on_each.client
    old = await pipes.start(saying("old"))
    await reaches(client, old, Status.WAITING)
    version = read_pipeline(write(saying("new"))).version

    async def is_loaded():
        return version in {info.version for info in await client.list_definitions()}

    await eventually(is_loaded)
    new = await client.start_workflow("p")
    await pipes.worker.stop()
    await pipes.worker.start()
    for run_id in old, new:
        await client.signal_workflow(run_id, "go")
        await client.get_workflow_result(run_id)
    assert lines("said") == ["old", "new"]


async def test_a_broken_file_is_reported_and_stops_no_other(pipes, caplog):
    write("name: [", "pipelines/a.yml")
    write(saying("rival"), "pipelines/z.yaml")
    Path("pipelines/folder.yaml").mkdir()
    assert (await pipes.run([{"name": "a", "run": "true"}])).status is Status.SUCCESS
    assert "a.yml:2: this is not valid YAML" in caplog.text
    assert "already has the name 'p'" in caplog.text


async def test_a_schedule_comes_and_goes_with_its_file(pipes):
    step = {"name": "a", "run": "echo $PERDURE_SCHEDULED_FOR >> ticks"}
    path = write({"schedule": {"interval": 0.2}, "steps": [step]})
    async with pipes.worker:
        tick = (await eventually(lambda: lines("ticks")))[0]
        first = (await pipes.client.list_workflows(schedule_id="p"))[-1]
        run = await pipes.client.get_workflow_status(first.run_id)
        assert run.scheduled_for.isoformat() == tick
        Path(path).unlink()

        async def is_gone():
            return not await pipes.client.list_schedules()

        await eventually(is_gone)


async def test_a_command_in_a_stored_spec_is_not_run(pipes, caplog):
    await pipes.client.deploy_spec(write([{"name": "a", "sleep": 0}], "p.yaml"))
    changed = read_pipeline(write([{"name": "a", "run": "touch oops"}], "p.yaml"))
    with closing(sqlite3.connect("perdure.db")) as database, database:
        database.execute("UPDATE perdure_specs SET body = ?", [changed.encode().decode()])
    run_id = await pipes.client.start_workflow("p")
    async with pipes.worker:
        assert "a deployed spec cannot have shell steps" in caplog.text
        assert not (await pipes.client.list_workers())[0].workflows.count("p")
    assert (await pipes.client.get_workflow_status(run_id)).status is Status.PENDING


async def test_a_worker_serves_no_pipeline_that_it_has_no_file_for(pipes):
    path = write([{"name": "a", "run": "touch oops"}])
    async with pipes.worker:
        pass
    Path(path).unlink()
    await pipes.client.start_workflow("p")
    async with pipes.worker:
        assert "p" not in (await pipes.client.list_workers())[0].workflows


async def test_trying_a_file_out_does_not_replace_what_is_deployed(cli, pipes_on_each, db_url):
    def answering(word):
        return write({"steps": [{"name": "a", "sleep": 0}], "output": word}, "p.yaml")

    await pipes_on_each.client.deploy_spec(answering("deployed"))
    for word in "deployed", "draft":
        assert cli.json("run", answering(word), "--db", db_url) == word
    async with pipes_on_each.worker:
        assert await pipes_on_each.client.run_workflow("p") == "deployed"
