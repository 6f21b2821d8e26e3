"""A new process gives each call its own outcome, in the order of the first execution."""

import pytest

from perdure import WorkflowSuspended

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")


async def test_branches_keep_their_own_values_with_a_kill_after_every_step(fleet):
    run_id = await fleet.start("branches")
    runs_when_recorded = {}
    for name in ["c1", "a1", "b1", "c2", "a2", "b2"]:
        worker = fleet.doomed_worker()
        fleet.release(name)
        await fleet.recorded(run_id, name)
        fleet.kill(worker)
        runs_when_recorded[name] = fleet.counts()[name]

    assert await fleet.result(run_id) == [["A1", "A2"], ["B1", "B2"], ["C1", "C2"]]
    assert fleet.counts() == runs_when_recorded


async def test_the_winner_of_a_race_still_wins_once_both_have_finished(fleet):
    ways = ["wait", "as_completed", "wait_for"]
    first = fleet.doomed_worker()
    run_ids = {way: await fleet.start("race", way=way) for way in ways}
    for stage, proof in ("fast", "decided"), ("slow", "last"):
        fleet.release(*(f"{way}-{stage}" for way in ways))
        await fleet.began(*(f"{way}-{proof}" for way in ways))
    fleet.kill(first)
    fleet.release(*(f"{way}-last" for way in ways))
    fleet.worker()

    for way, run_id in run_ids.items():
        assert await fleet.result(run_id) == f"{way}-fast".upper()
    assert {name for name, runs in fleet.counts().items() if runs > 1} == {
        f"{way}-last" for way in ways
    }


async def test_a_done_set_has_the_same_order_under_another_hash_seed(sqlite_fleet):
    fleet = sqlite_fleet
    first = fleet.worker(PYTHONHASHSEED="1")
    run_id = await fleet.start("over_the_done_set")
    await fleet.began("halfway")
    fleet.kill(first)
    fleet.release("halfway")
    fleet.worker(PYTHONHASHSEED="2")

    pairs = await fleet.result(run_id)
    assert sorted(pairs) == sorted([f"T{n}", f"AFTER-T{n}"] for n in range(20))
    followers = [effect.name for effect in fleet.effects() if effect.name.startswith("after")]
    assert followers == [f"after-{value}" for value, _ in pairs]


async def test_a_set_of_text_in_another_order_never_swaps_results(sqlite_fleet):
    fleet = sqlite_fleet
    first = fleet.worker(PYTHONHASHSEED="1")
    at_once = await fleet.start("over_a_set_of_text", at_once=True)
    in_turn = await fleet.start("over_a_set_of_text", at_once=False)
    await fleet.began("True-last", "False-last")
    fleet.kill(first)
    fleet.release("True-last", "False-last")
    fleet.worker(PYTHONHASHSEED="2")

    assert await fleet.result(at_once) == {f"True-{n}": f"TRUE-{n}" for n in range(20)}
    with pytest.raises(WorkflowSuspended, match=r"app\.py:\d+"):
        await fleet.result(in_turn)
    assert [name for name, runs in fleet.counts().items() if runs > 1] == ["True-last"]
