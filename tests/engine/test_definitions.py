from __future__ import annotations

import asyncio
import logging
import math
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import msgspec
import pydantic
import pytest

from perdure import (
    InvalidInput,
    PerdureError,
    WorkflowContext,
    activity,
    current_activity,
    current_context,
    workflow,
)
from tests.engine.helpers import at_once, event_types, failure_of
from tests.support.waiting import eventually

if TYPE_CHECKING:
    from numbers import Number


@dataclass
class Line:
    sku: str
    price: Decimal


class Address(msgspec.Struct):
    city: str


class Customer(pydantic.BaseModel):
    name: str
    since: date


async def test_async_steps_run_on_the_loop_and_def_steps_in_threads(client):
    @activity
    async def on_loop() -> int:
        return threading.get_ident()

    @activity
    def in_thread() -> int:
        return threading.get_ident()

    @workflow
    async def both():
        return await on_loop(), await in_thread()

    run_id = await client.start_workflow(both)
    first, second = await client.get_workflow_result(run_id)
    assert first == threading.get_ident() != second
    status = await client.get_workflow_status(run_id)
    assert (status.status, status.workflow_name) == ("SUCCESS", "both")
    assert status.result == (first, second)
    assert status.created_at <= status.started_at <= status.finished_at
    steps = [(step.name, step.status, step.attempts) for step in status.steps]
    assert steps == [("on_loop", "SUCCESS", 1), ("in_thread", "SUCCESS", 1)]
    assert await event_types(client, run_id) == [
        "workflow_created",
        "workflow_started",
        *["activity_started", "activity_completed"] * 2,
        "workflow_completed",
    ]


async def test_each_run_of_a_class_workflow_has_its_own_instance(sqlite_client):
    @workflow(name="collect")
    class Collect:
        def __init__(self):
            self.seen = []

        async def run(self, context: WorkflowContext, item: int):
            self.seen.append(item)
            return context.workflow_name, self.seen

    assert await sqlite_client.run_workflow(Collect, {"item": 1}) == ("collect", [1])
    assert await sqlite_client.run_workflow("collect", {"item": 2}) == ("collect", [2])


async def test_json_and_typed_input_both_arrive_as_the_annotated_types(sqlite_client):
    @activity
    def echo(value):
        return value

    @workflow
    async def order(lines: list[Line], to: Address | None, by: Customer, n: Number = 1):
        return await echo([lines, to, by, n])

    typed = {
        "lines": [Line("a", Decimal("1.10"))],
        "to": Address("Oslo"),
        "by": Customer(name="Kim", since=date(2020, 1, 2)),
    }
    plain = {
        "lines": [{"sku": "a", "price": "1.10"}],
        "to": {"city": "Oslo"},
        "by": {"name": "Kim", "since": "2020-01-02"},
    }
    for given in typed, plain:
        assert await sqlite_client.run_workflow(order, given) == [*typed.values(), 1]


async def test_pydantic_bounds_on_a_parameter_are_checked(sqlite_client):
    @workflow
    async def pay(
        cents: pydantic.PositiveInt | None,
        to: Annotated[list[Address], pydantic.Field(min_length=1)],
    ):
        return cents

    good = {"cents": 1, "to": [{"city": "Oslo"}]}
    assert await sqlite_client.run_workflow(pay, good) == 1
    for name, bad in ("cents", -1), ("to", []):
        with pytest.raises(InvalidInput, match=f"input {name}: .* should"):
            await sqlite_client.start_workflow(pay, good | {name: bad})


async def test_annotations_may_name_a_class_that_is_defined_later(sqlite_url, processes):
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    script = f"""
        {future}
        from dataclasses import dataclass
        from perdure import SyncClient, activity

        @activity
        def double(item: Item, unused: OnlyForTypeCheckers = None) -> Item:
            return Item(item.n * 2)

        @dataclass
        class Item:
            n: int

        with SyncClient({sqlite_url!r}, auto_start_worker=True) as client:
            print(client.run_workflow(double, {{"item": {{"n": 2}}}}))
    """
    done = processes.run(processes.write("later.py", script))
    assert (done.stdout, done.stderr) == ("Item(n=4)\n", "")


async def test_an_activity_can_be_a_run_of_its_own(sqlite_client):
    @activity
    def root(x: float, /):
        return math.sqrt(x)

    assert await sqlite_client.run_workflow(root, {"x": 9}) == 3
    assert await sqlite_client.run_workflow("root", {"x": 4}) == 2


async def test_a_step_gets_a_copy_of_its_arguments_as_they_were_at_the_call(sqlite_client):
    @activity
    async def spoil(items):
        items.append("step")
        return items

    @workflow
    async def main():
        items = ["first"]
        step = spoil(items)
        items.append("workflow")
        return await step, items

    assert await sqlite_client.run_workflow(main) == (["first", "step"], ["first", "workflow"])


