"""The steps of pipelines/sales.yaml. Each can be repeated, as it is after a crash."""

import csv
import json
import os
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

WORK = Path("out", os.environ["PERDURE_RUN_ID"])


def extract(source: str) -> None:
    with open(source, newline="", encoding="utf-8-sig") as file:
        orders = list(csv.DictReader(file))
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / "orders.json").write_text(json.dumps(orders))
    with open(os.environ["PERDURE_OUTPUT"], "a") as outputs:
        print(f"orders={len(orders)}", file=outputs)


def transform() -> None:
    totals = Counter[str]()
    for order in json.loads((WORK / "orders.json").read_text()):
        totals[order["region"]] += int(order["cents"])
    (WORK / "totals.json").write_text(json.dumps(totals))


def load() -> None:
    totals = json.loads((WORK / "totals.json").read_text())
    with closing(sqlite3.connect("out/sales.db")) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS sales (region PRIMARY KEY, cents)")
        database.execute("DELETE FROM sales")
        database.executemany("INSERT INTO sales VALUES (?, ?)", totals.items())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["extract", source]:
            extract(source)
        case ["transform"]:
            transform()
        case ["load"]:
            load()
        case _:
            sys.exit("usage: sales.py extract FILE | transform | load")
