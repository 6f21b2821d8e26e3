from pathlib import Path

from perdure import activity, workflow
from tests.specs.conftest import lines
from tests.support.waiting import eventually

MASKED = {"token": {"masked": True, "required": True}}


async def all_that_is_shown(client):
    runs = await client.list_workflows()
    shown = [runs, await client.list_approvals()]
    for run in runs:
        shown += [await client.get_workflow_status(run.run_id)]
        shown += [await client.get_workflow_events(run.run_id)]
        shown += [piece async for piece in client.read_logs(run.run_id)]
    return repr(shown)


async def test_a_masked_input_is_shown_nowhere(pipes, caplog):
    @activity
    async def leak(value: str) -> None:
        raise ValueError("." * 490 + value)

    @workflow
    async def inner(value: str) -> str:
        return value

    token, value = 'hunter2"é', "${{ token }}"
    show = 'echo "$PERDURE_PARAM_TOKEN" | tee got; echo "v=$PERDURE_PARAM_TOKEN" > $PERDURE_OUTPUT'
    steps = [
        {"name": "command", "run": show},
        {"name": "junk", "run": 'printf "%055d$PERDURE_PARAM_TOKEN" 0 > $PERDURE_OUTPUT'},
        {"name": "copy", "set": {"header": f"Bearer {value}"}},
        {"name": "here", "task": "leak", "args": [value], "retries": 1},
        {"name": "there", "task": "leak", "args": [value], "queue": "other"},
        {"name": "child", "workflow": "inner", "input": {"value": value}},
        {"name": "group", "steps": [{"name": "nested", "task": "leak", "args": [value]}]},
        {"name": "sum", "set": {"n": "${{ multiply(token, `2`) }}"}},
        {"name": "nap", "sleep": "." * 53 + value},
        {"name": "refuse", "fail": "no", "message": value, "details": [value]},
        {"name": "ask", "approval": f"Use {value}?"},
    ]
    run_id = await pipes.start(
        {"params": MASKED, "max_parallel": 20, "steps": steps}, {"token": token}
    )
    (approval,) = await eventually(pipes.client.list_approvals)
    assert approval.message == "Use ***?"
    await pipes.client.approve_workflow(run_id)
    run = await pipes.end(run_id)
    assert (run.input_data, run.variables["header"]) == ({"token": "***"}, "Bearer ***")
    assert lines("got") == [token]
    assert await pipes.client.get_step_logs(run_id, "command") == "***\n"
    assert "hunt" not in await all_that_is_shown(pipes.client) + caplog.text


async def test_a_masked_input_that_is_printed_in_two_halves_is_not_copied(pipes):
    halves = "echo start; printf hunt; until [ -e open ]; do sleep 0.01; done; echo er2"
    source = {"params": MASKED, "steps": [{"name": "a", "run": halves}]}
    run_id = await pipes.start(source, {"token": "hunter2"})
    await eventually(lambda: pipes.client.get_step_logs(run_id, "a"))
    Path("open").touch()
    await pipes.end(run_id)
    assert await pipes.client.get_step_logs(run_id, "a") == "start\n***\n"


async def test_each_line_of_a_masked_input_and_a_masked_number_are_hidden(pipes):
    command = 'echo "$PERDURE_PARAM_TOKEN" | head -1; echo $PERDURE_PARAM_PAY'
    source = {
        "params": MASKED | {"pay": {"masked": True}},
        "steps": [{"name": "a", "run": command}],
    }
    run = await pipes.run(source, {"token": "first-line\nsecond-line", "pay": 1234.5})
    assert await pipes.client.get_step_logs(run.run_id, "a") == "***\n***\n"
