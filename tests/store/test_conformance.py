"""What every store does, on each database and behind a pooler."""

import asyncio
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from perdure.model.records import DefinitionInfo, RunFilter
from perdure.model.status import Status
from perdure.model.times import SECOND
from perdure.model.writes import DONE, Cancel, Effects, Outcome, Resume, Send, Tie
from tests.store.helpers import (
    LANE,
    OFFER,
    SERVERS,
    WORKER,
    claim,
    holding,
    journal,
    opened,
    outcome,
    peer,
    start,
    turn,
)
from tests.support.waiting import eventually


async def test_a_start_has_one_effect_and_keeps_its_id(store):
    first = start("a", b"one\n")
    verdicts = await store.commit([first, first, start("a", b"two\n")])
    assert [verdict.outcome for verdict in verdicts] == [DONE, DONE, Outcome.EXISTS]
    assert await outcome(store, first) is DONE
    assert await journal(store, "a") == b"one\n"
    assert await store.first_entry("a") == (LANE, b"one")
    assert (await store.get_run("a")).status is Status.PENDING


async def test_an_unknown_run_is_reported_as_missing(store):
    assert await store.get_run("a") is await store.read_journal("a") is None
    assert await store.first_entry("a") is None
    assert (await store.progress(["a"])).missing == ["a"]
    assert await outcome(store, Cancel(run_id="a")) is Outcome.NOT_FOUND


async def test_only_the_holder_writes_and_a_repeat_adds_nothing(store):
    (held,) = await holding(store, "a")
    assert await outcome(store, turn(held, token=held.token + 2)) is Outcome.LOST
    assert [await outcome(store, turn(held)) for _ in range(2)] == [DONE, DONE]
    await store.release({"a": held.token})
    assert await outcome(store, turn(held, seq=2)) is Outcome.LOST
    assert await store.reload("a", held.token) is None
    (again,) = await claim(store)
    assert (again.journal, again.interrupted) == (b"first\nnext\n", True)
    assert await store.held(WORKER) == {"a": again.token}


async def test_a_finished_run_gives_its_last_write(store):
    a, b = await holding(store, "a", "b")
    await store.commit([turn(a, b"end\n", Status.SUCCESS), turn(b)])
    stopped = (await store.progress(["a", "b"])).stopped
    assert [(stop.run_id, stop.tail) for stop in stopped] == [("a", b"end\n")]
    assert (await store.read_journal("a", 1))[1:] == (b"end\n", 2)
    assert await outcome(store, Cancel(run_id="a")) is Outcome.REFUSED


async def test_a_cancel_from_another_process_comes_before_the_result(store, any_url):
    a, b = await holding(store, "a", "b")
    async with opened(any_url) as other:
        assert await outcome(other, Cancel(run_id="a")) is DONE
    assert [mail.run_id for mail in (await store.poll(WORKER, OFFER)).mail] == ["a"]
    verdicts = await store.commit([turn(held, status=Status.SUCCESS) for held in (a, b)])
    assert [verdict.outcome for verdict in verdicts] == [Outcome.MAIL_FIRST, DONE]
    assert [await journal(store, run_id) for run_id in "ab"] == [b"first\n", b"first\nnext\n"]


async def test_a_repeated_resume_does_not_resume_a_second_failure(store):
    await store.commit([start("a")])
    resume = Resume(run_id="a", nonce=7)
    for expected in Status.PENDING, Status.FAILED:
        (held,) = await claim(store)
        await store.commit([turn(held, status=Status.FAILED)])
        assert await outcome(store, resume) is DONE
        assert (await store.get_run("a")).status is expected


async def test_a_childs_report_wakes_its_parent_and_is_taken_once(store):
    (parent,) = await holding(store, "p")
    children = [start("c", parent="p", root="p", tie=Tie.ATTACHED)]
    await store.commit([turn(parent, status=Status.WAITING, effects=Effects(children=children))])
    assert [(top, run.run_id) for top, run in await store.held_up(["p"])] == [("p", "c")]
    (child,) = await claim(store)
    told = Effects(parent="p", reports=[b"one\n", b"two\n"])
    await store.commit([turn(child, status=Status.SUCCESS, effects=told)])
    (parent,) = await claim(store)
    assert parent.mail.parts == [(0, b"one\n"), (1, b"two\n")]
    await store.commit([turn(parent, mail_taken=2)])
    assert (await store.reload("p", parent.token)).mail is None


async def test_a_dead_workers_runs_are_freed_and_a_live_ones_are_not(store):
    await store.register(peer("dead", lease=1), [])
    await store.commit([start("a", owner="dead"), start("b", owner=WORKER)])
    assert await store.heartbeat(WORKER)
    await eventually(lambda: store.reap(["dead", WORKER]))
    assert [found.worker_id for found in await store.peers()] == [WORKER]
    assert not await store.heartbeat("dead")
    assert [(held.run_id, held.strikes) for held in await claim(store)] == [("a", 1)]
    await store.retire(WORKER)
    assert await store.peers() == []
    assert (await store.get_run("b")).status is Status.PENDING


async def test_a_definition_is_stored_once_as_last_registered(store):
    info = DefinitionInfo(
        kind="workflow", name="order", version="", queue="q", description="old", input_schema={}
    )
    for registered in info, replace(info, description="nëw 🙂 \\ \0"):
        await store.register(peer(WORKER), [registered])
        assert await store.definitions("order") == await store.definitions() == [registered]
    assert await store.definitions("Order") == []


