"""A run's random numbers."""

from collections.abc import Callable
from random import Random


class Draws(Random):
    """Starts afresh whenever its seed changes, which is in every turn.

    So what one branch draws does not depend on the turns of another, which a rewind may leave out.
    """

    def __init__(self, current_seed: Callable[[], str]) -> None:
        super().__init__(0)
        self._current_seed = current_seed
        self._seeded_with = ""

    def random(self) -> float:
        self._keep_up()
        return super().random()

    def getrandbits(self, k: int, /) -> int:
        self._keep_up()
        return super().getrandbits(k)

    def _keep_up(self) -> None:
        if (seed := self._current_seed()) != self._seeded_with:
            self._seeded_with = seed
            self.seed(seed)
