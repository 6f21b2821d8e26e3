"""The runs that one worker has in memory, and their shares of its event loop and slots."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from perdure.authoring.definition import Definition
from perdure.authoring.registry import Registry
from perdure.core.execution import Execution, Interrupted
from perdure.model.journal import Created, Entry, encode_entries
from perdure.model.records import SUSPECT_STRIKES, Claim, Lane, NewRun, Outcome, Turn, Verdict
from perdure.model.status import Status
from perdure.model.times import SECOND
from perdure.store.batcher import Done
from perdure.store.link import Link, Pace
from perdure.worker.recovery import NeedsRepair
from perdure.worker.run import HotRun
from perdure.worker.settings import Settings
from perdure.worker.steps import Steps
from perdure.worker.watchdog import Watchdog

# The host application's other callbacks get a turn after this long.
_SLICE_SECONDS = 0.02


class Host:
    def __init__(
        self, link: Link, registry: Registry, settings: Settings, dying: Callable[[], bool]
    ) -> None:
        self.link = link
        self.registry = registry
        self.settings = settings
        self.now = link.store.now
        self.loop = asyncio.get_running_loop()
        self.pace = Pace(settings.poll_interval)
        self.watchdog = Watchdog()
        self.steps = Steps(settings.most_activities, settings.most_threads, self.now, dying)
        self.worker_id = ""
        self.accepting = False
        self.runs: dict[str, HotRun] = {}
        # Runs that are waiting, which give up their slots when others need them.
        self.idle: dict[HotRun, None] = {}
        # Runs that may be killing workers, with when each came and its strikes.
        self.suspects: dict[HotRun, tuple[float, int]] = {}
        # All mail that was sent before this time has been read.
        self.mail_checked_at = 0
        self.awaiting_mail_check: list[HotRun] = []
        self.starved = False
        self.reserved = 0
        self.emptied = asyncio.Event()
        self._scheduled: dict[HotRun, None] = {}
        self._to_unload: deque[Execution] = deque()
        self._pumping = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def room(self) -> int:
        return self.settings.most_workflows - len(self.runs) - self.reserved

    def definition(self, lane: Lane, created: Created) -> Definition:
        found = self.registry.find(lane.kind, lane.name, lane.version, created.origin)
        if found is None:
            raise NeedsRepair(f"this worker no longer has the {lane.kind} {lane.name!r}.")
        return found

    # Runs come

    def adopt(self, run_id: str, new: NewRun, created: Created, unique: bool, done: Done) -> bool:
        lane, settings = new.lane, self.settings
        if (
            not self.accepting
            or self.starved  # older runs are waiting
            or self.room <= 0
            or run_id in self.runs
            or settings.only not in (None, run_id)
            or (settings.queues is not None and lane.queue not in settings.queues)
        ):
            return False
        definition = self.registry.find(lane.kind, lane.name, lane.version, created.origin)
        if definition is None:
            return False
        new.owner = self.worker_id
        run = self.runs[run_id] = HotRun(self, run_id, lane, new.nonce)
        if unique:
            run.begin(definition, new, created, done)
            self.schedule(run)
            return True

        # The id may be taken, so none of the workflow's code runs until the row is ours.
        def stored(result: Verdict | Exception) -> None:
            done(result)
            if isinstance(result, Exception) or result.outcome is not Outcome.DONE:
                self.let_go(run)
            else:
                run.take_over(Claim(run_id, lane, run.token, result.seq, 0, False, body, 0, None))
                self.schedule(run)

        body = encode_entries([created])
        self.link.batcher.submit(Turn(run_id, run.token, 0, body, Status.RUNNING, new=new), stored)
        return True

    def take(self, claim: Claim) -> None:
        if stale := self.runs.get(claim.run_id):
            self.let_go(stale)
        run = self.runs[claim.run_id] = HotRun(self, claim.run_id, claim.lane, claim.token)
        run.must_leave = self.steps.paused
        if claim.strikes >= SUSPECT_STRIKES:
            self.suspects[run] = time.monotonic(), claim.strikes
        run.take_over(claim)
        self.schedule(run)

    def holds(self, run_id: str) -> bool:
        return run_id in self.runs

    def wake(self) -> None:
        self.pace.wake()

    # Runs go

    def let_go(self, run: HotRun, last: Entry | None = None, due_at: int | None = None) -> None:
        run.discard()
        self.idle.pop(run, None)
        if self.runs.get(run.run_id) is run:
            del self.runs[run.run_id]
        if self.suspects.pop(run, None) or self.starved:
            self.wake()
        if due_at is not None and due_at < self.now() + self.settings.poll_interval * SECOND:
            self.link.wake_workers()
        for listener in self.link.listeners:
            listener(run.run_id, run.lane, last)
        if not self.runs:
            self.emptied.set()

    def send_away(self, runs: list[HotRun]) -> None:
        """Have them leave as soon as they have nothing running."""
        for run in runs:
            run.must_leave = True
            self.idle.pop(run, None)
            self.schedule(run)

    def unload(self, execution: Execution) -> None:
        self._to_unload.append(execution)
        self._pump_soon()

    # Workflow code runs only in `_pump`: never inside a task, nor inside another run's code.

    def schedule(self, run: HotRun) -> None:
        self._scheduled[run] = None
        self._pump_soon()

    def check_mail_then_advance(self, run: HotRun) -> None:
        self.awaiting_mail_check.append(run)
        self.wake()

    def _pump_soon(self) -> None:
        if not self._pumping:
            self._pumping = True
            self.loop.call_soon(self._pump, context=Context())

    def _pump(self) -> None:
        self._pumping = False
        runs, self._scheduled = iter(self._scheduled), {}
        stop_at = time.monotonic() + _SLICE_SECONDS
        try:
            for run in runs:
                run.advance()
                if time.monotonic() > stop_at:
                    break
            while self._to_unload:
                with suppress(Interrupted):
                    try:
                        self.watchdog.watched = execution = self._to_unload.popleft()
                        execution.close()
                    finally:
                        self.watchdog.leave()
        finally:
            if left := dict.fromkeys(runs):
                self._scheduled = left | self._scheduled
                self._pump_soon()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
