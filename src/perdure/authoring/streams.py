"""Output that a run emits as it goes."""

from typing import Any

from perdure.model import codec
from perdure.model.errors import UnstorableValue
from perdure.model.limits import MAX_CHUNK_BYTES


def dump_chunk(value: Any) -> bytes:
    data = codec.dump(value)
    if len(data) > MAX_CHUNK_BYTES:
        raise UnstorableValue(
            f"an emitted value can be {MAX_CHUNK_BYTES >> 20} MiB at most; split it"
        )
    return data
