"""Journal entries without their run's secrets, for those who may see a run but do not run it."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec
from msgspec import Raw, Struct

from perdure.model import codec
from perdure.model.journal import Answered, Created, Ended, Entry, decode_entries, encode_entries
from perdure.model.masking import MASK, Metadata, WithHidden
from perdure.model.status import Status

_SECRET = b'{"$":"secret"'
# Fields that may quote a value. Names, ids and digests must stay as they are.
_TEXTS = {"message", "traceback", "summary", "preview", "reason", "error", "key"}
_INDEXED = {"searchable", "values"}


def mask_start(created: Created, metadata: Metadata) -> None:
    created.metadata, created.hidden = Raw(codec.dump(metadata.masked())), ()
    if created.masked:
        data = msgspec.json.decode(created.input)
        masked = {key: MASK for key in created.masked if key in data}
        created.input = Raw(msgspec.json.encode(data | masked))


def redact(journal: bytes, metadata: Metadata, *, keep_answers: bool = False) -> bytes:
    """`keep_answers` is for a caller that is owed what the run and its updates return."""
    if not metadata:
        return journal
    return encode_entries([_entry(e, metadata, keep_answers) for e in decode_entries(journal)])


def redact_value(stored: bytes | Raw, metadata: Metadata) -> bytes:
    return msgspec.json.encode(_json(msgspec.json.decode(stored), metadata))


def with_secrets(metadata: Metadata, journal: bytes) -> Metadata:
    """Also hides what the journal holds in secret types, such as pydantic's `SecretStr`."""
    if _SECRET not in journal:
        return metadata
    stored = set(_secrets(msgspec.json.Decoder().decode_lines(journal)))
    return WithHidden(metadata, [*metadata.hidden, *map(codec.load, stored)])


def _secrets(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value.get("$") == "secret":
        yield msgspec.json.encode(value["v"])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _secrets(item)


def _entry(entry: Entry, metadata: Metadata, keep_answers: bool) -> Entry:
    scrubbed = _struct(entry, metadata)
    if type(scrubbed) is Created:
        mask_start(scrubbed, metadata)
    elif keep_answers and type(entry) is Answered:
        scrubbed.value = entry.value
    elif keep_answers and type(entry) is Ended and entry.status is Status.SUCCESS:
        # As a status shows it on the database.
        scrubbed.value = Raw(redact_value(entry.value, WithHidden({}, metadata.hidden)))
    return cast(Entry, scrubbed)


def _struct(value: Struct, metadata: Metadata) -> Any:
    changes: dict[str, Any] = {}
    for name in value.__struct_fields__:
        field = getattr(value, name)
        if isinstance(field, Raw):
            changes[name] = Raw(redact_value(field, metadata))
        elif isinstance(field, Struct):
            changes[name] = _struct(field, metadata)
        elif field and name in _TEXTS:
            changes[name] = metadata.scrub(field)
        elif field and name in _INDEXED:
            changes[name] = _json(field, metadata)
    return msgspec.structs.replace(value, **changes)


def _json(value: Any, metadata: Metadata) -> Any:
    if isinstance(value, list):
        return [_json(item, metadata) for item in value]
    if isinstance(value, dict):
        if value.get("$") == "secret" and metadata.hidden:
            return value | {"v": MASK}
        scrubbed = {
            k if "$" in value else metadata.scrub(k): v
            if k in ("$", "class")
            else _json(v, metadata)
            for k, v in value.items()
        }
        # A tagged scalar would no longer parse.
        is_broken = "$" in value and "class" not in value and isinstance(value["v"], str)
        return MASK if is_broken and scrubbed != value else scrubbed
    return metadata.scrub(value) if isinstance(value, str) else metadata.without_hidden(value)
