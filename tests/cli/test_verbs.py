import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

from perdure import RunInfo, RunStatus
from tests.support.waiting import eventually

HOSTILE = "[/bold] :smile: \x1b]0;title\x07 \x9b2J \u202e"


def test_version(cli):
    assert cli("--version").stdout == f"perdure {version('perdure')}\n"


async def test_a_worker_serves_what_start_stores_and_stops_on_sigterm(cli, db_url):
    db = "--db", db_url
    worker = cli.start(*db, "worker", "--import-workflows", "flows", "--queue", "fast")
    await eventually(lambda: "is serving" in worker.log.read_text())
    done = cli("start", "total", "--input", '{"a": 4}', "--queue", "fast", "--wait", *db)
    run_id, result = done.stdout.splitlines()
    assert json.loads(result) == {"total": 5}
    assert run_id in cli(*db, "list", "total", "--status", "success").stdout
    assert "Did you mean 'total'?" in cli.refusal(*db, "start", "totl")
    assert "Adds up." in cli(*db, "workflows").stdout
    assert str(worker.pid) in cli(*db, "workers").stdout
    worker.terminate()
    assert worker.wait(60) == 0
    assert cli.json(*db, "workers", "--json") == []


async def test_waiting_with_no_worker_says_so_once(cli):
    process = cli.start("start", "total", "--allow-unknown", "--wait")
    await eventually(lambda: "no live worker" in process.log.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert process.log.read_text().count("no live worker") == 1


def test_a_delayed_start_waits_and_can_be_cancelled(cli):
    cli("start", "gated", "--import-workflows", "flows.py", "--delay", "2h", "--run-id", "r")
    assert "its start time" in cli("status", "r").stdout
    assert "is PENDING" in cli.refusal("resume", "r", code=1)
    assert cli("cancel", "r").stdout == "Run r is cancelled.\n"
    assert "`perdure resume r`" in cli("run", "flows:gated", "--run-id", "r", code=1).stderr


def test_cancelling_a_finished_run_fails(cli):
    cli("run", "flows:echo", "--run-id", "r")
    assert "already ended, as SUCCESS" in cli.refusal("cancel", "r", code=1)


def test_json_has_the_python_field_names_and_is_valid_for_any_value(cli):
    result = cli.json("run", "flows:odd", "--run-id", "r")
    status = cli.json("status", "r", "--json")
    assert tuple(status) == RunStatus.__struct_fields__
    assert status["result"] == result == ["nan", "/w==", {"[1,2]": [3]}]
    assert [tuple(run) for run in cli.json("list", "--json")] == [RunInfo.__struct_fields__]
    assert cli.json("events", "r", "--json")[-1]["event_type"] == "workflow_completed"


def test_metadata_is_masked(cli):
    cli("run", "flows:echo", "--run-id", "r", "--metadata", '{"token": "very-secret"}')
    for verb in ("status", "events"):
        shown = cli(verb, "r").stdout
        assert "token" in shown and "very-secret" not in shown


def test_reading_creates_no_database(cli):
    assert cli.json("list", "--json") == []
    assert "no database at" in cli.refusal("status", "r", code=1)
    assert not list(cli.folder.glob("perdure.db*"))


def test_a_file_that_is_no_database_fails_in_one_line(cli):
    assert "flows.py" in cli.refusal("--db", "sqlite:///flows.py", "list", code=1)


def test_users_text_never_reaches_the_terminal_as_escapes(cli):
    data = json.dumps({"message": HOSTILE})
    outputs = [cli("run", "flows:brittle", "--input", data, "--run-id", "[red]r", code=1).stderr]
    for arguments in ["status", "[red]r"], ["events", "[red]r"], ["list"], ["list", "--json"]:
        outputs.append(cli(*arguments).stdout)
    for output in outputs:
        assert "[/bold] :smile:" in output
        assert not set(output) & set("\x1b\x07\x9b\u202e")


def test_the_live_display_shows_users_text_as_it_is(cli):
    ours, theirs = os.openpty()
    data = json.dumps({"message": HOSTILE})
    command = [sys.executable, "-m", "perdure", "run", "flows:brittle", "--input", data]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(command, cwd=cli.folder, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", 0) as terminal:  # Linux ends it with EIO
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 1
    assert b"done, 0 open" in shown and b"error=ValueError: [/bold] :smile:" in shown
    assert b"\x1b]0;" not in shown


def test_a_closed_pipe_is_quiet(cli):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "perdure", "--db", "sqlite:///:memory:", "list", "--json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_list_loads_none_of_the_slow_libraries(cli):
    report = cli("list", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in loaded and not loaded & {"rich", "jsonschema", "perdure.worker"}
