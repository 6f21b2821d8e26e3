import asyncio

import pytest

from perdure import (
    InvalidInput,
    RunConflict,
    WorkflowSuspended,
    activity,
    current_activity,
    workflow,
)
from tests.engine.helpers import DAY, failure_of, recorded
from tests.support.waiting import eventually, reaches


class Shop:
    """Steps that keep the idempotency key of each call, and can be broken or held up."""

    def __init__(self):
        self.keys, self.broken, self.held = {}, set(), set()

    def step(self, name):
        @activity(name=name)
        async def step(*args):
            self.keys.setdefault(name, []).append(current_activity().idempotency_key)
            await eventually(lambda: name not in self.held)
            if name in self.broken:
                raise OSError(name)
            return name

        return step

    @property
    def calls(self):
        return {name: len(keys) for name, keys in self.keys.items()}


@pytest.fixture
def shop():
    return Shop()


async def resumed(client, run_id, from_step=None):
    await client.resume_workflow(run_id, from_step)
    return await client.get_workflow_result(run_id)


async def test_resume_repeats_only_the_failed_step_under_its_key(client, shop):
    a, b, c = map(shop.step, "abc")

    @workflow
    async def main():
        return await a() + await b() + await c()

    shop.broken.add("b")
    await failure_of(client.run_workflow(main, run_id="r"))
    await failure_of(resumed(client, "r"))
    shop.broken.clear()
    assert await resumed(client, "r") == "abc"
    assert shop.calls == {"a": 1, "b": 3, "c": 1} and len(set(shop.keys["b"])) == 1
    status = await client.get_workflow_status("r")
    assert [(s.status, s.attempts) for s in status.steps] == [("SUCCESS", n) for n in (1, 3, 1)]
    assert (status.error, status.traceback) == (None, None)


@pytest.mark.parametrize("last", ["failure", "success"])
async def test_parallel_steps_that_succeeded_are_never_repeated(client, shop, last):
    a, b, after_a = map(shop.step, ["a", "b", "after_a"])

    async def branch():
        return await after_a(await a())

    @workflow
    async def main():
        results = await asyncio.gather(branch(), b(), return_exceptions=True)
        if isinstance(results[1], Exception):
            raise results[1]
        return results

    shop.broken.add("b")
    shop.held.add("b" if last == "failure" else "a")
    run_id = await client.start_workflow(main)
    first = ("activity_completed", 2) if last == "failure" else ("activity_failed", 1)
    await recorded(client, run_id, *first)
    shop.held.clear()
    await failure_of(client.get_workflow_result(run_id))
    shop.broken.clear()
    assert await resumed(client, run_id) == ["after_a", "b"]
    assert shop.calls == {"a": 1, "after_a": 1, "b": 2}


async def test_a_failure_that_the_workflow_handled_is_not_tried_again(sqlite_client, shop):
    card, invoice, ship = map(shop.step, ["card", "invoice", "ship"])

    @workflow
    async def main():
        try:
            paid = await card()
        except OSError:
            paid = await invoice()
        return paid, await ship()

    shop.broken |= {"card", "ship"}
    await failure_of(sqlite_client.run_workflow(main, run_id="r"))
    shop.broken.clear()
    assert await resumed(sqlite_client, "r") == ("invoice", "ship")
    assert shop.calls == {"card": 1, "invoice": 1, "ship": 2}


@pytest.mark.parametrize("from_step", ["b", 3, "3"])
async def test_resume_from_a_step_redoes_what_depends_on_it_under_new_keys(client, shop, from_step):
    a, beside, b, c = map(shop.step, ["a", "beside", "b", "c"])

    @workflow
    async def main():
        await a()
        await asyncio.gather(beside(), b())
        return await c()

    await client.run_workflow(main, run_id="r")
    assert await resumed(client, "r", from_step) == "c"
    assert shop.calls == {"a": 1, "beside": 1, "b": 2, "c": 2}
    assert len({key for keys in shop.keys.values() for key in keys}) == 6


