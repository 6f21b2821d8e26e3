"""Constructs for runs that live long: messages, people, children, sagas, streams and the like."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from perdure import OutcomeUnknown, RunConflict, current_activity
from tests.crash.programs import (
    MOMENTS,
    NEVER,
    Construct,
    Receipt,
    defined,
    retries,
    witnesses,
    work,
)
from tests.crash.witness import undo_label

TOKENS = 2


async def narrate(label: str, trial: str, failures: int) -> tuple[str, str]:
    attempt = current_activity()
    for number in range(TOKENS):
        attempt.emit(f"{attempt.idempotency_key} {number}")
        await asyncio.sleep(0.002)
    return attempt.idempotency_key, (await work(label, trial, 0, failures)).effect


async def once(label: str, trial: str) -> None:
    witnesses[trial].single_attempt(label, current_activity().idempotency_key)
    await asyncio.sleep(0.002)


async def errand(ctx, label: str, trial: str, job: str, below: int) -> Receipt:
    if below:
        return await defined.errand(label, trial, job, below - 1)
    if job == "is signalled":
        label = await ctx.wait_for_signal("label", str)
    elif job == "only ends if cancelled":
        await asyncio.sleep(NEVER)
    elif job == "acts once":
        await defined.once(label, trial)
    return await defined.work(label, trial, 0, int(job == "fails at first"))


@dataclass
class Signals(Construct):
    weight, is_leaf = 0.5, True

    @staticmethod
    def generate(g, depth):
        return ()

    async def run(self, scene):
        for expected in 1, 2:
            got = await scene.ctx.wait_for_signal(self.name, int)
            while got < expected and scene.witness.is_forked:  # a fork is sent them afresh
                got = await scene.ctx.wait_for_signal(self.name, int)
            scene.see(self, "got", got)
            if got != expected:
                scene.witness.fault(f"{self.name} got {got} in place of {expected}")

    async def serve(self, caller):
        async def send(run_id):
            for n in 1, 1, 2:
                await caller.client.signal_workflow(
                    run_id, self.name, n, dedup_id=f"{self.name} {n}"
                )

        await caller.keep_sending(send)


@dataclass
class Update(Construct):
    weight, is_leaf = 0.5, True
    generate = Signals.generate

    async def run(self, scene):
        await scene.ctx.wait_until(lambda: self.name in scene.updates)
        await asyncio.sleep(MOMENTS[1])
        if scene.updates.count(self.name) > 1 + scene.witness.is_forked:
            scene.witness.fault(f"{self.name} took effect twice")

    async def serve(self, caller):
        async def send(run_id):
            answer = await caller.client.update_workflow(
                run_id, "note", self.name, dedup_id=self.name
            )
            if answer != self.name.upper():
                caller.witness.fault(f"{self.name} was answered {answer!r}")

        await caller.keep_sending(send)


@dataclass
class Approval(Construct):
    seconds: float
    weight, is_leaf = 0.5, True

    @staticmethod
    def generate(g, depth):
        return (g.choice([MOMENTS[-1], NEVER]),)

    async def run(self, scene):
        decision = await scene.ctx.wait_for_approval(self.name, self.seconds)
        scene.see(self, "timed out" if decision.timed_out else "decided by", decision.by)
        if decision and decision.by != self.name:
            scene.witness.fault(f"{self.name} was given {decision}")

    async def serve(self, caller):
        while True:
            with suppress(RunConflict):
                await caller.client.approve_workflow(caller.run_id, name=self.name, by=self.name)
                caller.approved.add(self.name)
            await asyncio.sleep(0.01)

    async def check(self, caller):
        witness = caller.witness
        is_only_one = self.name in caller.approved and not witness.has_rewound()
        if is_only_one and witness.saw(self, "timed out"):
            witness.fault(f"{self.name} timed out, though its decision was acknowledged")
        if left := await caller.client.list_approvals(run_id=caller.run_id):
            witness.fault(f"a finished run has open approvals: {left}")


@dataclass
class Child(Construct):
    job: str
    below: int
    is_leaf = True

    @staticmethod
    def generate(g, depth):
        job = g.choice(["works", "fails at first", "is signalled", "acts once"])
        return job, 0 if job == "is signalled" else g.randint(0, 1)

    async def run(self, scene):
        data = {"label": self.name, "trial": scene.trial, "job": self.job, "below": self.below}
        child = scene.ctx.start_child(defined.errand, data)
        scene.see(self, "started", child.run_id)
        child.signal("label", self.name)
        receipt = await child.result()
        scene.see(self, "got", receipt)
        if receipt.label != self.name:
            scene.witness.fault(f"{self.name} was given {receipt}")


@dataclass
class GivenUpChild(Construct):
    """The trial waits for all descendants, so one that escapes the cancel leaves it stuck."""

    seconds: float
    weight, is_leaf = 0.3, True

    @staticmethod
    def generate(g, depth):
        return (g.choice(MOMENTS),)

    async def run(self, scene):
        with suppress(TimeoutError):
            child = defined.errand(self.name, scene.trial, "only ends if cancelled", 1)
            await asyncio.wait_for(child, self.seconds)
        scene.see(self, "timed out")


@dataclass
class DetachedChild(Construct):
    weight, is_leaf = 0.3, True
    generate = Signals.generate

    async def run(self, scene):
        data = {"label": self.name, "trial": scene.trial, "job": "works", "below": 0}
        scene.see(self, "started", scene.ctx.start_child(defined.errand, data, True).run_id)

    async def check(self, caller):
        for run_id in caller.witness.saw(self, "started"):
            child = await caller.client.get_workflow_status(run_id.strip("'"))
            if child.status != "SUCCESS":
                caller.witness.fault(f"{self.name} is {child.status}")


@dataclass
class Saga(Construct):
    body: Construct
    last_failures: int
    undo_failures: int

    @staticmethod
    def generate(g, depth):
        return g.any(depth), g.choice([0, 1, 1]), g.choice([0, 1])

    async def run(self, scene):
        scene.see(self, "entering")
        async with scene.ctx.saga() as saga:
            effect = (await defined.work(self.name, scene.trial, 0, 0)).effect
            undo = defined.work.options(retry_policy=retries(0))
            saga.on_failure(undo, undo_label(effect), scene.trial, 0, self.undo_failures)
            try:
                await scene.play(self.body)
                await defined.work(f"{self.name}-last", scene.trial, 0, self.last_failures)
            except (Exception, asyncio.CancelledError):
                scene.see(self, "undoing", effect)
                raise
        scene.see(self, "counts on", effect)

    async def check(self, caller):
        for effect in caller.witness.saw(self, "undoing"):
            if not (caller.witness.is_undone(effect.strip("'")) or caller.was_cancelled_in_repair):
                caller.witness.fault(f"the run has finished, and {effect} is not undone")


@dataclass
class Stream(Construct):
    failures: int
    weight, is_leaf = 0.5, True

    @staticmethod
    def generate(g, depth):
        return (g.randint(0, 1),)

    async def run(self, scene):
        call = defined.narrate.options(retry_policy=retries(1))
        key, _ = await call(self.name, scene.trial, self.failures)
        scene.see(self, "narrated", key)

    async def serve(self, caller):
        """A reader that follows the run from its start."""
        run_id, shown, cursor = caller.run_id, [], None
        while True:
            async for item in caller.client.stream_workflow(run_id, cursor):
                cursor = item.cursor
                if item.abandoned:
                    shown = [each for each in shown if each.step_id != item.step_id]
                elif any(each.value == item.value for each in shown):
                    caller.witness.fault(f"a reader was shown {item} twice")
                else:
                    shown.append(item)
            await asyncio.sleep(0.01)

    async def check(self, caller):
        items = caller.client.stream_workflow(caller.run_id)
        tokens = Counter([item.value.split()[0] async for item in items if not item.abandoned])
        for key in () if caller.witness.is_forked else caller.witness.saw(self, "narrated"):
            if tokens[key.strip("'")] != TOKENS:
                caller.witness.fault(f"{self.name} left {tokens} in the stream")


@dataclass
class Marks(Construct):
    """What leaves a note in the journal and makes no call."""

    weight, is_leaf = 0.5, True
    generate = Signals.generate

    async def run(self, scene):
        scene.ctx.set_searchable(**{self.name: scene.ctx.run_id})
        is_patched = scene.ctx.patched(self.name)
        scene.see(self, "marked", is_patched)
        if not is_patched:
            scene.witness.fault(f"{self.name} sent a new run the old way")

    async def check(self, caller):
        if caller.witness.saw(self, "marked") and not caller.witness.is_forked:
            found = await caller.client.list_workflows(search={self.name: caller.run_id})
            if [run.run_id for run in found] != [caller.run_id]:
                caller.witness.fault(f"a search for {self.name} found {found}")


@dataclass
class AtMostOnce(Construct):
    is_reconciled: bool
    weight, is_leaf = 0.5, True

    @staticmethod
    def generate(g, depth):
        return (g.random() < 0.5,)

    async def run(self, scene):
        try:
            await defined.once(self.name, scene.trial)
        except OutcomeUnknown as error:
            scene.see(self, "failed", error.idempotency_key)
            if not self.is_reconciled:
                raise


# Each program has one of these, so that a few seeds cover them all.
IN_TURN = [
    Signals,
    Saga,
    Child,
    AtMostOnce,
    Stream,
    Update,
    Approval,
    Saga,
    GivenUpChild,
    Child,
    DetachedChild,
    Marks,
]
