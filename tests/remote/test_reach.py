"""What a key can and cannot do through the store's own routes."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from msgspec import Raw
from msgspec.structs import replace

from perdure import AccessDenied, Client, Worker, activity, current_activity, workflow
from perdure.model.journal import (
    Completed,
    Created,
    Ended,
    Parent,
    Signalled,
    Streaming,
    decode_entries,
    encode_entries,
)
from perdure.model.lanes import Lane
from perdure.model.records import DefinitionInfo, Offer, Peer, Wanted
from perdure.model.status import Status
from perdure.model.writes import (
    Cancel,
    Effects,
    Forget,
    Gate,
    NewRun,
    Outcome,
    Resume,
    Send,
    Turn,
    first_turn,
)
from perdure.server.gateway import RULES
from perdure.store.remote.http import HttpStore
from perdure.store.remote.protocol import METHODS
from perdure.store.url import ServerUrl

OURS, THEIRS = Lane("workflow", "tidy", "", "chores"), Lane("workflow", "pay", "", "money")
ENDED = encode_entries([Ended(1, Status.SUCCESS, Raw(b'"forged"'))])
SIGNAL = encode_entries([Signalled(1, "go", Raw(b'"forged"'))])
DECISION = encode_entries([Completed(1, 1, Raw(b"true"))])
CREATED = encode_entries([Created(1, Raw(b"{}"), Raw(b"{}"), 1)])
CHILD = encode_entries([Created(1, Raw(b"{}"), Raw(b"{}"), 1, parent=Parent("ours", 1, "ours"))])


@pytest.fixture
async def store_of(server):
    async with AsyncExitStack() as stack:

        async def store_of(key):
            store = await HttpStore.open(ServerUrl(*server.access(key).values()))
            stack.push_async_callback(store.close)
            store.worker_id = f"w-{store.welcome.tag}"
            return store

        yield store_of


@pytest.fixture
async def paying(server):
    """The run "theirs" is held from its start by a worker on the database, and "waiting" by none.
    Afterwards it must still come to its own result."""
    go = asyncio.Event()

    @activity
    async def hold() -> None:
        await go.wait()

    @workflow(queue="money")
    async def pay(ctx) -> str:
        await hold()
        return await ctx.wait_for_signal("go", str)

    @workflow(queue="chores")
    async def tidy() -> None:
        pass

    worker = Worker(server.database_url, queues=["money"], max_concurrent_workflows=1)
    async with Client(server.database_url) as client, worker:
        await client.start_workflow(pay, run_id="theirs", metadata={"api_key": "hunter2"})
        await client.start_workflow(pay, run_id="waiting")
        await client.start_workflow(tidy, run_id="ours")
        try:
            yield worker
        finally:
            go.set()
        for run_id in "theirs", "waiting":
            await client.signal_workflow(run_id, "go", "paid")
            assert await client.get_workflow_result(run_id, 30) == "paid"


@pytest.fixture
async def limited(admin, store_of, paying):
    store = await store_of(await admin.create_key("limited", "worker", queues=["chores"]))
    await store.register(Peer(store.worker_id, "", 1, 0, 10**8, Offer([], {})), [])
    return store


async def refused(*calls):
    for number, call in enumerate(calls):
        with pytest.raises(AccessDenied):
            await call
            pytest.fail(f"call {number} was let through")


def test_every_call_of_the_store_has_a_rule():
    assert RULES.keys() == METHODS


async def test_a_limited_key_neither_sees_nor_claims_other_queues(server, admin, limited):
    me, everything = limited.worker_id, Offer([("pay", ""), ("tidy", "")], {}, ["money", "chores"])
    assert [b.lane for b in (await limited.poll(me, everything)).backlogs] == [OURS]
    await refused(
        limited.claim(me, Wanted(THEIRS, 1)),
        limited.admit(me, Wanted(THEIRS, 1)),
        limited.claim(me, Wanted(replace(THEIRS, queue=""), 1)),
        limited.read_journal("theirs"),
        limited.get_run("theirs"),
        limited.first_entry("theirs"),
        limited.progress(["theirs"]),
        limited.set_limits({"queue money": None}),
        Worker(server_url=server.url, api_key=limited._url.api_key, queues=["money"]).start(),
    )
    moved = DefinitionInfo("workflow", "pay", "", "chores", "", {})
    await limited.register(Peer(me, "", 1, 0, 10**8, everything), [moved])
    assert [d.queue for d in await admin.list_definitions() if d.name == "pay"] == ["money"]


async def test_a_key_cannot_act_as_another_keys_worker(store_of, limited, paying):
    other = await store_of("worker")
    for victim in limited.worker_id, paying.worker_id:
        await refused(
            other.held(victim),
            other.retire(victim),
            other.heartbeat(victim),
            other.poll(victim, Offer([], {})),
            other.claim(victim, Wanted(OURS, 1)),
            other.register(Peer(victim, "", 1, 0, 1, Offer([], {})), []),
        )
        await other.reap([victim])
        assert victim in [peer.worker_id for peer in await other.peers()]


async def test_a_runs_token_is_of_no_use_to_a_key_that_does_not_hold_it(store_of, paying):
    worker = await store_of("worker")
    _, journal, seq = await worker.read_journal("theirs")
    seed = decode_entries(journal)[0].seed
    for run_id, token, at in ("theirs", seed, seq), ("waiting", 0, 1):
        (verdict,) = await worker.commit([Turn(run_id, token, at, ENDED, Status.SUCCESS, True)])
        assert verdict.outcome is Outcome.LOST
        assert await worker.reload(run_id, token) is None
    await worker.release({"theirs": seed})
    assert (await worker.read_journal("theirs"))[0].owner == paying.worker_id


async def test_a_held_run_is_no_way_into_other_runs(limited):
    (claim,) = await limited.claim(limited.worker_id, Wanted(OURS, 1))

    def turn(**effects):
        own = Turn("ours", claim.token, claim.seq, b"", Status.RUNNING, effects=Effects(**effects))
        return limited.commit([own])

    def child(run_id="new", body=CHILD, **fields):
        return first_turn(run_id, NewRun(THEIRS, 1, 1, **{"parent": "ours"} | fields), body, 1)

    await refused(
        turn(signals=[("theirs", SIGNAL)]),
        turn(signals=[("theirs", SIGNAL)], children=[child("theirs")]),
        turn(signals=[("theirs", encode_entries([Streaming(1, 1)]))]),
        turn(signals=[("ours", DECISION)]),
        turn(children=[child(parent="theirs")]),
        turn(children=[child(owner=limited.worker_id)]),
        turn(children=[child(body=CHILD + DECISION)]),
        turn(children=[child(body=CREATED)]),
        turn(children=[child(body=b"")]),
        turn(children=[replace(child(), status=Status.SUCCESS)]),
        turn(opened=[Gate("theirs", 1, "pay", "fake", None, None, None, 1, None)]),
    )
    await turn(cancels=["theirs"], parent="theirs", parent_step=1, reports=[DECISION])


@pytest.mark.parametrize("role", ["viewer", "client", "worker"])
async def test_a_role_writes_only_what_is_its_own_to_write(admin, store_of, paying, role):
    store, start = await store_of(role), first_turn("new", NewRun(THEIRS, 1, 1), CREATED, 1)
    writes = [
        replace(start, body=CREATED, status=Status.SUCCESS),
        replace(start, effects=Effects(signals=[("theirs", SIGNAL)])),
        replace(start, new=replace(start.new, owner=store.worker_id)),
        replace(start, new=replace(start.new, parent="theirs")),
        Send("theirs", "1", False, ENDED),
        Send("theirs", "1", False, DECISION),
        Send("theirs", "1", False, DECISION, gate=2),
    ]
    if role != "worker":
        writes += [Turn("waiting", 0, 1, ENDED, Status.SUCCESS, True)]
        await refused(store.claim(store.worker_id, Wanted(THEIRS, 1)), store.set_limits({}))
    if role != "client":
        writes += [start, Cancel("theirs"), Resume("theirs", 1), Send("theirs", "1", False, SIGNAL)]
        writes += [Forget("theirs")]
        await refused(store.start_debounced(start), store.delete_schedule("any"))
    else:
        assert (await store.commit([Forget("theirs")]))[0].outcome is Outcome.REFUSED
    await refused(*(store.commit([write]) for write in writes))
    await refused(store.keys(), store.revoke_key("admin"))
    assert {run.run_id for run in await admin.list_workflows()} == {"theirs", "waiting", "ours"}


async def test_a_limited_worker_calls_and_streams_across_queues(server, admin):
    @activity(queue="gpu")
    async def render() -> int:
        current_activity().emit("frame")
        return 1

    @workflow(queue="web")
    async def page(ctx) -> int:
        return await render()

    async with AsyncExitStack() as stack:
        for queue in "gpu", "web":
            key = await admin.create_key(queue, "worker", queues=[queue])
            await stack.enter_async_context(Worker(**server.access(key)))
        run_id = await admin.start_workflow(page)
        assert await admin.get_workflow_result(run_id, 30) == 1
    assert [item.value async for item in admin.stream_workflow(run_id)] == ["frame"]


async def test_a_file_that_is_tried_through_a_server_undeploys_nothing(server, admin, processes):
    processes.write("job.yaml", "{name: job, steps: [{name: say, run: echo hi}]}")
    deployed = processes.write("deployed.yaml", "{name: job, steps: [{name: do, task: any}]}")
    await admin.deploy_spec(deployed, allow_unknown=True)
    before = await admin.get_spec("job")
    env = {"PERDURE_SERVER_URL": server.url, "PERDURE_API_KEY": server.keys["admin"]}
    done = await asyncio.to_thread(processes.run, "-m", "perdure", "run", "job.yaml", env=env)
    assert done.returncode == 0, done.stderr
    assert await admin.get_spec("job") == before
