from contextlib import asynccontextmanager

from perdure.model.lanes import Lane
from perdure.model.records import Offer, Peer, Wanted, new_token
from perdure.model.status import Status
from perdure.model.times import SECOND
from perdure.model.writes import NewRun, Turn, first_turn
from perdure.store.sql.store import SqlStore
from perdure.store.url import parse_url

SERVERS = ["postgresql", "mysql"]
LANE = Lane(kind="workflow", name="order", version="", queue="default")
OFFER = Offer(workflows=[("order", "")], activities={})
WORKER = "worker"


def name_of(url):
    return parse_url(url).database


def peer(worker_id, lease=600 * SECOND):
    return Peer(worker_id=worker_id, host="host", pid=1, started_at=1, lease=lease, offer=OFFER)


@asynccontextmanager
async def opened(url):
    """A store with one registered worker."""
    store = await SqlStore.open(parse_url(url))
    try:
        await store.register(peer(WORKER), [])
        yield store
    finally:
        await store.close()


def start(run_id, body=b"first\n", *, at=1, due_at=1, lane=LANE, **fields):
    new = NewRun(lane=lane, created_at=at, nonce=new_token(), **fields)
    return first_turn(run_id, new, body, due_at)


def turn(held, body=b"next\n", status=Status.RUNNING, **fields):
    """The write that follows a claim. In any other status than RUNNING it lets go of the run."""
    fields = {"token": held.token, "seq": held.seq, "release": status != Status.RUNNING} | fields
    return Turn(run_id=held.run_id, body=body, status=status, **fields)


async def outcome(store, write):
    (verdict,) = await store.commit([write])
    return verdict.outcome


async def claim(store, limit=100, worker=WORKER):
    return await store.claim(worker, Wanted(lane=LANE, limit=limit))


async def holding(store, *run_ids):
    await store.commit([start(run_id) for run_id in run_ids])
    return sorted(await claim(store), key=lambda held: held.run_id)


async def journal(store, run_id):
    return (await store.read_journal(run_id))[1]
