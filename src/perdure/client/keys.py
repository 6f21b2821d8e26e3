"""The client's calls for API keys."""

from collections.abc import Iterable

from perdure.client.base import ClientBase
from perdure.model.errors import InvalidInput, KeyNotFound, did_you_mean
from perdure.model.keys import KeyRecord, Role, hash_of, new_secret
from perdure.model.limits import check_name
from perdure.model.times import to_datetime
from perdure.model.views import KeyInfo


class Keys(ClientBase):
    async def create_key(
        self, name: str, role: Role | str = Role.CLIENT, *, queues: Iterable[str] | None = None
    ) -> str:
        """Returns the key, which cannot be had again. A worker's key can be limited to `queues`."""
        store, secret, role = (await self._open()).store, new_secret(), Role(role)
        names = [queues] if isinstance(queues, str) else queues
        limited = None if names is None else [check_name("a queue", queue) for queue in names]
        if limited is not None and (role is not Role.WORKER or not limited):
            raise InvalidInput("only a worker's key can be limited, and to one queue or more")
        name = check_name("a key's name", name)
        await store.add_key(KeyRecord(name, role, limited, hash_of(secret), store.now()))
        return secret

    async def list_keys(self) -> list[KeyInfo]:
        return [
            KeyInfo(
                key.name,
                key.role,
                key.queues,
                to_datetime(key.created_at),
                None if key.revoked_at is None else to_datetime(key.revoked_at),
            )
            for key in await (await self._open()).store.keys()
        ]

    async def revoke_key(self, name: str) -> None:
        """Every server refuses it within a second."""
        names = {key.name for key in await self.list_keys()}
        if check_name("a key's name", name) not in names:
            raise KeyNotFound(f"no key is named {name!r}.{did_you_mean(name, names)}")
        await (await self._open()).store.revoke_key(name)
