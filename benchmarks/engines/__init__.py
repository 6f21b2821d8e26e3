"""One module per engine, loaded only by the process that measures it.

A module has a function `(url, size) -> figure`, sync or async, for each workload. It checks its
results and the durability of its connections. `serve(url)` is its worker process. An engine
with a store of its own gets an empty folder in place of the URL.
"""
