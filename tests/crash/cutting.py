"""A real worker that can be cut off at a commit. All reaching into the engine is in this file."""

import asyncio
from enum import Enum

from msgspec.structs import asdict

from perdure import Client, StoreUnavailable, Worker
from perdure.model.writes import Outcome, Turn
from perdure.store.link import Link
from perdure.testing.database import UnsharedUrl
from tests.crash.programs import defined


class Cut(Enum):
    BEFORE = "frozen just before the commit"
    AFTER = "frozen just after the commit, whose reply is lost"
    REPLY_LOST = "the commit's reply is lost, and the worker carries on"


class CutWorker:
    """Once frozen it hears nothing from the store, but its steps run on and it keeps its write."""

    def __init__(self, url, queue, witness, cut=None, at=0):
        self.commits = 0
        self.was_cut = False
        self.frozen = asyncio.Event()
        # Awaited before each commit.
        self.before_commit = None
        self._url, self._witness, self._cut, self._at = url, witness, cut, at
        self._worker = Worker(url, queues=[queue], poll_interval=0.01, drain_timeout=0)
        self._worker.register(
            [witness.program.workflow, defined.errand],
            [defined.work, defined.narrate, defined.once],
        )
        self._worker._url = UnsharedUrl(**asdict(self._worker._url))
        self._writing = asyncio.Lock()
        self._thawed = asyncio.Event()
        self._late_verdicts = None

    async def __aenter__(self):
        self._link = await Link.open(self._worker._url)
        store = self._link.store
        self._real_commit, self._real_claim = store.commit, store.claim
        store.commit, store.claim = self._commit, self._claim
        store.poll, store.peers = self._until_frozen(store.poll), self._until_frozen(store.peers)
        await self._worker.start()
        return self

    async def __aexit__(self, *_):
        self._thawed.set()
        await self._worker.stop()
        await self._link.close()

    def client_beside(self):
        """A client in the worker's own process, whose runs are stored as already held."""
        client = Client(self._url)
        client._url = self._worker._url
        return client

    async def settled(self):
        async with self._writing:
            pass

    async def lose_lease(self):
        await self.settled()
        await self._link.store.retire(self._worker.worker_id)

    async def thaw(self):
        """Let it try the write that it was frozen with. True if the store refused all of it."""
        self._thawed.set()
        verdicts = await self._late_verdicts if self._late_verdicts else []
        return all(verdict.outcome is Outcome.LOST for verdict in verdicts)

    def _until_frozen(self, call):
        async def guarded(*arguments):
            answer = await call(*arguments)
            await self._hang_if_frozen()
            return answer

        return guarded

    async def _hang_if_frozen(self):
        if self.frozen.is_set():
            await asyncio.Future()

    def _is_the_cut(self):
        self._at -= 1
        self.was_cut |= self._at == 0
        return self._at == 0

    def _freeze(self):
        self._witness.seen = None
        self.frozen.set()

    async def _claim(self, *arguments):
        async with self._writing:
            claims = [] if self.frozen.is_set() else await self._real_claim(*arguments)
            if claims and self._cut is Cut.AFTER and self._is_the_cut():
                self._freeze()
        await self._hang_if_frozen()
        return claims

    async def _commit(self, writes):
        if self.frozen.is_set():
            return await self._commit_late(writes)
        if self.before_commit:
            await self.before_commit()
        # A start whose reply is lost is an error for its caller, not a crash of its worker.
        is_start = any(getattr(write, "new", None) for write in writes)
        cut = self._cut if not is_start and self._is_the_cut() else None
        if cut is not Cut.BEFORE:
            verdicts = await self._commit_witnessed(writes)
        if cut is None:
            return verdicts
        if cut is not Cut.REPLY_LOST:
            self._freeze()
            self._late_verdicts = asyncio.Future()
        # The worker answers by sending the same writes again.
        raise StoreUnavailable("the reply was lost")

    async def _commit_witnessed(self, writes):
        witness = self._witness
        execution = witness.seen
        seen = None if execution is None else list(execution)
        async with self._writing:
            verdicts = await self._real_commit(writes)
            self.commits += 1
            for write, verdict in zip(writes, verdicts, strict=True):
                if type(write) is Turn and verdict.outcome is Outcome.DONE:
                    is_watched = write.run_id == witness.run_id
                    witness.commit(write.body, seen if is_watched else None)
                    if is_watched and write.release and witness.seen is execution:
                        witness.seen = None
        return verdicts

    async def _commit_late(self, writes):
        await self._thawed.wait()
        verdicts = await self._real_commit(writes)
        if self._late_verdicts and not self._late_verdicts.done():
            self._late_verdicts.set_result(verdicts)
        return verdicts
