"""The time of a store on another machine."""

import time


def _local() -> int:
    return time.monotonic_ns() // 1000


class Clock:
    """Kept between readings by a local clock that cannot jump."""

    def __init__(self) -> None:
        self._offset = time.time_ns() // 1000 - _local()
        self.read_at = 0.0

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._offset

    def set(self, theirs: int, asked_at: float) -> None:
        """`theirs` was read since `asked_at`, so a slow answer moves it no more than it must."""
        earliest, latest = theirs - _local(), theirs - round(asked_at * 1_000_000)
        self._offset = min(max(self._offset, earliest), latest)
        self.read_at = time.monotonic()
