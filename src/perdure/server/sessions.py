"""What a browser keeps of a sign-in: its key, sealed, so that the cookie is no key and expires.

The seal comes from the key's stored hash, so every server on the database can open it and nothing
more is stored. A signature by that hash would not do: whoever reads the database could forge one.
"""

from hashlib import shake_256

from perdure.model.keys import KeyRecord, hash_of
from perdure.model.times import SECOND

SESSION_SECONDS = 30 * 86_400


class Session(str):
    """A cookie's value: the key's tag, when it ends, and the sealed key."""

    @classmethod
    def begin(cls, key: KeyRecord, secret: str, now: int) -> "Session":
        end = now + SESSION_SECONDS * SECOND
        return cls(f"{key.tag}.{end}.{_toggle_seal(secret.encode(), key, end).hex()}")

    @property
    def tag(self) -> str:
        return self.partition(".")[0]

    def proves(self, key: KeyRecord, now: int) -> bool:
        """A change to any part, such as a later end, opens to something that is not the key."""
        try:
            _, end, sealed = self.split(".")
            secret = _toggle_seal(bytes.fromhex(sealed), key, int(end)).decode()
        except ValueError:
            return False
        return now < int(end) and hash_of(secret) == key.hash


def _toggle_seal(data: bytes, key: KeyRecord, end: int) -> bytes:
    pad = shake_256(f"session {key.hash} {end}".encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
