"""Runs the server on a port."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from perdure.client.client import Client
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.keys import Role
from perdure.server.access import is_loopback

__all__ = ["is_loopback", "listening", "serve"]

log = logging.getLogger("perdure")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again, and end the process before the worker drains."""
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        raise PerdureError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def listening(app: FastAPI, host: str, port: int) -> AsyncIterator[str]:
    """Serves for as long as the block lasts, and gives the URL."""
    config = uvicorn.Config(
        app,
        lifespan="off",  # it runs below, so that a failure to start is an ordinary error
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # they are not believed, but mark a request as not local
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    server, address = _Server(config), f"[{host}]" if ":" in host else host
    with _listen(host, port) as listener:
        async with app.router.lifespan_context(app):
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield f"http://{address}:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                app.state.stopping.set()
                if app.state.newsroom is not None:
                    app.state.newsroom.close()  # so that long polls do not hold the stop up
                await serving


async def serve(app: FastAPI, host: str, port: int, show_key: Callable[[str], None]) -> None:
    """Until SIGINT or SIGTERM. A second signal cuts the worker's drain short.

    On an address that others can reach, the first start makes an admin key and shows it.
    """
    loop, task, stop = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
    assert task is not None

    def on_signal(*_: object) -> None:
        loop.call_soon_threadsafe(task.cancel if stop.is_set() else stop.set)

    previous = {each: signal.signal(each, on_signal) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(asyncio.CancelledError):
            async with listening(app, host, port) as url:
                if not is_loopback(host):
                    await _make_first_key(app.state.client, show_key)
                log.info("serving on %s", url)
                await stop.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


async def _make_first_key(client: Client, show_key: Callable[[str], None]) -> None:
    if not any(key.role is Role.ADMIN and not key.revoked_at for key in await client.list_keys()):
        try:
            show_key(await client.create_key("admin", Role.ADMIN))
        except InvalidInput:
            log.warning('a key named "admin" exists already, so none was made')
