"""A client gives the same results through a server as on the database."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from perdure import (
    BusinessError,
    Client,
    InvalidInput,
    PerdureError,
    StoreError,
    SyncClient,
    WorkflowFailed,
    activity,
    query,
    signal,
    update,
    workflow,
)
from tests.server.conftest import serving
from tests.support.waiting import eventually, reaches


@dataclass
class Receipt:
    total: Decimal
    parts: tuple[int, bytes]


@activity
async def charge(total: Decimal) -> Receipt:
    if total < 0:
        raise BusinessError("declined", "no funds", {"total": total})
    return Receipt(total, (2**70, b"\xff"))


@workflow(name="served_order", searchable=["total"])
class Order:
    count = 0

    async def run(self, ctx, total: Decimal, ask: bool = False) -> Receipt:
        ctx.emit(total)
        if ask:
            await ctx.wait_for_approval("finance")
        return await charge(total)

    @signal
    def add(self, n: int):
        self.count += n

    @update
    def scale(self, n: int) -> int:
        self.count *= n
        return self.count

    @query
    def read(self) -> int:
        return self.count


async def outcome(call):
    try:
        return await call
    except PerdureError as error:
        return type(error), str(error)


async def collect(items):
    return [item async for item in items]


async def test_every_call_gives_what_it_gives_on_the_database(db_url):
    async with serving(db_url) as api:
        key, direct = await api.client.create_key("app"), api.client
        async with Client(server_url=api.url, api_key=key) as client:
            receipt = Receipt(Decimal("0.10"), (2**70, b"\xff"))
            data = {"total": Decimal("0.10"), "ask": True}
            for _ in range(2):
                assert await client.start_workflow(Order, data, run_id="a/b") == "a/b"
                await client.signal_workflow("a/b", "add", 2, dedup_id="1")
                assert await client.update_workflow("a/b", "scale", 3, dedup_id="1") == 6
            assert await client.query_workflow("a/b", "read") == 6
            assert await eventually(client.list_approvals) == await direct.list_approvals()
            await client.approve_workflow("a/b", by="ana")
            assert await client.get_workflow_result("a/b") == receipt
            fork = await client.fork_workflow("a/b", "charge")
            assert await client.get_workflow_result(fork) == receipt

            with pytest.raises(WorkflowFailed) as failed:
                await client.run_workflow(Order, {"total": -1}, run_id="bad")
            assert failed.value.cause.details == {"total": Decimal(-1)}
            await client.start_workflow(Order, data, run_id="gone", metadata={"to": "t0ken-123"})
            assert await client.cancel_workflow("gone")
            await reaches(client, "gone", "CANCELLED")
            await client.schedule_workflow(Order, "0 0 1 1 *", {"total": 1}, schedule_id="s")
            await client.pause_schedule("s")
            await client.get_workflow_result(await client.trigger_schedule("s"))
            await client.delete_schedule("s")
            await client.schedule_workflow(Order, "0 0 1 1 *", {"total": 1}, schedule_id="t")

            years = datetime(2020, 1, 1, tzinfo=UTC), datetime(2022, 1, 1, tzinfo=UTC)
            calls = [
                lambda c: c.list_workflows(),
                lambda c: c.list_workflows("failed", search={"total": -1}),
                lambda c: c.list_workflows(limit=1, before="bad"),
                lambda c: c.list_definitions(),
                lambda c: c.list_schedules(),
                lambda c: c.list_limits(),
                lambda c: c.get_schedule_history("t"),
                lambda c: c.backfill_schedule("t", *years, dry_run=True),
                lambda c: c.pause_schedule("s"),
                lambda c: c.start_workflow("served_ordr"),
                lambda c: c.start_workflow(Order, {"total": 2}, run_id="a/b"),
                lambda c: c.resume_workflow("a/b"),
                lambda c: c.cancel_workflow("bad"),
            ]
            for call in calls:
                assert await outcome(call(client)) == await outcome(call(direct))
            for call in [
                Client.get_workflow_status,
                Client.get_workflow_events,
                Client.get_workflow_result,
                Client.approve_workflow,
                lambda c, run_id: c.signal_workflow(run_id, "add", 1),
                lambda c, run_id: collect(c.stream_workflow(run_id)),
            ]:
                for run in "a/b", "bad", "gone", "unknown":
                    assert await outcome(call(client, run)) == await outcome(call(direct, run))


async def test_a_sync_client_finds_the_server_in_the_environment(api, keys, monkeypatch):
    monkeypatch.setenv("PERDURE_SERVER_URL", f" {api.url}/")
    monkeypatch.setenv("PERDURE_API_KEY", f"{keys['client']}\r\n")

    def use():
        with SyncClient() as client:
            result = client.run_workflow(Order, {"total": 3}, run_id="r")
            return result.total, client.get_workflow_status("r"), list(client.stream_workflow("r"))

    total, status, items = await asyncio.to_thread(use)
    assert total == 3 and status == await api.client.get_workflow_status("r")
    assert items == await collect(api.client.stream_workflow("r"))


async def test_a_wrong_address_is_one_clear_error(api):
    with pytest.raises(StoreError, match="no route '/elsewhere/"):
        await Client(server_url=f"{api.url}/elsewhere").list_workflows()
    with pytest.raises(InvalidInput) as refused:
        Client(server_url="http://me:hunter2@localhost")
    assert "hunter2" not in str(refused.value)


async def test_an_answer_that_repeats_metadata_is_exact(api, keys):
    @workflow(name="account")
    class Account:
        async def run(self, ctx):
            self.tenant = ctx.metadata["tenant"]
            await ctx.wait_for_signal("close")
            return self.tenant

        @update
        def rename(self) -> str:
            return self.tenant

        @query
        def whose(self) -> str:
            return self.tenant

    async with Client(server_url=api.url, api_key=keys["client"]) as client:
        await client.start_workflow(Account, run_id="r", metadata={"tenant": "acme-corp"})
        assert await client.query_workflow("r", "whose") == "acme-corp"
        assert await client.update_workflow("r", "rename") == "acme-corp"
        await client.signal_workflow("r", "close")
        assert await client.get_workflow_result("r") == "acme-corp"
        assert (await client.get_workflow_status("r")).result == "***"
        exported = await client.export_workflow("r")
        assert exported == await api.client.export_workflow("r") and "acme-corp" not in exported
