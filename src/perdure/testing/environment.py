"""`Environment`: a client, a worker and a database in this process, on virtual time."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

from perdure.authoring.definition import definition_of
from perdure.authoring.registry import registry
from perdure.authoring.remote import CallOptions
from perdure.client import starting
from perdure.client.sync import SyncClient
from perdure.core.loop import running_loop
from perdure.model.errors import InvalidInput, PerdureError
from perdure.model.limits import check_name
from perdure.model.status import Status
from perdure.model.times import SECOND, Duration, to_datetime, to_micros, to_seconds
from perdure.store.link import diversion
from perdure.testing.database import MemoryDatabase
from perdure.testing.loop import VirtualLoop
from perdure.testing.script import Script
from perdure.testing.stage import Stage

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# Starts at one instant are stored a microsecond apart, and are all due at that instant.
_SAME_INSTANT = 999
_POLL_SECONDS = 0.01
# A wait that only a scheduled run could end is given this many ticks.
_MOST_TICKS = 100
_MOST_LISTED = 10


class Stuck(AssertionError):
    """The test waits for something that will not happen."""


class Environment(SyncClient):
    """Has all of `SyncClient`'s calls. Each returns once nothing more can happen at that time.

    The clock starts at `now`, and moves only in `advance` and in calls that wait. A call that
    takes more than `patience` of real time raises `Stuck`.
    """

    _script: Script | None = None

    def __init__(
        self,
        *,
        now: datetime | None = None,
        pipelines: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        patience: Duration = 30,
    ) -> None:
        super().__init__("sqlite:///:memory:")
        self._patience = to_seconds("patience", patience, allow_zero=False)
        start = to_micros(datetime.now(UTC).replace(microsecond=0) if now is None else now)
        loop = self._loop = VirtualLoop(start)
        self._stage = Stage(MemoryDatabase(lambda: loop.now), pipelines or (), self._script)
        self._client._url = self._stage.client_url
        self._thread = ThreadPoolExecutor(1, "perdure-testing")
        # Held for a whole call: the loop itself stops and starts many times within one.
        self._in_call = threading.Lock()
        self._is_started = False
        self._time_left = self._patience
        self._looked_at = 0.0
        starting._last_start = 0

    @property
    def now(self) -> datetime:
        return to_datetime(self._loop.now)

    def replace(self, activity: object, function: F) -> F:
        """Run `function` in place of an activity, given as itself or by name. Returns `function`.

        The activity's retry policy, timeout and limits still apply.
        """
        if not callable(function) or isinstance(function, CallOptions):
            raise InvalidInput(f"a replacement must be a plain function, not {function!r:.60}")
        self._stage.replaced[_activity_name(activity)] = function
        self._stage.offer_again()
        return function

    def enable_schedules(self, *targets: object) -> None:
        """From now on, fire the schedules that these workflows, activities or pipelines declare."""
        names = [t if isinstance(t, str) else definition_of(t).name for t in targets]
        self._stage.scheduled.update(names)
        self._stage.offer_again()
        if missing := set(names) - {each.workflow_name for each in self.list_schedules()}:
            raise InvalidInput(f"{min(missing)!r} declares no schedule")

    def advance(self, duration: Duration) -> None:
        """Let this much time pass, and all that is due in it happen."""
        end = self._loop.now + round(to_seconds("the duration", duration) * SECOND)

        def go() -> None:
            while self._loop.now < end:
                self._loop.now = min([end, *self._deadlines(), *self._ticks()])
                self._settle()

        self._drive(go)

    def run_until(self, condition: Callable[[], R]) -> R:
        """Let time pass until `condition()` is true, and return its value."""
        self._drive(lambda: None)
        ticks, time_left = 0, self._patience
        while not (value := condition()):
            ticks += self._drive(partial(self._skip, ticks), time_left)
            time_left = self._time_left
        return value

    def crash(self) -> None:
        """Kill the worker in the midst of its steps. A new one goes on from what is stored."""

        def go() -> None:
            if self._script is not None:
                self._script.tell("the scenario crashes the worker")
            self._stage.crash(self._loop)
            self._settle()

        self._drive(go)

    def close(self) -> None:
        """Unfinished runs are dropped."""
        if not self._loop.is_closed():
            self._alone(self._shut_down)
            self._thread.shutdown()

    def _shut_down(self) -> None:
        loop = self._loop
        self._stage.kill()
        loop.create_task(self._client.close())
        loop.run_until_idle()
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_idle()
        loop.create_task(loop.shutdown_asyncgens())
        loop.run_until_idle()
        loop.close()
        self._stage.database.drop()

    # Driving the loop

    def _wait(self, work: Coroutine[Any, Any, R], errands: object = None) -> R:
        async def diverted() -> R:
            diversion.set(self._stage.client_url)
            return await work

        def go() -> asyncio.Task[R]:
            task, ticks = self._loop.create_task(diverted()), 0
            try:
                self._settle()
                while not task.done():
                    ticks += self._skip(ticks)
            finally:
                if task.cancel():
                    self._loop.run_until_idle(is_enough=task.done)
            return task

        try:
            if errands is not None:
                raise InvalidInput("an Environment has its own database, so it takes no connection")
            return self._drive(go).result()
        finally:
            with suppress(RuntimeError):  # it is still unwinding
                work.close()

    def _drive(self, go: Callable[[], R], time_left: float | None = None) -> R:
        if self._loop.is_closed():
            raise PerdureError("the environment was closed")

        def from_rest() -> R:
            self._time_left, self._looked_at = time_left or self._patience, time.monotonic()
            if not self._is_started:
                self._is_started = True
                self._stage.restarting = self._loop.create_task(self._stage.start())
            self._settle()
            return go()

        return self._alone(from_rest)

    def _alone(self, go: Callable[[], R]) -> R:
        if not self._in_call.acquire(blocking=False):
            raise PerdureError(
                "an Environment takes one call at a time; in an activity, open a Client, "
                "which reaches the environment's database"
            )
        try:
            # A thread runs one event loop at a time, and an async test has one running.
            return go() if running_loop() is None else self._thread.submit(go).result()
        finally:
            self._in_call.release()

    def _settle(self) -> None:
        """Until only the passing of time, or the test, can move anything."""
        loop, stage = self._loop, self._stage
        busy_since = None
        while True:
            changes = stage.database.changes
            loop.poll_now()
            loop.run_until_idle(0 if busy_since is None else _POLL_SECONDS, self._spend_patience)
            if stage.restarting is not None and stage.restarting.done():
                stage.restarting.result()
            self._spend_patience()
            if self._busy():
                # Real work takes no virtual time, unless it lasts until something is due.
                busy_since = busy_since or time.monotonic()
                due = min(self._deadlines() + self._ticks(), default=None)
                if due is not None and (time.monotonic() - busy_since) * SECOND >= due - loop.now:
                    loop.now, busy_since = due, time.monotonic()
                continue
            busy_since = None
            if changes != stage.database.changes or (self._script and self._script.release()):
                continue
            latest = min(starting._last_start, loop.now + _SAME_INSTANT)
            if not (starts := [due for due in self._backlog() if due <= latest]):
                return
            loop.now = min(starts)

    def _busy(self) -> list[str]:
        return self._stage.threads() + self._loop.waiting_outside()

    def _backlog(self) -> list[int]:
        return [b.due_at for b in self._stage.outlook.backlogs if b.due_at > self._loop.now]

    def _deadlines(self) -> list[int]:
        return self._loop.deadlines() + self._backlog()

    def _ticks(self) -> list[int]:
        fire_at = self._stage.outlook.fire_at
        return [fire_at] if fire_at is not None and fire_at > self._loop.now else []

    def _skip(self, idle_ticks: int) -> bool:
        """Go to the next time at which something is due. True if only a schedule was left."""
        deadlines, ticks = self._deadlines(), self._ticks()
        if not deadlines and not ticks:
            raise self._stuck("nothing more can happen")
        if not deadlines and idle_ticks >= _MOST_TICKS:
            raise self._stuck(f"nothing is left but schedules, and {idle_ticks} ticks did not help")
        self._loop.now = min(deadlines + ticks)
        self._settle()
        return not deadlines

    def _spend_patience(self) -> None:
        now, before = time.monotonic(), self._looked_at
        self._looked_at = now
        # A stop in a debugger, or of the whole machine, counts for little.
        self._time_left -= min(now - before, self._patience / 20)
        if self._time_left <= 0:
            busy = self._busy()
            what = f"{min(busy)} is still running" if busy else "the runs are still going on"
            raise self._stuck(f"after {self._patience:g}s of real time (`patience`), {what}")

    def _stuck(self, problem: str) -> Stuck:
        async def describe() -> list[str]:
            lines = []
            for status in Status.SUSPENDED, Status.PENDING, Status.WAITING, Status.RUNNING:
                for listed in await self._client.list_workflows(status, limit=_MOST_LISTED):
                    run = await self._client.get_workflow_status(listed.run_id)
                    why = f", waiting for: {run.waiting_for}" if run.waiting_for else ""
                    why = f": {run.error}" if run.error else why
                    lines.append(f"\n  {run.workflow_name} (run {run.run_id}) is {status}{why}")
            return lines

        task = self._loop.create_task(describe())
        self._loop.run_until_idle(is_enough=task.done)
        runs = "".join(task.result()) or " No run is unfinished."
        if "no live worker serves" in runs:
            runs += "\nImport the missing code, or stand in for an activity with replace(name, fn)."
        return Stuck(f"At {self.now.isoformat(timespec='seconds')}, {problem}.{runs}")


def _activity_name(activity: object) -> str:
    if isinstance(activity, CallOptions):
        return activity.name
    if not isinstance(activity, str):
        raise InvalidInput(f"only an activity can be replaced, not {activity!r:.60}")
    name = check_name("an activity's name", activity)
    known = {each.name for each in registry if each.kind == "activity"}
    # A slip of the finger must not let the real one run.
    if name not in known and (near := get_close_matches(name, known, 1, 0.8)):
        raise InvalidInput(
            f"no imported activity is named {name!r}. Did you mean {near[0]!r}? "
            f"If it is another worker's, pass remote_activity({name!r})."
        )
    return name
