"""`python -m benchmarks.call ENGINE WORKLOAD URL SIZE` takes one measurement, as for a profile."""

import asyncio
import inspect
import sys
from importlib import import_module

if __name__ == "__main__":
    engine, function, url, *sizes = sys.argv[1:]
    figure = getattr(import_module(f"benchmarks.engines.{engine}"), function)(url, *map(int, sizes))
    print(asyncio.run(figure) if inspect.iscoroutine(figure) else figure)
