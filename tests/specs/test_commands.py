"""Shell steps, on real processes."""

import os
import sys
import tracemalloc
from pathlib import Path

import pytest

from perdure import Status
from tests.specs.conftest import is_alive, lines, statuses, write
from tests.support.waiting import eventually

# Leaves a grandchild that ignores TERM. A second attempt notes whether that one is still there.
STUBBORN = """
if [ -s pid ]; then
    "$PYTHON" -IS -c 'import fcntl; fcntl.flock(open("held"), fcntl.LOCK_EX | fcntl.LOCK_NB)'
    exit
fi
"$PYTHON" -IS -c '
import fcntl, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
fcntl.flock(held := open("held", "w"), fcntl.LOCK_EX)
print(os.getpid(), file=open("pid", "w"), flush=True)
time.sleep(60)' &
while [ ! -s pid ]; do sleep 0.01; done
"""
WAIT = "until [ -e open ]; do sleep 0.01; done"


def stubborn(then="wait", **keys):
    return [{"name": "a", "run": STUBBORN + then, "env": {"PYTHON": sys.executable}, **keys}]


async def test_skips_cascade_while_other_branches_go_on(pipes_on_each):
    run = await pipes_on_each.run("""
        name: p
        steps:
          - {name: bad, run: echo $PERDURE_ATTEMPT; exit 3, retries: 2}
          - {name: next, run: true, depends_on: bad}
          - {name: last, run: true, depends_on: [next, free]}
          - {name: soft, run: false, continue_on_error: true}
          - {name: free, run: true, depends_on: soft}
    """)
    assert (run.status, run.error) == ("FAILED", 'CommandFailed: step "bad" exited with code 3')
    assert statuses(run) == {
        "bad": "FAILED",
        "next": "SKIPPED",
        "last": "SKIPPED",
        "soft": "FAILED (ignored)",
        "free": "SUCCESS",
    }
    assert {step.name: step.attempts for step in run.steps}["bad"] == 3
    client = pipes_on_each.client
    assert await client.get_step_logs(run.run_id, "bad") == "1\n2\n3\n"
    assert await client.get_step_logs(run.run_id, "bad", 2) == "2\n"
    assert await client.get_step_logs(run.run_id, "next") == ""
    assert lines(f"logs/{run.run_id}/bad.3.log") == ["3"]


async def test_a_step_starts_as_soon_as_its_own_dependencies_end(pipes):
    slow, quick = {"name": "slow", "run": WAIT}, {"name": "quick", "run": "true"}
    run = await pipes.run([slow, quick, {"name": "b", "run": "touch open", "depends_on": "quick"}])
    assert run.status is Status.SUCCESS


async def test_values_reach_commands_as_text_and_never_as_code(pipes):
    text = "$(touch oops); `touch oops` '\" ${{ run.id }} é"
    Path("sub").mkdir()
    run = await pipes.run(
        """
        name: p
        params: {text: plain, n: 2}
        env: {SHARED: top, OWN: top}
        steps:
          - name: a
            run: printf 'v=%s\\n' "$PERDURE_PARAM_TEXT" >> "$PERDURE_OUTPUT"
          - name: b
            run: printf '%s\\n' "$V" $SHARED $OWN $PERDURE_PARAM_N $PERDURE_RUN_ID > got
            env: {V: "${{ steps.a.outputs.v }}", OWN: step}
            working_dir: sub
            depends_on: a
        """,
        {"text": text},
    )
    assert lines("sub/got") == [text, "top", "step", "2", run.run_id]
    assert not list(Path().rglob("oops"))


async def test_a_script_runs_without_an_execute_bit(pipes):
    Path("job.sh").write_text("[[ $1 == x ]] && echo ran")
    run = await pipes.run([{"name": "a", "run": "job.sh x"}])
    assert await pipes.client.get_step_logs(run.run_id, "a") == "ran\n"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"run": "kill -9 $$"}, "killed by SIGKILL"),
        ({"run": "true", "working_dir": "absent"}, "absent does not exist"),
        ({"run": "echo junk > $PERDURE_OUTPUT"}, "not name=value"),
        ({"run": "yes a=b | head -c 2000000 > $PERDURE_OUTPUT"}, "over 1 MiB"),
        ({"run": "exec sleep 60", "timeout_seconds": 0.05}, "timed out"),
    ],
)
async def test_a_failed_command_says_why(pipes, keys, cause):
    assert cause in (await pipes.run([{"name": "a", **keys}])).error


