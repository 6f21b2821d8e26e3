import json
import signal

import pytest

from tests.support.waiting import eventually


def test_run_prints_the_result_on_stdout_and_progress_on_stderr(cli):
    done = cli("run", "flows.py:total", "--input", '{"a": 2, "b": 3}')
    assert json.loads(done.stdout) == {"total": 5}
    assert "activity_completed add #1 result=5" in done.stderr


def test_what_steps_print_stays_out_of_the_result(cli):
    done = cli("run", "flows:chatter")
    assert done.stdout == "null\n"
    assert "from print" in done.stderr and "from a subprocess" in done.stderr


def test_a_finished_run_is_not_repeated_and_says_so(cli):
    arguments = "run", "flows.py:total", "--input", '{"a": 2}', "--run-id", "r"
    first, second = cli(*arguments), cli(*arguments)
    assert first.stdout == second.stdout
    assert "had already finished" in second.stderr and "reused 1 recorded step " in second.stderr
    assert cli.effects() == ["add 2 1"]


def test_an_id_is_refused_for_another_input_or_workflow(cli):
    cli("run", "flows.py:total", "--input", '{"a": 2}', "--run-id", "r")
    line = cli.refusal("run", "flows.py:total", "--input", '{"a": 3}', "--run-id", "r")
    assert "different input" in line
    assert "a run of 'total'" in cli.refusal("run", "flows.py:gated", "--run-id", "r")


def test_run_leaves_other_runs_alone(cli):
    cli("start", "total", "--input", '{"a": 7}', "--run-id", "other", "--allow-unknown")
    cli("run", "flows.py:total", "--input", '{"a": 2}')
    assert cli.json("status", "other", "--json")["status"] == "PENDING"


async def test_after_kill_9_the_same_id_goes_on_and_counts_what_it_reused(cli):
    arguments = "run", "flows.py:gated", "--run-id", "r"
    process = cli.start(*arguments)
    await eventually((cli.folder / "reached").exists)
    process.kill()
    process.wait()
    (cli.folder / "open").touch()
    done = cli(*arguments)
    assert done.stdout == "7\n" and "reused 1 recorded step." in done.stderr
    assert cli.effects() == ["add 1 2", "add 3 4"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_lets_the_running_step_end_and_tells_how_to_go_on(cli, number):
    process = cli.start("run", "flows.py:gated", "--run-id", "r")
    await eventually((cli.folder / "reached").exists)
    process.send_signal(number)
    await eventually(lambda: "Stopping" in process.log.read_text())
    (cli.folder / "open").touch()
    assert process.wait(60) == 130
    assert "`perdure run flows.py:gated --run-id r`" in process.log.read_text()
    assert cli.effects() == ["add 1 2"]
    assert "reused 2 recorded steps" in cli("run", "flows.py:gated", "--run-id", "r").stderr


async def test_a_second_signal_cuts_the_step_short_and_hands_the_run_on(cli):
    process = cli.start("run", "flows.py:gated", "--run-id", "r")
    await eventually((cli.folder / "reached").exists)
    process.send_signal(signal.SIGINT)
    await eventually(lambda: "Stopping" in process.log.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert "Traceback" not in process.log.read_text()
    assert cli.json("status", "r", "--json")["status"] == "PENDING"


def test_a_failed_run_points_to_resume_and_then_goes_on(cli):
    arguments = "run", "flows.py:brittle", "--run-id", "r"
    for _ in range(2):
        failed = cli(*arguments, code=1)
        assert failed.stdout == "" and "`perdure resume r`" in failed.stderr
        assert failed.stderr.count("failed: ValueError: broken") == 1
    (cli.folder / "mended").touch()
    cli("resume", "r")
    assert cli(*arguments).stdout == "3\n"
    assert cli.effects() == ["add 1 2"]


def test_steps_that_a_resume_repeats_do_not_count_as_reused(cli):
    (cli.folder / "mended").touch()
    cli("run", "flows.py:brittle", "--run-id", "r")
    cli("resume", "r", "--from", "fragile")
    assert "reused 1 recorded step." in cli("run", "flows.py:brittle", "--run-id", "r").stderr


def test_every_step_of_a_wide_run_is_reported_once(cli):
    done = cli("run", "flows.py:wide", "--input", '{"n": 10000}')
    assert json.loads(done.stdout) == sum(range(10000))
    assert done.stderr.count("activity_completed") == 10000
