"""The workflow that interprets a program, and what its caller does to it."""

from dataclasses import dataclass, field
from functools import cache

from perdure import activity, update, workflow
from tests.crash import features
from tests.crash.programs import (
    Construct,
    Generator,
    Scene,
    Sequence,
    Step,
    defined,
    retries,
    work,
)


class Interpreter:
    def __init__(self):
        self.updates = []

    @update
    def note(self, name: str) -> str:
        self.updates.append(name)
        return name.upper()

    async def run(
        self, ctx, trial: str, earlier_updates: list[str] | None = None
    ) -> list[tuple[str, str, str, str]]:
        self.updates[:0] = earlier_updates or []
        scene = Scene(ctx, trial, self.updates)
        program = scene.witness.program
        if program.first_generation and earlier_updates is None:
            await scene.play(program.first_generation)
            ctx.continue_as_new({"trial": trial, "earlier_updates": self.updates})
        await scene.play(program.root)
        return scene.seen


@cache
def define():
    """On first use and not on import, so that the workers of other tests do not serve them."""
    defined.work, defined.narrate = activity(work), activity(features.narrate)
    defined.once = activity(at_most_once=True)(features.once)
    defined.errand = workflow(features.errand)
    defined.plain = workflow(name="generated")(type("Plain", (Interpreter,), {}))
    retried = workflow(name="generated with retries", retry_policy=retries(2))
    defined.retried = retried(type("Retried", (Interpreter,), {}))


@dataclass
class Program:
    seed: int
    root: Construct
    # It ends with `continue_as_new`, and the root follows.
    first_generation: Construct | None = None
    is_retried: bool = False
    starts_beside_worker: bool = False
    cancel_after_commits: int | None = None
    # Once it has stopped, it is resumed: from a step if it succeeded, and then perhaps in a fork.
    is_resumed: bool = False
    is_forked: bool = False
    constructs: list[Construct] = field(default_factory=list, repr=False)

    @classmethod
    def generate(cls, seed):
        define()
        g = Generator(seed)
        featured = g.make(features.IN_TURN[seed % len(features.IN_TURN)], 1)
        root = Sequence("Root", [featured, g.any(2), g.make(Step)])
        first = g.any(0) if seed % 5 == 0 else None
        cancel = g.randint(1, 6) if g.random() < 0.35 else None
        retried, beside, resumed, forked = (g.random() < odds for odds in (0.5, 0.5, 0.6, 0.5))
        return cls(seed, root, first, retried, beside, cancel, resumed, forked, g.made)

    @property
    def workflow(self):
        return defined.retried if self.is_retried else defined.plain
