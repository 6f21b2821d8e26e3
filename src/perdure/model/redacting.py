"""Journal entries without their run's secrets, for those who may see a run but do not run it."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec
from msgspec import Raw, Struct

from perdure.model import codec
from perdure.model.journal import Answered, Created, Ended, Entry, decode_entries, encode_entries
from perdure.model.masking import MASK, Metadata, WithHidden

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
    """`keep_answers` is for a caller that is owed what its updates return."""
    if not metadata:
        return journal
    return encode_entries([_entry(e, metadata, keep_answers) for e in decode_entries(journal)])


def redact_value(stored: bytes | Raw, metadata: Metadata) -> bytes:
    if not metadata:
        return bytes(stored)
    return msgspec.json.encode(metadata.without_hidden(msgspec.json.decode(stored)))


def mask_end(ended: Ended, metadata: Metadata) -> str:
    """Adds the failure as it may be shown, and returns its summary. A parent gets it whole."""
    assert ended.failure is not None
    failure = ended.failure
    if metadata and (masked := redact_value(failure.shown, metadata)) != bytes(failure.data):
        ended.failure = msgspec.structs.replace(failure, masked=Raw(masked))
    ended.summary = metadata.scrub(failure.summary)
    return ended.summary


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
            changes[name] = metadata.without_hidden(field)
    return msgspec.structs.replace(value, **changes)
