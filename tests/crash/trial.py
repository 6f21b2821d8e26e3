"""Runs a program once with one cut, or again and again with a cut at each of its commits."""

import asyncio
from contextlib import AsyncExitStack, suppress
from itertools import count, takewhile
from pprint import pformat

from perdure import (
    Client,
    RunConflict,
    Status,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowSuspended,
)
from tests.crash.cutting import Cut, CutWorker
from tests.crash.programs import witnesses
from tests.crash.witness import Witness
from tests.support.waiting import eventually

PATIENCE_SECONDS = 30
FINISHED = (Status.SUCCESS, Status.FAILED, Status.CANCELLED)


class BrokenGuarantee(AssertionError):
    pass


class Trial:
    def __init__(self, client, url, program, cut, at):
        self.client, self.url, self.program, self.cut, self.at = client, url, program, cut, at
        # One trial of each kind of cut is under way at a time, each on its own queue.
        self.name = cut.name
        self.witness = witnesses[self.name] = Witness(program)
        self.workers = []
        self.run_id = None
        self.was_cancelled_in_repair = False
        self.approved = set()
        self._zombie_has_tried = False
        self._controls = asyncio.Lock()

    async def run(self):
        """Returns whether the run made enough commits to reach the cut."""
        async with AsyncExitStack() as self._stack:
            first = await self._add_worker(CutWorker(*self._place, self.cut, self.at))
            await self._start(first)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS) as limit, asyncio.TaskGroup() as group:
                    takeover = group.create_task(self._take_over_from(first))
                    services = [group.create_task(c.serve(self)) for c in self.program.constructs]
                    services.append(group.create_task(self._end_at_a_fault(limit)))
                    await self._be_the_caller()
                    for service in services:
                        service.cancel()
                    if not first.frozen.is_set():
                        takeover.cancel()
            except TimeoutError:
                if not self.witness.faults:
                    self.witness.fault(f"the run is stuck: {await self._status()}")
            if first.frozen.is_set():
                await self._let_zombie_try()
        if self.witness.faults:
            raise BrokenGuarantee(await self._report())
        return first.was_cut

    async def _end_at_a_fault(self, limit):
        await eventually(lambda: self.witness.faults, 2 * PATIENCE_SECONDS)
        limit.reschedule(0)

    @property
    def _place(self):
        return self.url, self.name, self.witness

    async def _add_worker(self, worker):
        self.workers.append(worker)
        return await self._stack.enter_async_context(worker)

    async def _start(self, worker):
        client = self.client
        if self.program.starts_beside_worker:
            client = await self._stack.enter_async_context(worker.client_beside())
        self.run_id = await client.start_workflow(
            self.program.workflow, {"trial": self.name}, queue=self.name
        )

    async def _take_over_from(self, zombie):
        await zombie.frozen.wait()
        await zombie.lose_lease()
        successor = CutWorker(*self._place)
        # In turns, the zombie wakes when the journal is still as it knew it, and after the end.
        if (self.program.seed + self.at) % 2:
            successor.before_commit = self._let_zombie_try
        await self._add_worker(successor)

    async def _let_zombie_try(self):
        if not self._zombie_has_tried:
            self._zombie_has_tried = True
            before = await self._own_events()
            refused = await self.workers[0].thaw()
            if await self._own_events() != before or not refused:
                self.witness.fault("a worker committed after it had lost its lease")

    async def keep_sending(self, send):
        """Have each run get a message, at a moment that varies, and repeat it as callers do."""
        await asyncio.sleep((self.program.seed + self.at) % 4 * 0.005)
        reached = None
        while True:
            if (run_id := self.run_id) != reached:
                with suppress(RunConflict, WorkflowSuspended):
                    await send(run_id)
                    await send(run_id)
                    reached = run_id
            await asyncio.sleep(0.01)

    async def _be_the_caller(self):
        client, program = self.client, self.program
        ending = asyncio.ensure_future(self._ending())
        cancelled = False
        if program.cancel_after_commits is not None:
            while not ending.done() and self._commits() < program.cancel_after_commits:
                await asyncio.wait([ending], timeout=0.001)
            async with self._controls:
                cancelled = await client.cancel_workflow(self.run_id)
                events = [event.event_type for event in await self._events()]
                self.was_cancelled_in_repair = events[-2:] == [
                    "workflow_suspended",
                    "workflow_cancelled",
                ]
        status = await ending
        if cancelled != (status is Status.CANCELLED):
            self.witness.fault(f"the cancel was answered {cancelled}, and the run is {status}")
        await self._check_the_end()
        if program.is_resumed:
            step = await self._step_to_resume_from(status)
            self.witness.resumes += 1
            if step and program.is_forked:
                self.witness.is_forked = True
                self.run_id = await client.fork_workflow(self.run_id, step)
            else:
                await client.resume_workflow(self.run_id, step)
            if await self._ending() is Status.CANCELLED:
                self.witness.fault("a cancel outlived the resume")
            await self._check_the_end()

    async def _check_the_end(self):
        await self._descendants_finish(self.run_id)
        for construct in self.program.constructs:
            await construct.check(self)

    async def _descendants_finish(self, run_id):
        for child in await self.client.list_workflows(parent_run_id=run_id):
            while (await self.client.get_workflow_status(child.run_id)).status not in FINISHED:
                await asyncio.sleep(0.005)
            await self._descendants_finish(child.run_id)

    async def _step_to_resume_from(self, status):
        if status is not Status.SUCCESS:
            return None
        self.witness.resumed_from_step = True
        steps = [step for step in (await self._status()).steps if step.name == "work"]
        return steps[self.program.seed % len(steps)].step_id

    async def _ending(self):
        result = None
        try:
            result = await self.client.get_workflow_result(self.run_id)
            status = Status.SUCCESS
        except WorkflowCancelled:
            status = Status.CANCELLED
        except WorkflowFailed:
            status = Status.FAILED
        except WorkflowSuspended as error:
            if "a saga could not be undone" in str(error):
                return await self._repair()
            status = Status.SUSPENDED
            self.witness.fault(f"unchanged code was suspended: {error}")
        for worker in list(self.workers):
            await worker.settled()
        committed = self.witness.committed
        if result is not None and list(map(tuple, result)) != committed[: len(result)]:
            self.witness.fault(f"the result is not what the workflow saw: {result}")
        return status

    async def _repair(self):
        async with self._controls:
            if (await self._status()).status is Status.SUSPENDED:
                self.witness.resumes += 1
                await self.client.resume_workflow(self.run_id)
        return await self._ending()

    def _commits(self):
        return sum(worker.commits for worker in self.workers)

    def _status(self):
        return self.client.get_workflow_status(self.run_id)

    def _events(self):
        return self.client.get_workflow_events(self.run_id)

    async def _own_events(self):
        """Up to a suspension, since the caller may answer that at any time."""
        events = await self._events()
        return list(takewhile(lambda event: event.event_type != "workflow_suspended", events))

    async def _report(self):
        lines = [*self.witness.faults, f"Cut {self.at}: {self.cut.value}", pformat(self.program)]
        lines += [f"{e.event_type} {e.event_data}"[:200] for e in await self._events()]
        return "\n".join(lines)


async def cut_everywhere(url, program, stride=1):
    """Returns how many cuts were made. With a stride, each kind of cut has its share of commits."""

    async def at_each_commit(number, cut):
        for made, at in enumerate(count(1 + number % stride, stride)):
            if not await Trial(client, url, program, cut, at).run():
                return made
        return None

    async with Client(url) as client:
        cuts = await asyncio.gather(*map(at_each_commit, count(), Cut), return_exceptions=True)
    for outcome in cuts:
        if isinstance(outcome, BaseException):
            raise outcome
    return sum(cuts)
