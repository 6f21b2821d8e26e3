"""What a newcomer sees before anything runs."""

import os
import subprocess
import sys

import pytest

from perdure.cli.app import perdure
from tests.support.waiting import eventually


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


async def test_a_worker_with_no_code_says_how_to_give_it_some(cli):
    worker = cli.start("worker")
    await eventually(lambda: "is serving" in worker.log.read_text())
    assert "--import-workflows" in worker.log.read_text()


def test_logs_says_why_it_has_nothing_to_show(cli):
    cli("run", "flows.py:echo", "--run-id", "r")
    done = cli("logs", "r")
    assert done.stdout == ""
    assert "Only shell steps" in done.stderr
