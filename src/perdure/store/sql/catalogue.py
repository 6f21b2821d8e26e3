"""Stored specs, by name and version."""

import msgspec

from perdure.model.errors import InvalidInput
from perdure.model.records import DefinitionInfo, SpecRecord
from perdure.store.sql.dialect import Session
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.schema import DEFINITIONS, SPECS
from perdure.store.sql.transactions import Transactions

MAX_SPEC_BYTES = 7 * 1024 * 1024  # escaped, it still fits MariaDB's packets

_WAITS = "EXISTS (SELECT 1 FROM perdure_runs {by[ready]} WHERE ready = %s)"
_IN_USE = (
    "SELECT name, version, from_file, 1 FROM perdure_specs WHERE deployed IS NOT NULL "
    "UNION ALL SELECT s.name, s.version, s.from_file, 0 FROM perdure_specs s "
    "JOIN perdure_lanes l ON l.name = s.name AND l.version = s.version WHERE s.deployed IS NULL "
    f"AND ({' OR '.join(_WAITS % ready for ready in ('l.id', '-l.id', 'l.id - 1'))} "
    "OR EXISTS (SELECT 1 FROM perdure_turns WHERE lane = l.id))"
)


class Catalogue(Transactions):
    async def put_spec(self, spec: SpecRecord, info: DefinitionInfo) -> None:
        if len(spec.body.encode()) > MAX_SPEC_BYTES:
            raise InvalidInput(
                f"{spec.name} is larger than the limit of {MAX_SPEC_BYTES >> 20} MiB"
            )

        text = msgspec.json.encode(info).decode()

        async def keep(ledger: Ledger) -> None:
            # A file that is only tried out sorts before all that workers serve under its name.
            at, key = ledger.now // 1000, (spec.name, spec.version)
            row = *key, int(spec.from_file), int(spec.trusted), None, at, spec.body
            await ledger.session.insert(SPECS, [row], if_absent=True)
            described = spec.name, info.kind, spec.version, at, text
            await ledger.session.insert(DEFINITIONS, [described], if_absent=True)

        async def put(ledger: Ledger) -> None:
            sql = "UPDATE perdure_specs SET deployed = NULL WHERE deployed = ?"
            await ledger.session.execute(sql, spec.name)
            deployed, key = None if spec.from_file else spec.name, (spec.name, spec.version)
            trusted = spec.trusted or getattr(await ledger.find(SPECS, *key), "trusted", False)
            ledger.put(
                SPECS, *key, int(spec.from_file), int(trusted), deployed, ledger.now, spec.body
            )
            # Also a version that was stored before is now the one that a start by name gets.
            ledger.put(DEFINITIONS, spec.name, info.kind, spec.version, ledger.now, text)

        await self._in_ledger(keep if spec.from_file and not spec.is_latest else put)

    async def get_spec(self, name: str, version: str | None) -> SpecRecord | None:
        async def read(session: Session) -> SpecRecord | None:
            which, values = ("", ()) if version is None else (" AND version = ?", (version,))
            sql = (
                f"SELECT version, from_file, body, trusted FROM perdure_specs WHERE name = ?{which}"
            )
            for found in await session.fetch(
                f"{sql} ORDER BY stored_at DESC LIMIT 1", name, *values
            ):
                return SpecRecord(
                    name, found[0], bool(found[1]), body=found[2], trusted=bool(found[3])
                )
            return None

        return await self._read(read)

    async def specs_in_use(self) -> list[SpecRecord]:
        rows = await self._read(lambda session: session.fetch(_IN_USE))
        return [SpecRecord(row[0], row[1], bool(row[2]), bool(row[3])) for row in rows]
