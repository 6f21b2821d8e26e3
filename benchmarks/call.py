"""`python -m benchmarks.call ENGINE WORKLOAD URL SIZE` takes one measurement, as for a profile."""

import asyncio
import inspect
import json
import sys
from importlib import import_module

if __name__ == "__main__":
    name, function, url, *sizes = sys.argv[1:]
    module = import_module(name if "." in name else f"benchmarks.engines.{name}")
    found = getattr(module, function)(url, *map(int, sizes))
    print(json.dumps(asyncio.run(found) if inspect.iscoroutine(found) else found))
