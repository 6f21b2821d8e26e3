"""Lanes: where runs wait to be claimed."""

from functools import lru_cache
from hashlib import sha256
from typing import Literal, TypeAlias

from msgspec import Struct

DEFAULT_QUEUE = "default"
# The queue of a step that is called by name: whichever one its activity declares.
DECLARED_QUEUE = ""
DefinitionKind: TypeAlias = Literal["workflow", "activity"]

# The bits of a lane's `flow`.
KEYED = 1  # its runs have keys, which take turns
BORROWS_QUEUE = 2  # children on their parent's queue, whose limits the parent already counts for
UNLIMITED = 4


class Lane(Struct, frozen=True, array_like=True):
    """Runs that the same workers can serve. They are claimed lane by lane, oldest first."""

    kind: DefinitionKind
    name: str
    version: str
    queue: str
    priority: int = 0
    flow: int = 0

    @property
    def scopes(self) -> tuple[str, ...]:
        """The names of the limits that would apply to it."""
        own = () if self.flow & UNLIMITED else (f"{self.kind} {self.name}",)
        shared = self.queue and not self.flow & (UNLIMITED | BORROWS_QUEUE)
        return (*own, queue_scope(self.queue)) if shared else own


def queue_scope(queue: str) -> str:
    return f"queue {queue}"


@lru_cache(maxsize=4096)
def lane_id(lane: Lane) -> int:
    key = "\n".join(
        [lane.kind, lane.name, lane.version, lane.queue, f"{lane.priority} {lane.flow}"]
    )
    return int.from_bytes(sha256(key.encode()).digest()[:8]) >> 2 | 1
