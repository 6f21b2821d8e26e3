"""A window on a run's stream: its steps' logs, and what it has emitted."""

import re
from collections import deque
from dataclasses import dataclass, field

from perdure.model import codec
from perdure.model.masking import Metadata
from perdure.model.writes import Chunk
from perdure.store.interface import ClientStore

_MOST_CHUNKS = 2048
_MOST_BYTES = 500_000
_CHUNKS_PER_READ = 256
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass
class Block:
    """One attempt's log, or one step's items."""

    title: str
    attempt: int | None
    at: int
    pieces: list[str] = field(default_factory=list)

    def text(self, secrets: Metadata) -> str:
        # Whole, since a secret may have been emitted in pieces.
        return secrets.scrub(_TERMINAL_CODES.sub("", "".join(self.pieces)))


async def _window(store: ClientStore, run_id: str, end: int) -> tuple[int, list[Chunk]]:
    """The chunks up to number `end` that fit a page, and how many come before them."""
    head = await store.read_stream(run_id, 2**61)
    last = head.end if head else 0
    first, size = min(end or last, last), 0
    chunks: deque[Chunk] = deque()
    while first and len(chunks) < _MOST_CHUNKS:
        after = max(first - _CHUNKS_PER_READ, 0)
        read = await store.read_stream(run_id, after)
        if not read or len(read.chunks) < first - after:  # it has just been pruned
            break
        for chunk in reversed(read.chunks[: first - after]):
            if (size := size + len(chunk.value or b"")) > _MOST_BYTES and chunks:
                return first, list(chunks)
            chunks.appendleft(chunk)
            first -= 1
    return first, list(chunks)


async def read_output(
    store: ClientStore, run_id: str, names: dict[int, str], end: int
) -> tuple[list[Block], int]:
    """Up to chunk number `end` or, with 0, the latest. Also the `end` of the page before."""
    first, chunks = await _window(store, run_id, end)
    voided = await store.voided(run_id, first)
    blocks: dict[object, Block] = {}
    for seq, chunk in enumerate(chunks, first + 1):
        if chunk.value is None:
            continue
        item = codec.stored_to_json(chunk.value)
        if type(item) is dict and item.keys() == {"log", "attempt", "text"}:
            block = Block(str(item["log"]), item["attempt"], chunk.at)
            key = block.title, str(block.attempt)
            blocks.setdefault(key, block).pieces.append(str(item["text"]))
        elif seq > voided.get(chunk.step, 0):
            # A step's strings are often a model's tokens, which read as one text.
            is_token = type(item) is str and chunk.step
            line = item if type(item) is str else codec.dump_plain(item).decode()
            block = Block(names.get(chunk.step, "workflow"), None, chunk.at)
            blocks.setdefault(chunk.step, block).pieces.append(line if is_token else f"{line}\n")
    return list(blocks.values()), first
