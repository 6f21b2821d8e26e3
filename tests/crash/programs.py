"""Seeded workflows. A program is a tree of constructs, which one workflow interprets.

Those for runs that live long are in `features.py`.

To add a construct, subclass `Construct` with a `weight`, `generate` and `run`. It should `see`
whatever it learns: every replay must see the same, in the same order.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from random import Random
from time import time
from types import SimpleNamespace

from perdure import OutcomeUnknown, RetryPolicy, current_activity

NEVER = 3600
MOMENTS = (0.001, 0.004, 0.012)
SETBACKS = ("failed", "cancelled", "timed out")

# The world outside the engine, by the name of its trial.
witnesses = {}
# The activities and workflows, once `definitions.define` has made them.
defined = SimpleNamespace()


@dataclass
class Receipt:
    label: str
    effect: str


class Declined(Exception):
    def __init__(self, label, *, effect):
        super().__init__(f"declined: {effect}")
        self.label, self.effect = label, effect


async def work(label: str, trial: str, seconds: float, failures: int) -> Receipt:
    attempt = current_activity()
    succeeds = attempt.attempt > failures
    effect = witnesses[trial].effect(label, attempt.idempotency_key, attempt.attempt, succeeds)
    await asyncio.sleep(seconds)
    if not succeeds:
        raise Declined(label, effect=effect)
    return Receipt(label, effect)


def retries(most):
    return RetryPolicy(max_retries=most, initial_delay=0.003, jitter=False)


class Scene:
    """One execution of a program, whether live or replayed."""

    def __init__(self, ctx, trial, updates):
        self.ctx, self.trial, self.witness = ctx, trial, witnesses[trial]
        self.updates = updates
        self.seen = self.witness.watch_execution(ctx.run_id)

    def see(self, construct, what, detail=None):
        self.seen.append((construct.name, what, repr(detail), self.ctx.now().isoformat()))

    async def play(self, construct):
        try:
            await construct.run(self)
        except asyncio.CancelledError:
            self.see(construct, "cancelled")
            raise
        except Exception as error:
            self.see(construct, "failed", error)
            if not is_planned(error):
                self.witness.fault(f"{construct.name} raised {error!r}")
            raise
        self.see(construct, "done")

    def start(self, constructs):
        return [asyncio.create_task(self.play(each), name=each.name) for each in constructs]


def is_planned(error):
    if isinstance(error, ExceptionGroup):
        return all(map(is_planned, error.exceptions))
    return type(error) in (Declined, TimeoutError, OutcomeUnknown)


class Generator(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._numbers = count(1)
        self.made = []

    def make(self, kind, depth=0):
        made = kind(f"{kind.__name__}{next(self._numbers)}", *kind.generate(self, depth - 1))
        self.made.append(made)
        return made

    def any(self, depth):
        kinds = [k for k in Construct.__subclasses__() if depth > 0 or k.is_leaf]
        return self.make(self.choices(kinds, [k.weight for k in kinds])[0], depth)

    def several(self, depth):
        return [self.any(depth) for _ in range(self.randint(2, 3))]


@dataclass
class Construct:
    name: str
    weight = 1
    is_leaf = False

    async def serve(self, caller):
        """What the world outside does for it, all the while that the trial lasts."""

    async def check(self, caller):
        """Look at the run from outside, each time that it has finished."""


@dataclass
class Step(Construct):
    seconds: float
    failures: int
    max_retries: int
    draws: bool
    weight, is_leaf = 4, True

    @staticmethod
    def generate(g, depth):
        failures = g.choice([0, 0, 0, 0, 1, 2])
        return g.choice([0, 0, *MOMENTS]), failures, g.choice([0, 1, 2]), g.random() < 0.3

    async def run(self, scene):
        ctx, label = scene.ctx, self.name
        if self.draws:
            label += f"-{ctx.uuid().hex[:8]}-{ctx.random.randrange(1000)}"
        call = defined.work.options(retry_policy=retries(self.max_retries))
        try:
            outcome = await call(label, scene.trial, self.seconds, self.failures)
        except Declined as error:
            self.receive(scene, label, error, "failed")
            raise
        self.receive(scene, label, outcome, "got")

    def receive(self, scene, label, outcome, what):
        scene.see(self, what, (type(outcome), outcome.label, outcome.effect))
        if outcome.label != label:
            scene.witness.fault(f"{label} was given the outcome of {outcome.label}")


@dataclass
class Sleep(Construct):
    seconds: float
    is_leaf = True

    @staticmethod
    def generate(g, depth):
        return (g.choice(MOMENTS),)

    async def run(self, scene):
        began = scene.ctx.now()
        await asyncio.sleep(self.seconds)
        if (slept := (scene.ctx.now() - began).total_seconds()) < self.seconds:
            scene.witness.fault(f"{self} ended after {slept}s")
        if scene.ctx.now().timestamp() > time() + 1:
            scene.witness.fault("the workflow's clock is ahead of the real one")


@dataclass
class Sequence(Construct):
    parts: list

    @staticmethod
    def generate(g, depth):
        return (g.several(depth),)

    async def run(self, scene):
        for part in self.parts:
            await scene.play(part)


@dataclass
class Gather(Construct):
    parts: list
    return_exceptions: bool
    weight = 3

    @staticmethod
    def generate(g, depth):
        return g.several(depth), g.random() < 0.5

    async def run(self, scene):
        await asyncio.gather(*map(scene.play, self.parts), return_exceptions=self.return_exceptions)


@dataclass
class Group(Construct):
    parts: list
    weight = 2
    generate = Sequence.generate

    async def run(self, scene):
        async with asyncio.TaskGroup() as group:
            for part in self.parts:
                group.create_task(scene.play(part))


@dataclass
class Race(Construct):
    parts: list
    cancels_losers: bool
    weight = 2
    generate = Gather.generate

    async def run(self, scene):
        done, losers = await asyncio.wait(scene.start(self.parts), return_when="FIRST_COMPLETED")
        scene.see(self, "won by", [task.get_name() for task in done])
        for task in losers if self.cancels_losers else ():
            task.cancel()
        for task in done:
            await task


@dataclass
class AsCompleted(Construct):
    parts: list
    generate = Sequence.generate

    async def run(self, scene):
        for finished in asyncio.as_completed(scene.start(self.parts)):
            await finished
            scene.see(self, "one more")


@dataclass
class Limit(Construct):
    body: Construct
    seconds: float
    uses_wait_for: bool
    is_caught: bool
    weight = 2

    @staticmethod
    def generate(g, depth):
        if g.random() < 0.2:
            return Sleep("Forever", NEVER), g.choice(MOMENTS), g.random() < 0.5, True
        return g.any(depth), g.choice([*MOMENTS, NEVER]), g.random() < 0.5, g.random() < 0.7

    async def run(self, scene):
        try:
            if self.uses_wait_for:
                await asyncio.wait_for(scene.play(self.body), self.seconds)
            else:
                async with asyncio.timeout(self.seconds):
                    await scene.play(self.body)
        except TimeoutError:
            scene.see(self, "timed out")
            if not self.is_caught:
                raise


@dataclass
class Fallback(Construct):
    body: Construct
    otherwise: Construct

    @staticmethod
    def generate(g, depth):
        return g.any(depth), g.any(0)

    async def run(self, scene):
        with suppress(Declined, TimeoutError, ExceptionGroup):
            return await scene.play(self.body)
        return await scene.play(self.otherwise)


@dataclass
class Finally(Construct):
    body: Construct
    clean_up: Construct
    generate = Fallback.generate

    async def run(self, scene):
        try:
            await scene.play(self.body)
        finally:
            await scene.play(self.clean_up)
