"""Journal entries without their run's secrets, for those who may see a run but do not run it."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from perdure.model import codec
from perdure.model.journal import Created, Entry, decode_entries, encode_entries
from perdure.model.masking import MASK, Metadata


def mask_start(created: Created, metadata: Metadata) -> None:
    created.metadata, created.hidden = Raw(codec.dump(metadata.masked())), ()
    if created.masked:
        data = msgspec.json.decode(created.input)
        masked = {key: MASK for key in created.masked if key in data}
        created.input = Raw(msgspec.json.encode(data | masked))


def redact(journal: bytes, metadata: Metadata) -> bytes:
    if not metadata:
        return journal
    return encode_entries([_entry(entry, metadata) for entry in decode_entries(journal)])


def _entry(entry: Entry, metadata: Metadata) -> Entry:
    scrubbed: Entry = _struct(entry, metadata)
    if type(scrubbed) is Created:
        mask_start(scrubbed, metadata)
    return scrubbed


def _struct(value: Struct, metadata: Metadata) -> Any:
    changes: dict[str, Any] = {}
    for name in value.__struct_fields__:
        field = getattr(value, name)
        if isinstance(field, Raw):
            changes[name] = Raw(msgspec.json.encode(_json(msgspec.json.decode(field), metadata)))
        elif isinstance(field, Struct):
            changes[name] = _struct(field, metadata)
        elif name in ("message", "traceback"):  # all other text was scrubbed as it was written
            changes[name] = metadata.scrub(field)
    return msgspec.structs.replace(value, **changes)


def _json(value: Any, metadata: Metadata) -> Any:
    if isinstance(value, list):
        return [_json(item, metadata) for item in value]
    if isinstance(value, dict):
        scrubbed = {k: v if k in ("$", "class") else _json(v, metadata) for k, v in value.items()}
        # A tagged scalar would no longer parse.
        is_broken = "$" in value and "class" not in value and isinstance(value["v"], str)
        return MASK if is_broken and scrubbed != value else scrubbed
    return metadata.scrub(value) if isinstance(value, str) else metadata.without_hidden(value)
