"""Values to stored JSON and back, with their exact types."""

from datetime import timedelta
from hashlib import sha256
from typing import Any

import msgspec

from perdure.model.errors import InvalidInput, UnreadableValue
from perdure.model.limits import MAX_PAYLOAD_BYTES
from perdure.model.masking import MASK
from perdure.model.packing import MAPPINGS, Packer, are_text, encode_sorted, encoded, too_large
from perdure.model.typed import fit
from perdure.model.unpacking import NESTED, Unpacker

# Values of these types are immutable and are JSON as they are.
SIMPLE = frozenset({int, str, bool, type(None)})
_TAG, _DOLLAR = b'{"$":', ord("$")
_MAPPING_TAGS = frozenset(MAPPINGS.values())
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def dump(value: Any) -> bytes:
    is_plain = type(value) in SIMPLE or (
        type(value) is dict  # most inputs
        and len(value) <= 8
        and "$" not in value
        and SIMPLE.issuperset(map(type, value.values()))
        and are_text(map(type, value))
    )
    return encoded(_encode, value if is_plain else Packer().pack(value))


def load(data: bytes | msgspec.Raw, hint: Any = Any, *, strict: bool = True) -> Any:
    """The stored value. `hint` finds classes that have moved or were renamed.

    Unless `strict`, an instance whose class is gone comes as plain data.
    """
    packed = _decode(data)
    if type(packed) in SIMPLE or not has_tags(bytes(data)):
        return packed
    unpacker = Unpacker(hint)
    value = unpacker.unpack(packed)
    if not unpacker.problem:
        return value
    if hint is not Any:
        try:
            return fit(value, hint, "value")
        except InvalidInput:
            pass
    if strict:
        raise UnreadableValue(f"a stored value cannot be rebuilt ({unpacker.problem})")
    return value


def canonical(value: Any, *, untagged: bool = False) -> bytes:
    """The same bytes for equal values, whatever the order of their sets and dicts.

    `untagged` promises that the value is JSON as it is, which saves a walk.
    """
    return encoded(encode_sorted, value if untagged else Packer(identity=True).pack(value))


def has_tags(data: bytes) -> bool:
    # One byte is found many times faster than several.
    return _DOLLAR in data and _TAG in data


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:24]


def to_json(value: Any, *, reveal: bool = False) -> Any:
    """A value as people and other languages read it: plain JSON, with secret types masked."""
    return _untag(Packer().pack(value), reveal)


def dump_plain(value: Any) -> bytes:
    """For output: of any size, and a little deeper, since it may hold many stored values."""
    return _encode(_untag(Packer(room=float("inf")).pack(value, depth=-10)))


def stored_to_json(data: bytes | msgspec.Raw, *, reveal: bool = False) -> Any:
    return _untag(_decode(data), reveal) if has_tags(bytes(data)) else _decode(data)


def _untag(packed: Any, reveal: bool = False) -> Any:
    if type(packed) is list:
        return [_untag(item, reveal) if type(item) in NESTED else item for item in packed]
    if type(packed) is not dict:
        return packed
    tag = packed.get("$")
    if tag is None:
        plain = packed.copy()
        for key, item in packed.items():
            if type(item) in NESTED:
                plain[key] = _untag(item, reveal)
        return plain
    inner = _untag(packed["v"], reveal)
    if tag in _MAPPING_TAGS:
        return {k if type(k) is str else _encode(k).decode(): item for k, item in inner}
    match tag:
        case "secret" if not reveal:
            return MASK
        case "datetime":
            return inner.partition("[")[0]
        case "timedelta":
            return msgspec.to_builtins(timedelta(*inner))
        case "error":
            return f"{packed['class'].rpartition(':')[2]}: {inner}"
    return inner


def parse_json(text: str | bytes, what: str) -> Any:
    """JSON from outside, within the limits."""
    if len(text) > MAX_PAYLOAD_BYTES:
        raise too_large()
    try:
        return _decode(text)
    except RecursionError:
        raise InvalidInput(f"{what} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise InvalidInput(f"{what} is not valid JSON: {reason}") from None
