"""A window on a run's stream: its steps' logs, and what it has emitted."""

import re
from dataclasses import dataclass, field

from perdure.model import codec
from perdure.model.masking import Metadata
from perdure.model.records import Chunk
from perdure.store.interface import ClientStore

_WINDOW = 2048
_LONGEST_BLOCK = 200_000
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
        text = secrets.scrub(_TERMINAL_CODES.sub("", "".join(self.pieces)))
        return text if len(text) <= _LONGEST_BLOCK else f"…{text[-_LONGEST_BLOCK:]}"


async def read_output(
    store: ClientStore, run_id: str, names: dict[int, str], page: int
) -> tuple[list[Block], bool]:
    """Page 1 is the latest. Also whether there is an earlier one."""
    head = await store.read_stream(run_id, 2**61)
    end = max((head.end if head else 0) - (page - 1) * _WINDOW, 0)
    first, chunks = max(end - _WINDOW, 0), list[Chunk]()
    while first + len(chunks) < end:
        if not (read := await store.read_stream(run_id, first + len(chunks))) or not read.chunks:
            break
        chunks += read.chunks
    voided = await store.voided(run_id, first)
    blocks: dict[object, Block] = {}
    for seq, chunk in enumerate(chunks[: end - first], first + 1):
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
    return list(blocks.values()), first > 0
