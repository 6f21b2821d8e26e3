"""The server as an ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from perdure.client.client import Client
from perdure.model.extras import needs_extra
from perdure.observing.metrics import Metrics
from perdure.server import docs, metrics, remote, rest, rest_admin, rest_registry, tasks, ui
from perdure.server.access import Doorkeeper
from perdure.server.routing import KeepSlashes, components, handle_errors
from perdure.store.url import default_database

if TYPE_CHECKING:
    from perdure.worker.worker import Worker

ROUTES = [
    rest_registry.routes,
    rest.routes,
    rest_admin.routes,
    tasks.routes,
    remote.routes,
    metrics.routes,
    docs.routes,
    *ui.ROUTES,
]


def create_app(
    database_url: str | None = None,
    *,
    worker: "Worker | None" = None,
    kafka: str | None = None,
    trust_local: bool = False,
) -> FastAPI:
    """Run it, or mount it in another application. A `worker` runs for as long as it does.

    All data and actions need a key. With `trust_local`, a user of this machine needs none until
    an admin key exists: choose that only where it listens on loopback alone.
    """
    client = Client(database_url or default_database())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.newsroom, app.state.stopping = None, asyncio.Event()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(client)
            await stack.enter_async_context(app.state.metrics.watching(await client._open()))
            if (bridge := app.state.bridge) is not None:
                await bridge.start(await client._open(), app.state.doorkeeper)
                stack.push_async_callback(bridge.close)
            if worker is not None:
                stack.push_async_callback(worker.stop)  # waits out a drain that was cut short
                await stack.enter_async_context(worker)
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.client, app.state.doorkeeper = client, Doorkeeper(trust_local)
    app.state.newsroom = app.state.bridge = None
    app.state.stopping = asyncio.Event()
    app.state.metrics = Metrics() if worker is None else worker._need_metrics()
    if kafka:
        with needs_extra("kafka"):
            from perdure.server.bridge import Bridge

        app.state.bridge = Bridge(kafka)
    for routes in ROUTES:
        app.router.routes += routes.router.routes  # one flat list is the quickest to match
    app.add_middleware(KeepSlashes)
    handle_errors(app)

    @cache
    def openapi() -> dict[str, Any]:
        schema = get_openapi(title="Perdure", version="1", routes=app.routes)
        return schema | {"components": components(ROUTES)}

    app.openapi = openapi  # type: ignore[method-assign]
    return app
