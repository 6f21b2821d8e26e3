"""Brings a database to this version's schema, once, however many processes start together."""

from perdure.model.errors import StoreError
from perdure.store.sql.dialect import Session
from perdure.store.sql.schema import SCHEMA, TABLES, VERSION


async def is_current(session: Session) -> bool:
    if not await session.has_table(SCHEMA.name):
        return False
    found = (await session.fetch(f"SELECT MAX(version) FROM {SCHEMA.name}"))[0][0] or 0
    if found > VERSION:
        raise StoreError(
            f"the database is from a newer Perdure (format {found}; this version reads up to "
            f"{VERSION}); upgrade Perdure to use it"
        )
    return bool(found == VERSION)


async def migrate(session: Session) -> None:
    await session.lock_schema()
    if not await is_current(session):
        for table in TABLES:
            await session.create(table)
        await session.insert(SCHEMA, [(VERSION,)])
