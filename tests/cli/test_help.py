"""What a newcomer sees before anything runs."""

import os
import subprocess
import sys

import pytest

from perdure.cli.app import perdure


def test_help_lists_every_verb_with_a_whole_sentence(cli):
    _, verbs = cli("--help").stdout.split("Running:")
    assert set(perdure.commands) <= {line.split()[0] for line in verbs.splitlines() if line}
    assert "..." not in verbs


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", "plain,start plain,status"),
        ("run fl", "file,fl"),
        ("worker --import-workflows fl", "file,fl"),
        ("start total --input - --wa", "plain,--wait"),
    ],
)
def test_the_shell_completes_verbs_files_and_options_without_reading_stdin(typed, offered):
    env = os.environ | {
        "_PERDURE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"perdure {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    command, pipe = [sys.executable, "-m", "perdure"], subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as shell:
        shell.wait(30)
        assert shell.stdout.read().split() == offered.split()


def test_a_worker_that_cannot_start_prints_only_the_cause(cli):
    assert "does not exist" in cli.refusal("worker", "--db", "sqlite:///nowhere/a.db", code=1)


def test_logs_says_why_it_has_nothing_to_show(cli):
    cli("run", "flows.py:echo", "--run-id", "r")
    done = cli("logs", "r")
    assert done.stdout == ""
    assert "Only shell steps" in done.stderr


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("run flows.py", "as in flows.py:total or flows.py:gated"),
        ("run flows.py total", "(total). See `perdure run --help`"),
        ("start flows.py:total", "`perdure start total --import-workflows flows.py`"),
        ("run flows.py:total --input flows.py", "write @flows.py"),
        ("run flows.py:total --input a=1", """as in '{"name": "value"}'"""),
        ("signal r go hello", "text needs double quotes"),
        ("lst", "'lst'"),
    ],
)
def test_a_near_miss_is_told_what_to_type(cli, typed, advice):
    assert advice in cli.refusal(*typed.split())


def test_schedules_are_listed_with_or_without_the_word_list(cli):
    cli("schedule", "job", "0 0 1 1 *", "--allow-unknown", "--id", "s")
    (listed,) = cli.json("schedules", "--json")
    assert listed["schedule_id"] == "s" and cli.json("schedules", "list", "--json") == [listed]


def test_listing_runs_loads_no_other_verb_and_nothing_heavy(processes):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
    done = processes.run("-c", script + "from perdure.cli import main; main()", "list")
    loaded = set(done.stdout.split())
    assert {name for name in loaded if ".verbs." in name} == {"perdure.cli.verbs.history"}
    assert not loaded & {"rich", "yaml", "fastapi", "perdure.worker.worker", "perdure.specs"}
