"""The real worker, with handles on its steps and commits. All reaching into it is in this file."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextvars import Context
from copy import copy
from functools import partial
from typing import Any

from perdure.authoring.activity import Activity, replacements
from perdure.authoring.attempt import running_thread
from perdure.authoring.registry import registry
from perdure.model.journal import Entry
from perdure.model.records import Offer, Outlook
from perdure.model.schedules import ScheduleSpec
from perdure.model.writes import Outcome, Verdict, Write
from perdure.store.link import diversion
from perdure.store.sql.store import SqlStore
from perdure.testing.database import MemoryDatabase
from perdure.testing.script import Script
from perdure.worker.host import Host
from perdure.worker.steps import Attempt, Steps
from perdure.worker.worker import Worker

# No one takes a run away from the only worker, however long a debugger holds it.
_LEASE_SECONDS = 86_400.0


class Stage:
    """One worker at a time. When it crashes, a new one takes over from what is stored."""

    def __init__(self, database: MemoryDatabase, pipelines: Any, script: Script | None) -> None:
        self.database = database
        self.client_url = database.url_for(SqlStore)
        self.script = script
        self.replaced: dict[str, Callable[..., Any]] = {}
        # The names whose declared schedules fire.
        self.scheduled: set[str] = set()
        self.outlook = Outlook(0, [], [])
        self.restarting: asyncio.Task[None] | None = None
        self._pipelines = pipelines
        self._worker: Worker | None = None
        self._all_steps: list[_Steps] = []

    async def start(self) -> None:
        worker = Worker("sqlite:///:memory:", pipelines=self._pipelines)
        worker._url = self.database.url_for(partial(_Store, self))
        worker._settings.lease = _LEASE_SECONDS
        worker._make_host = self._make_host
        self._worker = worker
        await worker.start()

    def _make_host(self, *arguments: Any) -> Host:
        host = Host(*arguments)
        host.steps = _Steps(self, host, host.steps._dying)
        self._all_steps.append(host.steps)
        self._offer_to(host)
        return host

    def offer_again(self) -> None:
        if self._worker is not None and self._worker._host is not None:
            self._offer_to(self._worker._host)

    def _offer_to(self, host: Host) -> None:
        for name, function in self.replaced.items():
            if not any(d.kind == "activity" and d.name == name for d in registry):
                stand_in: Activity[..., Any] = Activity(
                    function, name, None, None, None, None, False
                )
                stand_in.origin = name
                host.registry.add(stand_in)
        host.registry.changes += 1

    def kill(self) -> list[asyncio.Task[None]]:
        """Nothing more of this worker is stored. Returns what has yet to unwind."""
        worker, self._worker = self._worker, None
        if worker is None or worker._host is None or worker._serving is None:
            return []
        host, store = worker._host, worker._host.link.store
        assert isinstance(store, _Store)
        store.is_dead, host.accepting, host.steps.paused = True, False, True
        for run in host.runs.values():
            run.stop_attempts()
        worker._serving.cancel()
        return [worker._serving]

    def crash(self, loop: asyncio.AbstractEventLoop) -> None:
        async def restart(dying: list[asyncio.Task[None]]) -> None:
            await asyncio.gather(*dying, return_exceptions=True)
            await self.start()

        self.restarting = loop.create_task(restart(self.kill()), context=Context())

    def threads(self) -> list[str]:
        """The `def` activities that are running, also those that have outlived their attempts."""
        for steps in self._all_steps:
            steps.threaded = [a for a in steps.threaded if a.task or running_thread(a)]
        return [a.name for steps in self._all_steps for a in steps.threaded if running_thread(a)]


class _Store(SqlStore):
    def __init__(self, stage: Stage, database: MemoryDatabase) -> None:
        super().__init__(database)
        self.is_dead = False
        self._stage = stage
        self._retired = asyncio.Event()

    async def for_heartbeat(self) -> Any:
        return SqlStore(self.database)

    async def poll(self, worker_id: str, offer: Offer) -> Outlook:
        # The poller goes on to put its times off by the rate limits, which the clock then follows.
        outlook = self._stage.outlook = await super().poll(worker_id, offer)
        return outlook

    async def put_schedules(
        self, specs: Sequence[ScheduleSpec], replacing: Sequence[str] = ()
    ) -> None:
        wanted = [spec for spec in specs if spec.lane.name in self._stage.scheduled]
        await super().put_schedules(wanted, replacing)

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        script, loop = self._stage.script, asyncio.get_running_loop()
        if not self.is_dead and script and script.crashes_before(writes):
            self._stage.crash(loop)
        if not self.is_dead:
            verdicts = await super().commit(writes)
            if not (script and script.crashes_after(writes)):
                return verdicts
            self._stage.crash(loop)
        await self._retired.wait()
        return [Verdict(Outcome.LOST) for _ in writes]

    async def retire(self, worker_id: str) -> None:
        self._retired.set()
        await super().retire(worker_id)


class _Steps(Steps):
    def __init__(self, stage: Stage, host: Host, dying: Callable[[], bool]) -> None:
        settings = host.settings
        super().__init__(settings.most_activities, settings.most_threads, host.now, dying)
        self.threaded: list[Attempt] = []
        self._stage = stage

    def start(self, attempt: Attempt) -> None:
        activity, frozen = attempt.command.detail
        if (function := self._stage.replaced.get(activity.name)) is not None:
            activity = copy(activity)
            activity.target, activity.is_async = function, inspect.iscoroutinefunction(function)
            attempt.command.detail = activity, frozen
        if (script := self._stage.script) is None:
            super().start(attempt)
        else:
            attempt.holder = _Withholder(attempt, script)
            script.hold(attempt, None, partial(super().start, attempt))

    async def _run(self, attempt: Attempt) -> None:
        replacements.set(self._stage.replaced)
        diversion.set(self._stage.client_url)
        if not attempt.command.detail[0].is_async:
            self.threaded.append(attempt)
        await super()._run(attempt)


class _Withholder:
    """Stands between an attempt and its run, and lets the script say when the outcome arrives."""

    def __init__(self, attempt: Attempt, script: Script) -> None:
        self._run, self._script = attempt.holder, script

    def attempt_ended(self, attempt: Attempt, outcome: Entry) -> None:
        self._script.hold(attempt, outcome, partial(self._run.attempt_ended, attempt, outcome))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)
