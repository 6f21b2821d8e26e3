"""What pruning and metrics exchange with a store."""

from msgspec import Struct

from perdure.model.status import Status


class Bookmark(Struct, frozen=True):
    """How far a pruning has come: the stage, and the last row that it has looked at there."""

    stage: int = 0
    at: int = -1
    id: str = ""


class Swept(Struct):
    """One batch of a pruning. After the last there is no `next`."""

    next: Bookmark | None
    run_ids: list[str] = []
    skips: int = 0


class Pruned(Struct):
    """What was deleted or, in a dry run, would be. Children count as runs."""

    runs: int = 0
    skipped_ticks: int = 0


class QueueLoad(Struct):
    """The runs of a queue that are due, and that no worker has taken."""

    queue: str
    depth: int
    oldest_due_at: int


class Census(Struct):
    at: int
    queues: list[QueueLoad]
    unfinished: dict[Status, int]
    workers: int
