"""Reads for the dashboard. Each looks at a bounded number of rows, however long the history is."""

from typing import NamedTuple

from perdure.model.records import RunFilter, RunRecord
from perdure.model.status import Status
from perdure.store.sql.dialect import Session
from perdure.store.sql.schema import search_term
from perdure.store.sql.transactions import Transactions

_SCAN_FOR_ONE_FILTER = 500
_SCAN_FOR_SEVERAL = 3000


class Place(NamedTuple):
    """A position in the history, which is ordered by it."""

    created_at: int
    run_id: str


class Glimpse(NamedTuple):
    # None for a run that is only a step of another.
    name: str | None
    status: str
    created_at: int
    started_at: int | None
    finished_at: int | None


class Survey(Transactions):
    async def latest_runs(self, since: int, most: int) -> list[Glimpse]:
        sql = (
            f"SELECT {', '.join(Glimpse._fields)} FROM perdure_runs {{by[created_at]}} "
            "WHERE created_at >= ? ORDER BY created_at DESC LIMIT ?"
        )
        rows = await self._read(lambda session: session.fetch(sql, since, most))
        return [Glimpse(*row) for row in rows]

    async def count_runs(self, status: Status, most: int) -> tuple[int, bool]:
        """How many were found among `most` rows, and whether there may be more."""
        sql = (
            "SELECT COUNT(name), COUNT(*) FROM (SELECT name FROM perdure_runs {by[status]} "
            "WHERE status = ? ORDER BY created_at DESC LIMIT ?) r"
        )
        ((listed, seen),) = await self._read(lambda session: session.fetch(sql, str(status), most))
        return listed, seen == most

    async def first_in_line(self) -> list[RunRecord]:
        """For each lane with work that is due, the run that has waited longest."""
        keyed = "(SELECT t.id FROM perdure_turns t WHERE t.lane = l.id ORDER BY served_at LIMIT 1)"
        lines = " UNION ALL ".join(
            f"SELECT {ready} AS line FROM perdure_lanes l"
            for ready in ("id", "-id", "id - 1", keyed)
        )
        sql = (
            "SELECT (SELECT id FROM perdure_runs {by[ready]} WHERE ready = q.line "
            f"ORDER BY due_at LIMIT 1) FROM ({lines}) q"
        )

        async def read(session: Session) -> list[RunRecord]:
            rows = await session.fetch(sql)
            runs = await self._lanes.newest_first(session, [row[0] for row in rows if row[0]])
            # Not tested in SQL, where MariaDB would go through every run that is not yet due.
            return [run for run in runs if run.due_at is not None and run.due_at <= self.now()]

        return await self._read(read)

    async def loads(self) -> dict[str, int]:
        """How many runs each worker holds."""
        sql = (
            "SELECT w.id, (SELECT COUNT(*) FROM perdure_runs {by[owner]} WHERE owner = w.id) "
            "FROM perdure_workers w"
        )
        return {row[0]: row[1] for row in await self._read(lambda session: session.fetch(sql))}

    async def find_runs(
        self, wanted: RunFilter, since: int, before: Place
    ) -> tuple[list[RunRecord], Place | None]:
        """A page, which may be short, and where to go on if the search has not reached `since`.

        No index serves several filters at once, so this follows that of the rarest for a while.
        """
        tests, values = ["r.name IS NOT NULL"], list[object]()
        # Each is an id's column, the rows to go through, and the value that picks them.
        indexes: list[tuple[str, str, object]] = []
        for column in "status", "name", "schedule":
            if (value := getattr(wanted, column)) is not None:
                source = f"perdure_runs {{by[{column}]}} WHERE {column} = ?"
                indexes.append(("id", source, str(value)))
                tests.append(f"r.{column} = ?")
                values.append(str(value))
        for name, value in wanted.search.items():
            term = search_term(name, value)
            indexes.append(("run_id", "perdure_search WHERE term = ?", term))
            tests.append("(SELECT term FROM perdure_search WHERE run_id = r.id AND name = ?) = ?")
            values += [name, term]
        indexes = indexes or [("id", "perdure_runs {by[created_at]} WHERE created_at >= ?", since)]
        reach = _SCAN_FOR_SEVERAL if len(indexes) > 1 else _SCAN_FOR_ONE_FILTER

        async def read(session: Session) -> tuple[list[RunRecord], Place | None]:
            scans = []
            for key, source, given in indexes:
                scan = (
                    f"SELECT {key} AS id, created_at FROM {source} AND created_at BETWEEN ? AND ? "
                    f"AND (created_at < ? OR {key} < ?) ORDER BY created_at DESC, {key} DESC LIMIT"
                )
                bound = [given, since, before.created_at, *before]
                last = await session.fetch(f"{scan} 1 OFFSET {reach - 1}", *bound)
                scans.append(([Place(row[1], row[0]) for row in last], f"{scan} {reach}", bound))
            edge, scan, bound = min(scans, key=lambda each: each[0])
            rows = await session.fetch(
                f"SELECT d.id FROM ({scan}) d WHERE (SELECT 1 FROM perdure_runs r WHERE "
                f"r.id = d.id AND {' AND '.join(tests)}) = 1 "
                "ORDER BY d.created_at DESC, d.id DESC LIMIT ?",
                *(*bound, *values, wanted.limit + 1),
            )
            runs = await self._lanes.newest_first(session, [row[0] for row in rows[: wanted.limit]])
            if runs and len(rows) > wanted.limit:
                return runs, Place(runs[-1].created_at, runs[-1].run_id)
            return runs, next(iter(edge), None)

        return await self._read(read)
