import asyncio
from contextlib import suppress
from itertools import permutations

import pytest

from perdure import (
    BusinessError,
    InvalidInput,
    Limits,
    OutcomeUnknown,
    RetryPolicy,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from perdure.testing import CrashFailure, explore_crashes


@activity
async def kit_act(label: str) -> str:
    return label


@workflow
async def kit_chain(labels: str) -> None:
    for label in labels:
        await kit_act(label)


@workflow
async def kit_race(labels: str) -> str:
    return "".join([await each for each in asyncio.as_completed(map(kit_act, labels))])


def effects_of(env, target, labels):
    effects = []

    async def act(label):
        effects.append(label)
        return label

    env.replace(kit_act, act)
    result = env.run_workflow(target, {"labels": labels})
    return "".join(effects), result


def test_each_step_is_cut_off_between_its_effect_and_its_record():
    seen = set()
    explore_crashes(lambda env: seen.add(effects_of(env, kit_chain, "abc")[0]))
    assert seen == {"abc", "aabc", "abbc", "abcc"}


def test_three_racers_each_win_and_lose():
    seen = set()
    explore_crashes(lambda env: seen.add(effects_of(env, kit_race, "abc")[1]))
    assert seen >= set(map("".join, permutations("abc"))) - {"cba"}  # that takes two disturbances


def test_a_race_that_breaks_the_invariant_is_told_and_can_be_run_alone():
    results = []

    def scenario(env):
        results.append(effects_of(env, kit_race, "ab")[1])
        assert results[-1] == "ab"

    with pytest.raises(
        CrashFailure, match=r'=> RACE: the start of kit_act\("label":"a"\)'
    ) as found:
        explore_crashes(scenario)
    assert type(found.value.__cause__) is AssertionError
    results.clear()
    with pytest.raises(CrashFailure):
        explore_crashes(scenario, case=found.value.case)
    assert results == ["ba"]


def test_the_case_with_the_fewest_crashes_is_the_one_reported():
    def at_most(extra):
        return lambda env: len(effects_of(env, kit_chain, "ab")[0]) <= 2 + extra

    assert explore_crashes(at_most(1)) == 7
    for extra, depth in (1, 2), (0, 3):
        with pytest.raises(CrashFailure) as found:
            explore_crashes(at_most(extra), depth=depth)
        assert str(found.value).count("=> CRASH") == extra + 1


def test_code_that_goes_another_way_on_replay_is_caught():
    def scenario(env):
        numbers = iter("0123456789")

        @workflow
        async def fickle():
            await kit_act(next(numbers))

        env.run_workflow(fickle)

    with pytest.raises(CrashFailure, match=r"(?s)=> CRASH\n.*WorkflowSuspended"):
        explore_crashes(scenario)


def test_a_sound_workflow_of_many_features_passes_every_case():
    done, sent = {}, []

    @activity(retry_policy=RetryPolicy(), limits=Limits(concurrency=1))
    def book(what: str):
        if current_activity().attempt == 1 and what == "room":
            raise ConnectionError
        done[current_activity().idempotency_key] = what

    @activity(at_most_once=True)
    async def text():
        sent.append(1)

    @workflow
    async def trip(ctx):
        async with ctx.saga() as saga:
            saga.on_failure(book, "undo")
            await asyncio.gather(book("room"), kit_chain("a"))
            with suppress(OutcomeUnknown):
                await text()
            await asyncio.sleep(86_400)
            await ctx.wait_for_approval("boss")
            raise BusinessError(await ctx.wait_for_signal("why"), "")

    def scenario(env):
        done.clear()
        sent.clear()
        run = env.start_workflow(trip)
        env.run_until(env.list_approvals)
        env.approve_workflow(run)
        env.signal_workflow(run, "why", "Rain")
        with pytest.raises(WorkflowFailed, match="Rain"):
            env.get_workflow_result(run)
        assert sorted(done.values()) == ["room", "undo"] and len(sent) <= 1

    assert explore_crashes(scenario) > 30


def test_chance_and_time_repeat_from_one_exploration_to_the_next():
    @activity(retry_policy=RetryPolicy(1, 50))
    async def flaky():
        assert current_activity().attempt == 2

    @workflow
    async def lottery(ctx):
        await flaky()
        return ctx.uuid(), ctx.now()

    seen = []
    for _ in range(2):
        explore_crashes(lambda env: seen.append(env.run_workflow(lottery)))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_a_long_story_is_cut_to_what_matters():
    def scenario(env):
        effects_of(env, kit_chain, "x" * 50)
        pytest.fail("no good")

    with pytest.raises(CrashFailure, match=r"(?s)even undisturbed.*\.\.\..*no good") as found:
        explore_crashes(scenario)
    assert len(str(found.value).splitlines()) < 25


async def unawaited(env):
    pass


@pytest.mark.parametrize(
    ("scenario", "options", "said"),
    [
        (unawaited, {}, "plain `def`"),
        (lambda env: None, {}, "ran no workflow"),
        (print, {"depth": 0}, "depth must be"),
        (print, {"case": "third"}, "a case is"),
        (lambda env: effects_of(env, kit_chain, "a"), {"case": "99:1"}, "does not reach"),
    ],
)
def test_an_exploration_that_would_prove_nothing_is_refused(scenario, options, said):
    with pytest.raises(InvalidInput, match=said):
        explore_crashes(scenario, **options)