async def test_ids_are_compared_and_ordered_exactly(store):
    ids = [
        "a",
        "A",
        "á",
        "a\u0301",
        "a ",
        "a  ",
        "ß",
        "ss",
        "🙂",
        "🙃",
        "🙂" * 200,
        "NULL",
        "1",
        "01",
    ]
    ids += ["it's", "\\", '"{,}"', "%s ? $1"]
    await store.commit([start(run_id, f"{run_id}\n".encode()) for run_id in ids])
    await store.commit([turn(held, f"{held.run_id}\n".encode()) for held in await claim(store)])
    for run_id in ids:
        assert await journal(store, run_id) == f"{run_id}\n".encode() * 2
    listed, before = [], None
    while page := await store.list_runs(RunFilter(limit=4, before=before)):
        listed += [run.run_id for run in page]
        before = listed[-1]
    assert listed == sorted(ids, reverse=True)


async def test_lists_are_filtered_and_newest_first(store):
    other = replace(LANE, name="Order")
    await store.commit([start("a", at=2), start("b", at=1), start("c", at=3, lane=other)])
    await store.commit([Cancel(run_id="b")])
    for wanted, expected in [
        (RunFilter(), "cab"),
        (RunFilter(name="order"), "ab"),
        (RunFilter(status=Status.PENDING), "ca"),
        (RunFilter(status=Status.PENDING, name="order"), "a"),
    ]:
        assert "".join(run.run_id for run in await store.list_runs(wanted)) == expected


async def test_a_payload_of_16_mib_is_kept_byte_for_byte(store):
    body = random.Random(1).randbytes(2**23) + b"\\'\0\"" * 2**21
    (held,) = await holding(store, "a")
    assert await outcome(store, turn(held, body)) is DONE
    same = await journal(store, "a") == b"first\n" + body
    assert same


async def test_times_are_exact_and_a_run_is_never_claimed_early(store):
    assert abs(store.now() / SECOND - datetime.now(UTC).timestamp()) < 30
    second = (store.now() // SECOND + 600) * SECOND
    in_2040 = int(datetime(2040, 1, 1, tzinfo=UTC).timestamp()) * SECOND + 1
    times = {"a": second + 400_000, "b": second + 900_000, "c": in_2040, "d": store.now() + 40_000}
    await store.commit([start(run_id, due_at=at) for run_id, at in times.items()])
    assert {run_id: (await store.get_run(run_id)).due_at for run_id in times} == times
    assert [held.run_id for held in await eventually(lambda: claim(store))] == ["d"]
    assert (await store.get_run("d")).started_at >= times["d"]
    assert [b.due_at for b in (await store.poll(WORKER, OFFER)).backlogs] == [times["a"]]


async def test_rival_claims_share_no_run(store, any_url):
    await store.commit([start(f"{n:03}", due_at=n + 1) for n in range(120)])

    async def drain(rival):
        taken = []
        while claims := await claim(rival, 7):
            taken += [held.run_id for held in claims]
        return taken

    async with opened(any_url) as other:
        shares = await asyncio.gather(*map(drain, [store, other] * 2))
    assert sorted(run_id for share in shares for run_id in share) == [f"{n:03}" for n in range(120)]


@pytest.mark.parametrize("seed", [1, 2])
async def test_a_seeded_sequence_gives_the_same_results_everywhere(new_database, seed):
    traces = {}
    for kind in "sqlite", *SERVERS, "pgbouncer":
        async with opened(new_database(kind)) as store:
            traces[kind] = await play(store, random.Random(seed))
        assert traces[kind] == traces["sqlite"], kind
    assert {DONE, Outcome.EXISTS, Outcome.LOST, Outcome.REFUSED} <= {t[0] for t in traces["sqlite"]}


async def play(store, dice):
    ids, held, trace = [f"run {n}" for n in range(12)], {}, []
    statuses = [Status.RUNNING] * 3 + [Status.WAITING, Status.FAILED, Status.SUCCESS]
    for number in range(1, 50):
        writes = []
        for run_id in dice.sample(ids, dice.randint(1, 5)):
            options = [start(run_id, at=number), Resume(run_id=run_id, nonce=dice.randint(1, 9))]
            options.append(Cancel(run_id=run_id))
            if run_id in held:
                due_at, detail = dice.choice([None, number]), dice.choice([None, "é'\\"])
                body, status = dice.randbytes(9), dice.choice(statuses)
                options += [turn(held[run_id], body, status, due_at=due_at, detail=detail)] * 6
            writes.append(dice.choice(options))
        for write, verdict in zip(writes, await store.commit(writes), strict=True):
            trace.append((verdict.outcome, verdict.seq, verdict.status))
            if getattr(write, "token", 0) and verdict.outcome is DONE:
                held[write.run_id].seq = verdict.seq
        if dice.random() < 0.5:
            held |= {taken.run_id: taken for taken in await claim(store)}
        runs = await store.list_runs(RunFilter())
        trace += [(r.run_id, r.status, r.owner, r.detail, r.cancel_at is None) for r in runs]
    return trace


async def test_stores_that_race_with_the_same_signals_and_starts_give_each_one_effect(any_url):
    async with opened(any_url) as one, opened(any_url) as other:
        (held,) = await holding(one, "r")
        for number in range(20):
            sends = [Send("r", f"{number} {nth}", False, b"signal\n") for nth in range(3)]
            answers = await asyncio.gather(
                *(store.commit([*sends, start(f"named {number}")]) for store in (one, other))
            )
            for verdicts in zip(*answers, strict=True):
                assert [verdict.outcome for verdict in verdicts].count(DONE) == 1
        assert len((await one.reload("r", held.token)).mail.parts) == 60
