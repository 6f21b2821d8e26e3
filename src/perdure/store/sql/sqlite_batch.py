"""A whole batch of changes as one SQLite statement.

Python takes the interpreter's lock back after every statement, and must wait for the event loop
to give it up. One statement needs it only at its end, so the loop runs the next batch's workflow
code while this one is written. The statement inserts into a temporary view, whose trigger makes
the changes.
"""

import sqlite3
from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.store.sql.dialect import Change, Shape, Stale

ON_CONFLICT = {"insert": "FAIL", "insert if absent": "IGNORE", "insert or replace": "REPLACE"}
_to_json = msgspec.json.Encoder().encode


class Batch:
    def __init__(self, changes: Sequence[Change]) -> None:
        self.shapes = tuple([change.shape for change in changes])
        # JSON cannot hold bytes, so rows point into one blob.
        blobs, end = list[bytes](), 0
        self.values: list[Any] = []
        for change in changes:
            rows = change.rows
            if type(rows[0][-1]) is bytes:
                blobs += [row[-1] for row in rows]
                rows = [(*row[:-1], end + 1, (end := end + len(row[-1])) + 1) for row in rows]
            self.values.append(_to_json(rows).decode())
        self.values.append(b"".join(blobs))


class Batches:
    """The views of one connection, by the shape of the changes that each one makes."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._statements: dict[tuple[Shape, ...], str] = {}

    def prepare(self, batch: Batch) -> str:
        if batch.shapes not in self._statements:
            view = f"perdure_batch_{len(self._statements)}"
            columns = [*(f"c{i}" for i in range(len(batch.shapes))), "blobs"]
            steps = "".join(_step(f"NEW.c{i}", *shape) for i, shape in enumerate(batch.shapes))
            self._connection.executescript(
                f"DROP VIEW IF EXISTS temp.{view};"
                f"CREATE TEMP VIEW {view} AS SELECT {', '.join(f'0 AS {c}' for c in columns)};"
                f"CREATE TEMP TRIGGER {view}_apply INSTEAD OF INSERT ON {view} BEGIN {steps} END"
            )
            self._statements[batch.shapes] = (
                f"INSERT INTO {view} VALUES (?{', ?' * len(batch.shapes)})"
            )
        return self._statements[batch.shapes]

    def run(self, statement: str, batch: Batch) -> None:
        try:
            self._connection.execute(statement, batch.values)
        except sqlite3.IntegrityError:
            raise Stale from None


def _step(rows: str, verb: str, table: Any, names: tuple[str, ...]) -> str:
    values = [f"json_extract(v.value, '$[{i}]')" for i in range(len(names) + 1)]
    end = values.pop()
    if table.columns[names[-1]].type == "bytes":
        values[-1] = f"coalesce(substr(NEW.blobs, {values[-1]}, {end} - {values[-1]}), x'')"
    source = f"FROM json_each({rows}) AS v"
    if verb.startswith("insert"):
        # Not FAIL, which would keep the part of the statement that came before.
        insert = "INSERT" if verb == "insert" else f"INSERT OR {ON_CONFLICT[verb]}"
        return f"{insert} INTO {table.name} SELECT {', '.join(values)} {source};"
    if verb == "delete":
        keys = f"({', '.join(names)}) IN (SELECT {', '.join(values)} {source})"
        return f"DELETE FROM {table.name} WHERE {keys};"
    pairs = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
    tests = " AND ".join(f"{table.name}.{pair}" for pair in pairs[:2])
    return (
        f"UPDATE {table.name} SET {', '.join(pairs[2:])} {source} WHERE {tests};"
        f"SELECT RAISE(ROLLBACK, 'stale') WHERE changes() < json_array_length({rows});"
    )