async def test_a_timeout_ends_the_whole_group_before_the_retry(pipes):
    run = await pipes.run(stubborn(timeout_seconds=5, retries=1))
    assert (run.status, run.steps[0].attempts) == (Status.SUCCESS, 2)


async def test_a_failure_ends_the_whole_group_before_the_retry(pipes):
    run = await pipes.run(stubborn("exit 1", retries=1))
    assert (run.status, run.steps[0].attempts) == (Status.SUCCESS, 2)


async def test_a_cancel_ends_the_whole_group_before_a_resume_runs_it_again(pipes):
    run_id = await pipes.start(stubborn())
    await eventually(lambda: lines("pid"))
    await pipes.client.cancel_workflow(run_id)
    assert (await pipes.end(run_id)).status is Status.CANCELLED
    await pipes.client.resume_workflow(run_id)
    assert (await pipes.end(run_id)).status is Status.SUCCESS


async def test_a_worker_that_stops_leaves_no_process(pipes):
    await pipes.start(stubborn())
    (pid,) = await eventually(lambda: lines("pid"))
    await pipes.worker.stop()
    await eventually(lambda: not is_alive(pid), timeout=10)


async def test_kill_9_of_the_worker_ends_the_group_before_the_next_attempt(cli):
    path = write(stubborn())
    process = cli.start("run", path, "--run-id", "r")
    await eventually(lambda: lines("pid"))
    process.kill()
    process.wait()
    cli("run", path, "--run-id", "r")


async def test_a_background_process_is_not_waited_for_and_can_still_write(pipes):
    run = await pipes.run(
        [{"name": "a", "run": f"(timeout 40 sh -c '{WAIT}'; echo late) & echo ok"}]
    )
    assert await pipes.client.get_step_logs(run.run_id, "a") == "ok\n"
    await pipes.worker.stop()
    Path("open").touch()
    await eventually(lambda: lines(f"logs/{run.run_id}/a.1.log") == ["ok", "late"])


async def test_any_volume_of_output_takes_bounded_memory_and_is_marked_as_cut(pipes):
    flood = "head -c 50000000 /dev/zero"
    run_id = await pipes.start([{"name": "a", "run": f"{WAIT}; {flood}; {flood} >&2; printf end"}])
    tracemalloc.start()
    try:
        Path("open").touch()
        await pipes.end(run_id)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()
    copy = await pipes.client.get_step_logs(run_id, "a")
    assert len(copy) < 1_200_000
    assert "bytes truncated" in copy
    assert copy.endswith("end")
    whole = Path(f"logs/{run_id}/a.1.log")
    assert whole.stat().st_size == 100_000_003
    whole.unlink()


async def test_a_log_keeps_any_bytes_and_what_goes_to_dev_stderr(pipes):
    run = await pipes.run([{"name": "a", "run": r"printf 'a\377\n'; echo b > /dev/stderr; echo c"}])
    assert Path(f"logs/{run.run_id}/a.1.log").read_bytes() == b"a\xff\nb\nc\n"
    assert await pipes.client.get_step_logs(run.run_id, "a") == "a\ufffd\nb\nc\n"


async def test_a_command_may_delete_the_logs_folder(pipes):
    run = await pipes.run([{"name": "a", "run": "rm -r logs; echo gone"}])
    assert run.status is Status.SUCCESS
    assert await pipes.client.get_step_logs(run.run_id, "a") == "gone\n"


async def test_no_name_leads_out_of_the_logs_folder_or_into_another_log(pipes, tmp_path):
    names = ["../../up", f"{tmp_path}/abs", "..", ".", "a/b", "a\\b", "A", "a", "é" * 100]
    await pipes.start([{"name": n[-100:], "run": 'echo "$PERDURE_STEP"'} for n in names])
    await pipes.end(await pipes.client.start_workflow("p", run_id="../out"))
    logs = [path for path in tmp_path.rglob("*.log") if "out" in path.parent.name]
    assert {path.parent.parent for path in logs} == {tmp_path / "logs"}
    assert len({path.name.lower() for path in logs}) == len(names)
    assert all(name.startswith(("perdure.db", "logs", "pipelines")) for name in os.listdir())