async def test_a_cancelled_run_can_be_resumed(client, shop):
    a, b = map(shop.step, "ab")

    @workflow
    async def main():
        return await a() + await b()

    shop.held.add("b")
    run_id = await client.start_workflow(main)
    await eventually(lambda: "b" in shop.keys)
    await client.cancel_workflow(run_id)
    await reaches(client, run_id, "CANCELLED")
    shop.held.clear()
    assert await resumed(client, run_id) == "ab"
    assert shop.calls == {"a": 1, "b": 2} and len(set(shop.keys["b"])) == 1


async def test_a_resume_that_makes_no_sense_is_refused(client, shop):
    charge = shop.step("charge")

    @workflow
    async def main(wait: float):
        await asyncio.gather(charge(1), charge(2), asyncio.sleep(wait))

    await client.run_workflow(main, {"wait": 0}, run_id="done")
    await client.start_workflow(main, {"wait": DAY}, run_id="asleep")
    await reaches(client, "asleep", "WAITING")
    for error, cause, *request in [
        (RunConflict, "is SUCCESS; name a step", "done"),
        (RunConflict, "is WAITING", "asleep"),
        (InvalidInput, "Did you mean 'charge'", "done", "chrage"),
        (InvalidInput, "several steps 'charge'; give one's id: 1, 2", "done", "charge"),
    ]:
        with pytest.raises(error, match=cause):
            await client.resume_workflow(*request)
    assert shop.calls == {"charge": 4}


CHANGES = {
    "other arguments": (["a", "b:2", "last"], "asks for activity b(", {"b": 2}),
    "other step": (["a", "new", "last"], "asks for activity new(", {"new": 1}),
    "added step": (["a", "new", "b:1", "last"], "asks for activity new(", {"new": 1, "b": 2}),
    "removed step": (["a", "last"], "asks for activity last(", {}),
    "early return": (["a"], "returns without asking", {"last": 1}),
}


@pytest.mark.parametrize("way_out", ["old code", "from step"])
@pytest.mark.parametrize("change", CHANGES)
async def test_changed_code_suspends_the_run_and_both_ways_out_work(engine, shop, change, way_out):
    client, steps = engine.client, {name: shop.step(name) for name in ("a", "b", "new", "last")}
    code = old = ["a", "b:1", "last"]

    @workflow
    async def main():
        for name, *args in (line.split(":") for line in code):
            await steps[name](*args)
        return code

    shop.held.add("last")
    await client.start_workflow(main, run_id="r")
    await eventually(lambda: "last" in shop.keys)
    code, now, redone = CHANGES[change]
    await engine.restart()
    shop.held.clear()
    with pytest.raises(WorkflowSuspended) as suspended:
        await client.get_workflow_result("r")
    for part in (
        now,
        "Recorded: activity b(",
        '"1"',
        "`perdure resume r`",
        "`perdure resume r --from 2`",
    ):
        assert part in str(suspended.value)
    assert change == "early return" or f"{__file__}:" in str(suspended.value)
    assert shop.calls == {"a": 1, "b": 1, "last": 1}
    with pytest.raises(WorkflowSuspended):
        await resumed(client, "r")

    if way_out == "old code":
        code, redone = old, {}
    assert await resumed(client, "r", 2 if way_out == "from step" else None) == code
    assert shop.calls == {"a": 1, "b": 1, "last": 2} | redone


async def test_a_new_parameter_with_a_default_and_new_options_are_no_mismatch(engine, shop):
    last = shop.step("last")

    @activity
    async def charge(cents):
        return "old"

    @workflow
    async def main():
        return await charge(5), await last()

    shop.held.add("last")
    run_id = await engine.client.start_workflow(main)
    await eventually(lambda: "last" in shop.keys)

    @activity(timeout=9)
    async def charge(cents, currency="EUR"):  # noqa: F811
        return "new"

    await engine.restart()
    shop.held.clear()
    assert await engine.client.get_workflow_result(run_id) == ("old", "last")