async def test_the_context_describes_its_run(sqlite_client):
    @activity
    def inside():
        now = current_activity()
        return now.run_id, now.attempt, now.metadata["user"], now.cancelled, now.schedule_id

    @workflow
    async def main(ctx):
        assert current_context() is ctx
        assert (ctx.schedule_id, ctx.scheduled_for) == (None, None)
        inputs = ctx.input_data, ctx.get_input("a"), ctx.get_input("b", 2)
        return ctx.run_id, ctx.metadata["user"], inputs, await inside()

    result = await sqlite_client.run_workflow(main, {"a": 1}, run_id="r", metadata={"user": "kim"})
    assert result == ("r", "kim", ({"a": 1}, 1, 2), ("r", 1, "kim", False, None))


async def test_steps_can_be_called_through_the_context(sqlite_client):
    @activity
    async def add(a, b=0):
        return a + b

    @workflow
    async def main(ctx):
        await ctx.execute_activity(add, 1)
        await ctx.execute_activity("add", 1, b=1)
        so_far = ctx.activity_results
        both = await ctx.execute_parallel((add, (3,), {"b": 1}), ("add", (3,)))
        return so_far, both, await ctx.execute_parallel(), sorted(ctx.activity_results)

    assert await sqlite_client.run_workflow(main) == ([1, 2], [4, 3], [], [1, 2, 3, 4])


async def test_a_wrong_call_fails_the_run_with_its_cause(sqlite_client):
    @activity
    async def charge(cents):
        return cents

    calls = {
        "missing a required argument": lambda ctx: ctx.execute_activity("charge"),
        "not decorated with @activity": lambda ctx: ctx.execute_activity(print),
        "args must be a tuple": lambda ctx: ctx.execute_parallel((charge, "abc")),
        "charge(): missing a required argument: 'cents'": lambda ctx: charge(),
        "object cannot be stored": lambda ctx: charge(object()),
        "with a time zone": lambda ctx: ctx.sleep_until(datetime(2030, 1, 1)),
    }

    @workflow
    async def main(ctx, cause: str):
        await calls[cause](ctx)

    for cause in calls:
        assert cause in str(await failure_of(sqlite_client.run_workflow(main, {"cause": cause})))


async def test_sleep_until_never_wakes_early(client):
    @workflow
    async def main(ctx):
        await ctx.sleep_until(datetime(2000, 1, 1, tzinfo=UTC))
        due = ctx.now() + timedelta(seconds=0.05)
        await ctx.sleep_until(due)
        return due, ctx.now()

    due, woke = await client.run_workflow(main)
    assert woke >= due


async def test_time_ids_random_draws_and_logs_do_not_change_on_replay(engine, caplog):
    caplog.set_level(logging.INFO, "perdure.workflow")
    draws, gate = [], asyncio.Event()

    @activity
    async def hold():
        draws.append("held")
        await gate.wait()

    @workflow
    async def main(ctx):
        draws.append((ctx.now(), ctx.uuid(), ctx.random.random()))
        ctx.logger.info("before %d", 1)
        await hold()
        ctx.logger.info("after")

    run_id = await engine.client.start_workflow(main)
    await eventually(lambda: "held" in draws)
    await engine.restart()
    gate.set()
    await engine.client.get_workflow_result(run_id)
    logged = [r for r in caplog.records if r.name == "perdure.workflow"]
    assert [(r.getMessage(), r.run_id, r.funcName) for r in logged] == [
        ("before 1", run_id, "main"),
        ("after", run_id, "main"),
    ]
    await engine.client.run_workflow(main)
    live, replayed, other = (draw for draw in draws if draw != "held")
    assert live == replayed
    assert all(mine != theirs for mine, theirs in zip(live, other, strict=True))


async def test_outside_a_workflow_a_call_is_plain_but_keeps_retries_and_timeout():
    keys = []

    @activity(retry_policy=at_once())
    def flaky(value):
        keys.append(current_activity().idempotency_key)
        if current_activity().attempt < 3:
            raise OSError
        return value, current_activity().run_id

    @activity(timeout=0.01)
    async def stuck():
        await asyncio.Event().wait()

    assert await flaky(unstorable := object()) == (unstorable, None)
    assert keys == keys[:1] * 3
    with pytest.raises(OSError):
        await flaky.options(retry_policy=at_once(1))(1)
    with pytest.raises(TimeoutError, match="'stuck' timed out"):
        await stuck()


def test_misuse_is_refused_where_it_is_written():
    def plain():
        pass

    def generator():
        yield

    for cause, misuse in {
        "must be an `async def`": lambda: workflow(plain),
        "is a generator": lambda: activity(generator),
        "by keyword": lambda: activity("name"),
        "timeout must be": lambda: activity(timeout=0)(plain),
        "must be a RetryPolicy": lambda: activity(retry_policy=3)(plain),
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            misuse()
    for current in current_activity, current_context:
        with pytest.raises(PerdureError, match="outside"):
            current()
