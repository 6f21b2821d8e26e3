"""Opens a database without creating, migrating or otherwise changing it."""

import os
import sqlite3
from pathlib import Path
from typing import ClassVar

from perdure.store.sql.migrate import is_current
from perdure.store.sql.sqlite import Sqlite, SqliteSession, _Thread
from perdure.store.sql.store import SqlStore
from perdure.store.sql.transactions import dialect_of
from perdure.store.url import DatabaseUrl


class _ReadOnlySqlite(Sqlite):
    _shared: ClassVar[dict[tuple[int, str], Sqlite]] = {}

    def _session(self, thread: _Thread) -> SqliteSession:
        if thread not in self._sessions:
            # On closing, "rw" checkpoints a log that is there, and "ro" leaves a new one behind.
            mode = "ro" if os.path.exists(self._log) else "rw"
            uri = f"{Path(self.url.database).as_uri()}?mode={mode}"
            connection = sqlite3.connect(uri, timeout=5, isolation_level=None, uri=True)
            connection.execute("PRAGMA query_only=ON")
            self._sessions[thread] = SqliteSession(connection)
        return self._sessions[thread]


async def open_to_read(url: DatabaseUrl) -> SqlStore | None:
    """None if Perdure has stored nothing there."""
    is_file = url.dialect == "sqlite"
    if is_file and not os.path.exists(url.database):
        return None
    store, is_ready = (
        SqlStore(await (_ReadOnlySqlite if is_file else dialect_of(url)).open(url)),
        False,
    )
    try:
        is_ready = await store._read(is_current)
    finally:
        if not is_ready:
            await store.close()
    return store if is_ready else None
