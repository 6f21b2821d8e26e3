"""Built and deployed specs, and the same constructs in YAML."""

import asyncio
import gc
import tracemalloc
from dataclasses import dataclass

import pytest

from perdure import (
    BusinessError,
    InvalidInput,
    InvalidSpec,
    SpecBuilder,
    Status,
    WorkflowFailed,
    activity,
    workflow,
)
from tests.specs.conftest import statuses, write
from tests.support.waiting import eventually, reaches


@pytest.fixture(autouse=True)
def _tasks(_isolated):
    @activity
    async def double(x: int) -> int:
        if x < 0:
            raise BusinessError("negative", f"{x} is below zero", {"x": x})
        if x == 13:
            raise ConnectionError("unlucky")
        return 2 * x

    @activity
    async def same(value):
        return value

    @workflow
    async def square(x: int) -> int:
        return x * x


async def run(client, spec, data=None):
    await client.deploy_spec(spec)
    return await client.run_workflow("s", data)


async def test_a_built_spec_loops_branches_and_calls(client):
    spec = SpecBuilder("s")
    n, item = spec.input("n", int, searchable=True), spec.input("item", int, default=100)
    total = spec.set("total", 0)
    with spec.while_(total < n):
        spec.set(total, total + spec.task("double", 1))
    with spec.if_((total > 3) & ~(n == 0)):
        size = spec.set("size", "large")
    with spec.else_():
        spec.set(size, "small")
    with spec.parallel():
        child = spec.child("square", {"x": total})
        spec.sleep(0.01)
        with spec.for_each([1, n], name="each") as x:
            spec.task("double", kwargs={"x": x + item})
    spec.output([size, child, spec.result("each")])

    assert await run(client, spec, {"n": 5}) == ["large", 36, [202, 210]]
    (found,) = await client.list_workflows(search={"n": 5})
    variables = (await client.get_workflow_status(found.run_id)).variables
    assert variables == {"n": 5, "item": 100, "total": 6, "size": "large"}
    assert await client.run_workflow("s", {"n": 0}) == ["small", 0, [202, 200]]
    for bad in {}, {"n": "five"}, {"n": 1, "m": 2}:
        with pytest.raises(InvalidInput):
            await client.start_workflow("s", bad)


@pytest.mark.parametrize(
    ("x", "result"), [(1, 2), (-1, "business -1 is below zero"), (13, "technical unlucky")]
)
async def test_failures_and_business_errors_have_their_own_handlers(sqlite_client, x, result):
    spec = SpecBuilder("s")
    step = spec.task("double", spec.input("x", int), retries=1)
    with spec.on_failure(step) as error:
        spec.task("same", "technical " + error["message"])
    with spec.on_error(step, "negative") as error:
        spec.task("same", "business " + error["message"])
    spec.output(step)
    assert await run(sqlite_client, spec, {"x": x}) == result


async def test_a_handler_of_failures_lets_a_business_error_pass(sqlite_client):
    spec = SpecBuilder("s")
    with spec.sequence() as steps:
        spec.task("double", -1)
    with spec.on_failure(steps):
        spec.task("same", 0)
    with pytest.raises(WorkflowFailed) as failed:
        await run(sqlite_client, spec)
    assert (failed.value.cause.name, failed.value.cause.details) == ("negative", {"x": -1})


@dataclass
class Box:
    inner: dict


@pytest.mark.parametrize("text", ["${{ run.id }}", "a`b}}", "\\`\\", "'\"\n", "é😀", ""])
async def test_a_constant_stays_what_it_is(sqlite_client, text):
    spec = SpecBuilder("s")
    given = spec.input("given", str)
    spec.output([spec.task("same", text), given + text, (given == "x") | Box({text: {"b": text}})])
    box = {"inner": {text: {"b": text}}}
    assert await run(sqlite_client, spec, {"given": text}) == [text, text * 2, box]


@pytest.mark.parametrize("misuse", [bool, list, str, "{}".format, lambda value: f"{value}"])
def test_a_value_that_is_not_known_yet_cannot_be_used_as_one(misuse):
    with pytest.raises(InvalidInput, match="not known yet"):
        misuse(SpecBuilder("s").input("n", int))


async def test_a_number_is_no_condition(sqlite_client):
    spec = SpecBuilder("s")
    with spec.if_(spec.input("n", int)):
        spec.sleep(0)
    with pytest.raises(WorkflowFailed, match="compare it"):
        await run(sqlite_client, spec, {"n": 0})


