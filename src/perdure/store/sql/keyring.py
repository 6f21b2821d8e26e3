"""Stored API keys."""

import msgspec

from perdure.model.errors import InvalidInput
from perdure.model.keys import KeyRecord
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.schema import KEYS, KeyringRow
from perdure.store.sql.transactions import Transactions


def _record(row: KeyringRow) -> KeyRecord:
    return msgspec.json.decode(row.record, type=KeyRecord)


class Keyring(Transactions):
    """A key that is in use has its name as its id, and a revoked one has its hash."""

    async def keys(self) -> list[KeyRecord]:
        rows = await self._read(lambda session: session.select(KEYS, ""))
        return sorted(map(_record, rows), key=lambda key: key.created_at)

    async def add_key(self, key: KeyRecord) -> None:
        async def add(ledger: Ledger) -> None:
            row = await ledger.find(KEYS, f"key {key.name}")
            if row is None:
                ledger.add(KEYS, f"key {key.name}", msgspec.json.encode(key).decode())
            elif _record(row).hash != key.hash:
                raise InvalidInput(
                    f"a key is named {key.name!r} already; revoke it or choose another name"
                )

        await self._in_ledger(add)

    async def revoke_key(self, name: str) -> None:
        async def revoke(ledger: Ledger) -> None:
            for row in await ledger.session.select(KEYS, "WHERE id = ? {lock}", f"key {name}"):
                key = _record(row)
                key.revoked_at = ledger.now
                ledger.remove(KEYS, row.id)
                ledger.put(KEYS, f"revoked {key.hash}", msgspec.json.encode(key).decode())

        await self._in_ledger(revoke)
