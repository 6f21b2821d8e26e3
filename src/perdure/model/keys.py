"""API keys. Only a key's hash is ever stored."""

from enum import StrEnum
from hashlib import sha256

from msgspec import Struct

from perdure.model.errors import InvalidInput


class Role(StrEnum):
    ADMIN = "admin"
    CLIENT = "client"
    WORKER = "worker"
    VIEWER = "viewer"

    @classmethod
    def _missing_(cls, value: object) -> "Role":
        if (name := str(value).strip().upper()) in cls.__members__:
            return cls[name]
        raise InvalidInput(f"{value!r:.60} is not a role; use one of {', '.join(cls)}")


class KeyRecord(Struct):
    name: str
    role: Role
    # The queues that a worker's key is limited to.
    queues: list[str] | None
    hash: str
    created_at: int
    revoked_at: int | None = None

    @property
    def tag(self) -> str:
        """Ends the id of every worker that uses the key, so that no other key can act as it."""
        return sha256(self.hash.encode()).hexdigest()[:16]


def new_secret() -> str:
    from secrets import token_urlsafe

    return f"pdk_{token_urlsafe(32)}"


def hash_of(secret: str) -> str:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return sha256(secret.encode(errors="replace")).hexdigest()
