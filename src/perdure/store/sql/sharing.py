"""Reads by key that callers share, as they share commits."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context
from itertools import islice
from typing import Generic, TypeVar

from perdure.model.errors import StoreError

V = TypeVar("V")
_MOST_KEYS = 256


class SharedRead(Generic[V]):
    """One read at a time, of all keys that were asked for before it began, so none is stale."""

    def __init__(self, read: Callable[[list[str]], Awaitable[Mapping[str, V]]]) -> None:
        self._read = read
        self._asked: dict[str, list[asyncio.Future[V | None]]] = {}
        self._reader: asyncio.Task[None] | None = None

    def get(self, key: str) -> Awaitable[V | None]:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[V | None] = loop.create_future()
        self._asked.setdefault(key, []).append(answer)
        if self._reader is None:
            self._reader = loop.create_task(self._read_all(), context=Context())
        return answer

    async def close(self) -> None:
        if reader := self._reader:
            reader.cancel()
            await asyncio.wait([reader])
        asked, self._asked = self._asked, {}
        _fail(asked, _closed())

    async def _read_all(self) -> None:
        try:
            while self._asked:
                asked = {key: self._asked.pop(key) for key in [*islice(self._asked, _MOST_KEYS)]}
                try:
                    found = await self._read([*asked])
                except BaseException as error:
                    _fail(asked, error if isinstance(error, Exception) else _closed())
                    if not isinstance(error, Exception):
                        raise
                    continue
                for key, answers in asked.items():
                    for answer in answers:
                        if not answer.done():
                            answer.set_result(found.get(key))
        finally:
            self._reader = None


def _closed() -> StoreError:
    return StoreError("the connection was closed before the database answered")


def _fail(asked: Mapping[str, list[asyncio.Future[V]]], error: Exception) -> None:
    for answers in asked.values():
        for answer in answers:
            if not answer.done():
                answer.set_exception(error)
