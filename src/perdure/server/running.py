"""Runs the server on a port until SIGINT or SIGTERM."""

import logging
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from perdure.client.client import Client
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.keys import Role
from perdure.server.access import is_loopback

log = logging.getLogger("perdure")


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        app: FastAPI = self.config.app  # type: ignore[assignment]
        if app.state.newsroom is not None:
            app.state.newsroom.close()  # so that long polls do not hold the stop up
        await super().shutdown(sockets)


async def serve(app: FastAPI, host: str, port: int, show_key: Callable[[str], None]) -> None:
    """On an address that others can reach, the first start makes an admin key and shows it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise PerdureError(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client: Client = app.state.client
        async with client:
            keys = await client.list_keys()
            if not is_loopback(host) and not any(
                k.role is Role.ADMIN and not k.revoked_at for k in keys
            ):
                try:
                    show_key(await client.create_key("admin", Role.ADMIN))
                except InvalidInput:
                    log.warning('a key named "admin" exists already, so none was made')
            # Forwarded headers are not believed: they are what marks a request as not local.
            config = uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=2,
            )
            log.info("serving on http://%s:%d", host, listener.getsockname()[1])
            await _Server(config).serve([listener])
