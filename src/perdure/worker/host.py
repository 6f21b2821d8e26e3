"""The runs that one worker has in memory, and their shares of its event loop and slots."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from heapq import nlargest
from typing import TYPE_CHECKING, Any

from perdure.authoring.activity import Activity
from perdure.authoring.definition import Definition
from perdure.authoring.registry import Registry
from perdure.authoring.registry import registry as imported
from perdure.core.command import Command
from perdure.core.execution import AT_ONCE, Execution, Interrupted
from perdure.model.journal import Created, Entry, encode_entries
from perdure.model.lanes import DefinitionKind, Lane
from perdure.model.records import SUSPECT_STRIKES, Claim, Mail
from perdure.model.writes import DONE, NewRun, Send, Verdict, first_turn, split
from perdure.store.batcher import Done
from perdure.store.link import Link, Pace
from perdure.worker.held import HeldRun
from perdure.worker.recovery import NeedsRepair
from perdure.worker.run import HotRun
from perdure.worker.settings import Settings
from perdure.worker.steps import Steps
from perdure.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from perdure.observing.tracing import Spans

# The host application's other callbacks get a turn after this long.
_SLICE_SECONDS = 0.02
_SPEC_SECONDS = 1.0
_CHEAP_REPLAY = 100  # journal entries


class Host:
    run_class = HotRun
    spans: "Spans | None" = None

    def __init__(
        self, link: Link, registry: Registry, settings: Settings, dying: Callable[[], bool]
    ) -> None:
        self.link = link
        self.registry = registry
        self.settings = settings
        self.now = link.store.now
        self.loop = asyncio.get_running_loop()
        self.pace = Pace(settings.poll_interval)
        self.spec_pace = Pace(_SPEC_SECONDS)
        self.watchdog = Watchdog()
        self.steps = Steps(settings.most_activities, settings.most_threads, self.now, dying)
        self.worker_id = ""
        self.accepting = False
        self.takes_everything = registry.base is imported and settings.queues is None
        self.threaded: set[str] = set()  # the names of `def` activities
        self.limited: set[str] = set()  # the scopes that have limits
        self.runs: dict[str, HeldRun] = {}
        # Runs that are waiting, which give up their slots when others need them.
        self.idle: dict[HeldRun, None] = {}
        # Runs that may be killing workers, with when each came and its strikes.
        self.suspects: dict[HeldRun, tuple[float, int]] = {}
        # All mail that was sent before this time has been read.
        self.mail_checked_at = AT_ONCE
        self.awaiting_mail_check: list[HeldRun] = []
        # The kinds of run that are waiting in the store for lack of room here.
        self.starved: set[DefinitionKind] = set()
        # Slots in use or about to be. A run of one step counts as an activity, not as a workflow.
        self.taken: dict[DefinitionKind, int] = {"workflow": 0, "activity": 0}
        self.emptied = asyncio.Event()
        self._scheduled: dict[HeldRun, None] = {}
        self._to_unload: deque[Execution] = deque()
        self._pumping = False
        self._tasks: set[asyncio.Task[None]] = set()

    def room_for(self, lane: Lane) -> int:
        settings = self.settings
        if lane.kind == "workflow":
            return settings.most_workflows - self.taken["workflow"]
        is_async = lane.name not in self.threaded
        most = settings.most_activities if is_async else settings.most_threads
        held = self.taken["activity"]
        if not is_async and held >= most:
            held = sum(
                r.lane.kind == "activity" and r.lane.name in self.threaded
                for r in self.runs.values()
            )
        return most - max(held, self.steps.load(is_async))

    @contextmanager
    def reserving(self, slots: dict[DefinitionKind, int]) -> Iterator[None]:
        """Keeps local starts from taking the room that a claim is asking for."""
        for kind, count in slots.items():
            self.taken[kind] += count
        try:
            yield
        finally:
            for kind, count in slots.items():
                self.taken[kind] -= count

    def serves(self, queue: str | None) -> bool:
        return not queue or self.settings.queues is None or queue in self.settings.queues

    def takes(self, command: Command) -> bool:
        """Whether the step runs here. One that was called by name gets its code."""
        callee, frozen = command.detail
        if getattr(callee, "stays_local", False):
            return True
        # A limited step is a run of its own, which the store lets in.
        if self.limited and self.is_limited(Lane("activity", callee.name, "", callee.queue or "")):
            return False
        if type(callee) is Activity:
            if callee.limits is not None:
                return False
            if self.takes_everything:
                return True
            return self.serves(callee.queue) and (
                self.registry.base is imported
                or self.registry.find("activity", callee.name, "", callee.origin) is not None
            )
        found = self.registry.find("activity", callee.name)
        if (
            not isinstance(found, Activity)
            or found.limits
            or not self.serves(callee.queue or found.queue)
        ):
            return False
        command.detail = found.as_called(callee.chosen_timeout, callee.chosen_policy, True), frozen
        return True

    def definition(self, lane: Lane, origin: str) -> Definition:
        found = self.registry.find(lane.kind, lane.name, lane.version, origin)
        if found is None:
            raise NeedsRepair(f"this worker no longer has the {lane.kind} {lane.name!r}.")
        return found

    # Runs come

    def lease(self, run_id: str, new: NewRun, origin: str) -> tuple[HotRun, Definition] | None:
        """Mark a run that is about to be stored as held here, if there is room for it."""
        lane = new.lane
        if (
            not self.accepting
            or lane.kind in self.starved  # older runs come first
            or self.room_for(lane) <= 0
            or run_id in self.runs
            or self.settings.only not in (None, new.root or run_id)
            or not self.serves(lane.queue)
            or (self.limited and self.is_limited(lane))
        ):
            return None
        definition = self.registry.find(lane.kind, lane.name, lane.version, origin)
        if (
            definition is None
            or definition.limits
            or not self.serves(lane.queue or definition.queue)
        ):
            return None
        new.owner = self.worker_id
        return self._add(run_id, lane, new.nonce), definition

    def adopt(self, run_id: str, new: NewRun, created: Created, done: Done) -> bool:
        if (leased := self.lease(run_id, new, created.origin)) is None:
            return False
        run, definition = leased
        if new.fresh:
            run.begin(definition, new, created, done)
            self.schedule(run)
            return True

        # The id may be taken, so none of the workflow's code runs until the row is ours.
        def stored(result: Verdict | Exception) -> None:
            done(result)
            self.settle_lease(run, body, isinstance(result, Verdict) and result.outcome is DONE)

        body = encode_entries([created])
        self.link.batcher.submit(first_turn(run_id, new, body, new.created_at), stored)
        return True

    def settle_lease(self, run: HeldRun, journal: bytes, stored: bool) -> None:
        if stored:
            seq = len(split(journal))
            run.take_over(Claim(run.run_id, run.lane, run.token, seq, journal))
            self.schedule(run)
        else:
            self.let_go(run)

    def take(self, claim: Claim) -> None:
        if stale := self.runs.get(claim.run_id):
            self.let_go(stale)
        run = self._add(claim.run_id, claim.lane, claim.token)
        # Each attempt at a limited activity is let in anew.
        is_step = claim.lane.kind == "activity"
        run.must_leave = self.steps.paused or (is_step and self.is_limited(claim.lane))
        if claim.strikes >= SUSPECT_STRIKES:
            self.suspects[run] = time.monotonic(), claim.strikes
        run.take_over(claim)
        self.schedule(run)

    def _add(self, run_id: str, lane: Lane, token: int) -> HotRun:
        run = self.runs[run_id] = self.run_class(self, run_id, lane, token)
        self.taken[lane.kind] += 1
        return run

    def holds(self, run_id: str) -> bool:
        return run_id in self.runs

    def receive(self, worker_id: str, mail: Mail) -> bool:
        if worker_id != self.worker_id or (run := self.runs.get(mail.run_id)) is None:
            return False
        run.receive(mail)
        return True

    def offer(self, send: Send, done: Done) -> bool:
        run = self.runs.get(send.run_id)
        return run is not None and run.offer(send, done)

    def wake(self) -> None:
        self.pace.wake()

    def expect_specs(self) -> None:
        self.spec_pace.wake()

    def note_limit(self, scope: str) -> None:
        self.limited.add(scope)

    def is_limited(self, lane: Lane) -> bool:
        return not self.limited.isdisjoint(lane.scopes)

    def expect_work(self) -> None:
        self.pace.news()
        self.pace.wake()

    # Runs go

    def let_go(self, run: HeldRun, last: Entry | None = None) -> None:
        run.discard()
        self.idle.pop(run, None)
        if self.runs.get(run.run_id) is run:
            del self.runs[run.run_id]
            self.taken[run.lane.kind] -= 1
        if self.suspects.pop(run, None) or self.starved:
            self.wake()
        for listener in self.link.listeners:
            listener(run.run_id, run.lane, last)
        if not self.runs:
            self.emptied.set()

    def make_room(self, kind: DefinitionKind) -> None:
        """Waiting runs leave, but for the few that are costly to replay.

        Else a parent of many children would be replayed for each batch of their results.
        """
        idle = [run for run in self.idle if run.lane.kind == kind]
        costly = [run for run in idle if run.replay_length > _CHEAP_REPLAY]
        kept = set(nlargest(self.taken[kind] // 2, costly, key=lambda run: run.replay_length))
        self.send_away([run for run in idle if run not in kept])

    def send_away(self, runs: list[HeldRun]) -> None:
        """Have them leave as soon as they have nothing running."""
        for run in runs:
            run.must_leave = True
            self.idle.pop(run, None)
            self.schedule(run)

    def unload(self, execution: Execution) -> None:
        self._to_unload.append(execution)
        self._pump_soon()

    # Workflow code runs only in `_pump`: never inside a task, nor inside another run's code.

    def schedule(self, run: HeldRun) -> None:
        self._scheduled[run] = None
        if not self._pumping:
            self._pump_soon()

    def check_mail_then_advance(self, run: HeldRun) -> None:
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
                self._close_unloaded()
        finally:
            if left := dict.fromkeys(runs):
                self._scheduled = left | self._scheduled
                self._pump_soon()

    def _close_unloaded(self) -> None:
        with suppress(Interrupted):
            try:
                while self._to_unload:
                    self.watchdog.watched = execution = self._to_unload.popleft()
                    execution.close()
            finally:
                self.watchdog.leave()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
