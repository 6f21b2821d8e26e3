"""What all of the client's calls share: the connection, and reading and waiting for runs."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from perdure.authoring.calls import running_execution
from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.client import describing
from perdure.client.waiting import Waiters, hold_ups, read_stop
from perdure.model.errors import InvalidInput, PerdureError, RunNotFound
from perdure.model.history import History, load_metadata
from perdure.model.journal import Entry, decode_entries
from perdure.model.lanes import Lane
from perdure.model.limits import check_name
from perdure.model.masking import Metadata
from perdure.model.records import Peer, RunRecord
from perdure.model.views import RunInfo
from perdure.store.link import Link
from perdure.store.url import locate

if TYPE_CHECKING:
    from perdure.worker.worker import Worker


class ClientBase:
    def __init__(
        self,
        database_url: str | None = None,
        *,
        server_url: str | None = None,
        api_key: str | None = None,
        auto_start_worker: bool = False,
    ) -> None:
        self._url = locate(database_url, server_url, api_key)
        self._worker: Worker | None = None
        if auto_start_worker:
            from perdure.worker import worker

            self._worker = worker.Worker(database_url, server_url=server_url, api_key=api_key)
        self._opening = asyncio.Lock()
        self._link: Link | None = None
        self._waiters: Waiters | None = None

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(self) -> Link:
        if running_execution() is not None:
            raise PerdureError("workflow code cannot use a Client; move that into an @activity")
        if self._link is not None:
            return self._link
        async with self._opening:
            if self._link is None:
                link = await Link.open(self._url)
                try:
                    if self._worker is not None:
                        await self._worker.start()
                except BaseException:
                    await link.close()
                    raise
                self._link, self._waiters = link, Waiters(link)
            return self._link

    async def close(self) -> None:
        if self._link is None:
            return
        try:
            if self._worker is not None:
                await self._worker.stop()
        finally:
            link, waiters, self._link, self._waiters = self._link, self._waiters, None, None
            if link is not None and waiters is not None:
                await waiters.close()
                await link.close()

    async def _wait(self, run_id: str, timeout: float | None) -> tuple[Lane, Entry]:
        """The run's last entry, once it has stopped. The client is open."""
        if self._waiters is None:
            raise PerdureError("the client was closed")
        if timeout is None:
            return await self._waiters.wait(run_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._waiters.wait(run_id)
        state = "has not finished"
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                for stop in (await (await self._open()).store.progress([run_id])).stopped:
                    return read_stop(stop)
                (info,) = await self._describe([await self._record(run_id)])
                why = await self._hold_up(run_id) or info.waiting_for
                state = f"is {info.status}{f' ({why})' if why else ''}"
        raise TimeoutError(f"after {timeout:g}s, run {run_id} {state}")

    async def _hold_up(self, run_id: str) -> str | None:
        return (await hold_ups((await self._open()).store, [run_id])).get(run_id)

    async def _record(self, run_id: str) -> RunRecord:
        run = await (await self._open()).store.get_run(check_name("a run id", run_id))
        if run is None:
            raise RunNotFound(run_id)
        return run

    async def _journal(self, run_id: str, seq: int | None = None) -> tuple[RunRecord, bytes, int]:
        found = await (await self._open()).store.read_journal(check_name("a run id", run_id), seq)
        if found is None:
            raise RunNotFound(run_id)
        return found

    async def _masking(self, run_id: str) -> Metadata:
        first = await (await self._open()).store.first_entry(run_id)
        return (
            load_metadata(History(read_entries(run_id, first[1])).created) if first else Metadata()
        )

    async def _peers_for(self, runs: list[RunRecord]) -> list[Peer]:
        needed = any(run.due_at is not None for run in runs)
        return await (await self._open()).store.peers() if needed else []

    async def _describe(self, runs: list[RunRecord]) -> list[RunInfo]:
        peers, now = await self._peers_for(runs), (await self._open()).store.now()
        return [describing.run_info(run, peers, now) for run in runs]


@overload
def definition_for(lane: Lane, origin: str = "", *, required: Literal[True]) -> Definition: ...
@overload
def definition_for(lane: Lane, origin: str = "") -> Definition | None: ...
def definition_for(lane: Lane, origin: str = "", *, required: bool = False) -> Any:
    """The run's code, if this process has it and can tell which it is."""
    found = None
    with suppress(InvalidInput):
        found = registry.find(lane.kind, lane.name, lane.version, origin)
    if found is None and required:
        raise PerdureError(f"this process does not have the {lane.kind} {lane.name!r}")
    return found


def read_entries(run_id: str, journal: bytes) -> list[Entry]:
    try:
        return decode_entries(journal)
    except ValueError as error:
        raise PerdureError(f"the journal of run {run_id!r} cannot be read: {error}") from None
