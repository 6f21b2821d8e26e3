"""Hints through PostgreSQL's NOTIFY."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from perdure.model.records import News
from perdure.store.sql.dialect import Hints

log = logging.getLogger("perdure")

_CHANNEL = "perdure"
_CHECK_SECONDS = 15.0
_RETRY_SECONDS = 0.5


class Notices(Hints):
    """NOTIFY holds a cluster-wide lock until its commit, so it is sent outside the batches."""

    def __init__(self, dial: Callable[[], Awaitable[Any]], can_listen: bool) -> None:
        self._dial = dial
        self._can_listen = can_listen
        self._tell: Callable[[News], None] | None = None
        self._unsent: set[News] = set()
        self._stirred = asyncio.Event()
        self._finishing = False
        self._task: asyncio.Task[None] | None = None

    def listen(self, tell: Callable[[News], None]) -> None:
        if self._can_listen:
            self._tell = tell
            self._stir()

    def send(self, news: News) -> None:
        self._unsent.add(news)
        self._stir()

    def _stir(self) -> None:
        self._stirred.set()
        if self._task is None:
            self._task = asyncio.create_task(self._run(), context=Context())

    async def close(self) -> None:
        if self._task is not None:
            self._finishing = True
            self._stirred.set()
            await asyncio.wait([self._task], timeout=0.5)
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._unsent or not self._finishing:
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    connection = await self._dial()
                try:
                    await self._serve(connection)
                    await connection.close()
                finally:
                    connection.terminate()
            except Exception as error:
                log.debug("no notifications for now, so polling has to do: %r", error)
                self._unsent.clear()
                if not self._finishing:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, connection: Any) -> None:
        listening, own = False, connection.get_server_pid()
        connection.add_termination_listener(lambda _: self._stirred.set())

        def heard(_: object, sender: int, __: str, news: str) -> None:
            if sender != own and self._tell is not None:
                self._tell("work" if news == "work" else "stop")

        while True:
            self._stirred.clear()
            unsent, self._unsent = self._unsent, set()
            async with asyncio.timeout(_CHECK_SECONDS):
                if self._tell is not None and not listening:
                    await connection.add_listener(_CHANNEL, heard)
                    listening = True
                # With nothing to send, this checks that the connection is still there.
                notices = "; ".join(f"NOTIFY {_CHANNEL}, '{news}'" for news in unsent)
                await connection.execute(notices or "SELECT")
            if self._finishing and not self._unsent:
                return
            if unsent:
                await asyncio.sleep(self.GAP_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._stirred.wait()