async def test_a_spec_waits_for_events_and_people_across_a_restart_and_a_deploy(pipes_on_each):
    def version(label):
        spec = SpecBuilder("s")
        order = spec.wait_for("order")
        decision = spec.approval("check", "Ship " + order["id"] + "?", form={"boxes": int})
        spec.output([label, decision["approved"], decision["data"]["boxes"]])
        return spec

    client, worker = pipes_on_each.client, pipes_on_each.worker
    first = await client.deploy_spec(version("old"))
    assert await client.deploy_spec(version("old")) == first
    async with worker:
        old = await client.start_workflow("s")
        await client.signal_workflow(old, "order", {"id": "A1"})
        (approval,) = await eventually(client.list_approvals)
    assert approval.message == "Ship A1?"
    assert await client.deploy_spec(version("new")) != first
    async with worker:
        with pytest.raises(InvalidInput):
            await client.approve_workflow(old, data={"boxes": "many"})
        await client.approve_workflow(old, data={"boxes": 2})
        assert await client.get_workflow_result(old) == ["old", True, 2]
    assert (await client.get_workflow_status(await client.start_workflow("s"))).version != first
    await client.deploy_spec(version("old"))
    assert (await client.get_workflow_status(await client.start_workflow("s"))).version == first


async def test_a_spec_is_checked_against_its_tasks(sqlite_client):
    spec = SpecBuilder("s")
    spec.task("duoble", 1)
    spec.task("double", "one")
    spec.task("double", 1, 2)
    spec.task("double")
    spec.child("sqare")
    with pytest.raises(InvalidSpec) as refused:
        await sqlite_client.deploy_spec(spec)
    causes = ["'double'?", "integer", "not 2", "'x'", "'square'?"]
    for problem, cause in zip(refused.value.problems, causes, strict=True):
        assert cause in problem
    assert "s" not in {info.name for info in await sqlite_client.list_definitions()}


async def test_shell_steps_mix_with_every_other_kind(pipes):
    run = await pipes.run("""
        name: p
        steps:
          - {name: count, run: echo n=2 >> $PERDURE_OUTPUT}
          - name: each
            depends_on: count
            for_each: range(to_number(steps.count.outputs.n))
            as: i
            steps:
              - {name: twice, task: double, args: {x: "${{ i }}"}}
              - {name: child, workflow: square, input: {x: "${{ steps.twice.result }}"}}
          - name: choose
            depends_on: each
            if: sum(steps.each.result) == `4`
            then:
              - name: refuse
                fail: too-big
                message: "sum ${{ sum(steps.each.result) }}"
            else: [{name: never, run: "false"}]
            on_error:
              too-big:
                - {name: note, set: {why: "${{ error.message }}, ${{ steps.refuse.status }}"}}
          - name: late
            wait_for: nothing
            timeout_seconds: 0.01
            on_failure: [{name: nap, sleep: 1ms}]
        output: ["${{ steps.each.result }}", "${{ why }}"]
    """)
    assert run.result == [[0, 4], "sum 4, FAILED"]
    shown = statuses(run)
    assert [shown[name] for name in ("twice[1]", "never", "choose", "late", "nap")] == [
        "SUCCESS",
        "SKIPPED",
        "FAILED (ignored)",
        "FAILED (ignored)",
        "SUCCESS",
    ]


async def test_max_parallel_caps_the_items_of_a_loop(sqlite_client):
    running, release = [], asyncio.Event()

    @activity
    async def hold(n: int) -> None:
        running.append(n)
        await release.wait()

    spec = SpecBuilder("s", max_parallel=3)
    with spec.for_each(list(range(10))) as n:
        spec.task("hold", n)
    await sqlite_client.deploy_spec(spec)
    run_id = await sqlite_client.start_workflow("s")
    await eventually(lambda: len(running) >= 3)
    steps = (await reaches(sqlite_client, run_id, Status.RUNNING)).steps
    assert [step.status for step in steps] == ["RUNNING"] * 3 + ["PENDING"] * 7
    assert running == [0, 1, 2]
    release.set()
    await sqlite_client.get_workflow_result(run_id)
    assert running == list(range(10))


async def test_a_spec_with_a_command_cannot_be_deployed(sqlite_client):
    handler = [{"name": "b", "run": "touch oops"}]
    path = write([{"name": "a", "sleep": 0, "on_failure": handler}], "p.yaml")
    with pytest.raises(InvalidSpec, match=r"p\.yaml:1: .* cannot run commands"):
        await sqlite_client.deploy_spec(path)


async def test_no_task_name_reaches_the_shell(sqlite_client, tmp_path):
    spec = SpecBuilder("s")
    spec.task("shell", "touch oops")
    await sqlite_client.deploy_spec(spec, allow_unknown=True)
    run_id = await sqlite_client.start_workflow("s")

    async def is_unserved():
        return "shell" in ((await sqlite_client.get_workflow_status(run_id)).waiting_for or "")

    await eventually(is_unserved)
    assert not (tmp_path / "oops").exists()


async def test_a_finished_run_frees_its_values_without_a_collection(client):
    spec = SpecBuilder("s")
    with spec.for_each([1, 2], name="each"):
        spec.task("same", spec.input("text", str))
    data = {"text": "x" * 500_000}
    await run(client, spec, data)

    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            await client.run_workflow("s", data)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 10_000_000  # the runs had 30 MB of values between them
