"""The client's calls that reach into a run: signals, updates, queries, approvals and streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from perdure.authoring.messages import Handler, HandlerKind, find_handler, handled_names
from perdure.authoring.questions import answer
from perdure.client import starting
from perdure.client.base import ClientBase, definition_for, read_entries
from perdure.core.loop import outside_tasks
from perdure.core.mismatch import Mismatch
from perdure.model import codec
from perdure.model.errors import (
    InvalidInput,
    RunConflict,
    RunNotFound,
    WorkflowSuspended,
    did_you_mean,
)
from perdure.model.exceptions import readable
from perdure.model.journal import (
    EMPTY,
    Answered,
    Completed,
    Created,
    Ended,
    Entry,
    Question,
    Signalled,
    UpdateRequested,
    encode_entries,
)
from perdure.model.lanes import UNLIMITED
from perdure.model.limits import MAX_PAGE, check_name, check_page
from perdure.model.records import RunRecord, new_token
from perdure.model.status import FINISHED, STOPPED, Status
from perdure.model.times import Duration, to_datetime, to_timeout
from perdure.model.views import Approval, StreamItem
from perdure.model.writes import Forget, Gate, NewRun, Outcome, Send, Turn, Verdict, first_turn
from perdure.store.link import Pace

# How long a query waits for a live worker to take in the signals that were sent before it.
_CATCH_UP_SECONDS = 5.0
_QUERY_SECONDS = 30.0


def _name_of(kind: HandlerKind, handler: str | Callable[..., Any]) -> str:
    mark = getattr(handler, "__perdure_handler__", (kind, handler))
    return check_name(f"a {kind}'s name", mark[1])


class Messaging(ClientBase):
    async def signal_workflow(
        self,
        run_id: str,
        name: str | Callable[..., Any],
        value: Any = None,
        *,
        dedup_id: str | None = None,
    ) -> None:
        """Returns once the signal is on disk. A repeated `dedup_id` has no second effect."""
        name = _name_of("signal", name)
        if ("signal", name) in handled_names:
            await self._check("signal", await self._record(run_id), name, value)
        now = (await self._open()).store.now()
        await self._send(run_id, Signalled(now, name, Raw(codec.dump(value))), dedup_id)

    async def signal_or_start_workflow(
        self,
        workflow: object,
        run_id: str,
        name: str | Callable[..., Any],
        value: Any = None,
        *,
        input_data: Any = None,
        dedup_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        queue: str | None = None,
    ) -> None:
        """Signal the run, starting it in the same transaction if there is none with the id."""
        store, name = (await self._open()).store, _name_of("signal", name)
        target = await starting.resolve(store, workflow, input_data, False, None)
        if target.definition and (handler := target.definition.handlers.get(("signal", name))):
            handler.check(value)
        run_id, new, created = starting.prepare(store, target, run_id, metadata, queue, 0)
        start = first_turn(run_id, new, encode_entries([created]), new.created_at)
        message = Signalled(created.at, name, Raw(codec.dump(value)))
        await self._send(run_id, message, dedup_id, start=start)

    async def update_workflow(
        self,
        run_id: str,
        name: str | Callable[..., Any],
        value: Any = None,
        *,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """The answer of the run's `@update` method, or its error."""
        name, limit = _name_of("update", name), to_timeout(timeout)
        handler = await self._check("update", await self._record(run_id), name, value)
        request_id, now = dedup_id or f"{new_token():x}", (await self._open()).store.now()
        request = UpdateRequested(now, name, Raw(codec.dump(value)), request_id)
        verdict = await self._send(run_id, request, dedup_id)
        answered = None
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                seq = 0 if verdict.outcome is Outcome.REPEATED else verdict.seq
                answered = await self._answer_to(run_id, request, seq)
        if answered is None:
            why = await self._hold_up(run_id) or "it is stored and may still take effect"
            raise TimeoutError(f"after {limit:g}s, the update {name!r} has no answer: {why}")
        if answered.failure is not None:
            raise answered.failure.rebuild()
        return _load(answered.value, handler)

    async def _answer_to(self, run_id: str, request: UpdateRequested, seq: int) -> Answered:
        pace = Pace(0.1)
        pace.news()
        while True:
            await pace.sleep()
            run, journal, seq = await self._journal(run_id, seq)
            for entry in read_entries(run_id, journal):
                if type(entry) is Answered and entry.id == request.id:
                    return entry
            if run.status is Status.SUSPENDED:
                raise WorkflowSuspended(run_id, f"run {run_id} is suspended: {run.detail}")
            if run.status in FINISHED:
                ended = f"run {run_id} ended as {run.status}"
                raise RunConflict(f"{ended} before the update {request.name!r}")

    async def query_workflow(
        self,
        run_id: str,
        name: str | Callable[..., Any],
        value: Any = None,
        *,
        timeout: Duration = _QUERY_SECONDS,
    ) -> Any:
        """The answer of the run's `@query` method, also for a run that has finished.

        With the workflow's code, this process replays the run; without it, a worker does.
        """
        name, run = _name_of("query", name), await self._record(run_id)
        handler, data = await self._check("query", run, name, value), Raw(codec.dump(value))
        await self._catch_up(run)
        # A server withholds a run's secrets, and without them it cannot be replayed.
        if handler is None or ((await self._open()).remote and await self._masking(run_id)):
            return _load(await self._ask_a_worker(run, name, data, to_timeout(timeout)), handler)
        _, journal, _ = await self._journal(run_id)
        find = partial(definition_for, run.lane, required=True)
        try:
            answered = await outside_tasks(lambda: answer(run_id, journal, find, name, data))
        except Mismatch as mismatch:
            raise RunConflict(f"run {run_id}: {mismatch}") from None
        return _load(Raw(answered), handler)

    async def _catch_up(self, run: RunRecord) -> None:
        sent, pace, until = run.mail_sent, Pace(0.05), time.monotonic() + _CATCH_UP_SECONDS
        pace.news()
        while run.mail_taken < sent and run.status not in STOPPED and time.monotonic() < until:
            is_asleep = run.due_at is not None and run.due_at > (await self._open()).store.now()
            if is_asleep or (run.owner is None and await self._hold_up(run.run_id)):
                return
            await pace.sleep()
            run = await self._record(run.run_id)

    async def _ask_a_worker(self, run: RunRecord, name: str, data: Raw, limit: float | None) -> Raw:
        link = await self._open()
        now, nonce = link.store.now(), new_token()
        ask_id, new = (
            starting.new_run_id(now, nonce),
            NewRun(replace(run.lane, flow=UNLIMITED), now, nonce, listed=False),
        )
        created = Created(now, data, EMPTY, 0, question=Question(run.run_id, name))
        # Due long ago, so that it comes before a backlog.
        await link.batcher.write(first_turn(ask_id, new, encode_entries([created]), 0))
        try:
            _, last = await self._wait(ask_id, limit)
        except TimeoutError:
            why = await self._hold_up(ask_id) or "no worker was free"
            raise TimeoutError(
                f"after {limit:g}s, the query {name!r} of run {run.run_id} has no answer: {why}"
            ) from None
        finally:
            link.batcher.submit(Forget(ask_id), lambda _: None)
        if type(last) is not Ended:
            raise RunConflict(f"run {run.run_id} could not be queried")
        if last.failure is not None:
            raise last.failure.rebuild()
        return last.value

    async def _check(
        self, kind: HandlerKind, run: RunRecord, name: str, value: Any
    ) -> Handler | None:
        """Refuse a message that this process can tell the run would reject."""
        definition = definition_for(run.lane)
        if definition is None or (kind == "signal" and (kind, name) not in definition.handlers):
            return None
        handler = find_handler(definition.handlers, kind, name, definition.name)
        handler.check(value)
        return handler

    async def _send(
        self, run_id: str, entry: Entry, dedup_id: str | None, start: Turn | None = None
    ) -> Verdict:
        kind = "update" if type(entry) is UpdateRequested else "signal"
        key = (
            f"{new_token():x}" if dedup_id is None else f"{kind} {check_name('dedup_id', dedup_id)}"
        )
        body = encode_entries([entry])
        send = Send(check_name("a run id", run_id), key, dedup_id is None, body, start=start)
        verdict = await (await self._open()).send(send)
        if verdict.outcome is Outcome.NOT_FOUND:
            raise RunNotFound(run_id)
        if verdict.outcome is Outcome.EXISTS:
            raise RunConflict(f"run {run_id!r} already exists, as a run of another workflow")
        if verdict.outcome is Outcome.REFUSED:
            raise RunConflict(f"run {run_id} has finished ({verdict.status}) and takes no {kind}")
        return verdict

    # People

    async def list_approvals(
        self, *, run_id: str | None = None, assignee: str | None = None, limit: int = 1000
    ) -> list[Approval]:
        """Open approvals, oldest first."""
        run_id = None if run_id is None else check_name("a run id", run_id)
        assignee = None if assignee is None else check_name("an assignee", assignee)
        gates = await (await self._open()).store.gates(run_id, assignee, check_page(limit))
        return [_approval(gate) for gate in gates]

    async def approve_workflow(
        self,
        run_id: str,
        approved: bool = True,
        *,
        name: str | None = None,
        by: str | None = None,
        comment: str | None = None,
        data: Any = None,
        step_id: int | None = None,
    ) -> None:
        """Decide an open approval. The first valid answer wins; a later one is a `RunConflict`."""
        if type(approved) is not bool:
            raise InvalidInput(f"approved must be True or False, not {approved!r:.60}")
        link, gate = await self._open(), await self._gate(run_id, name, step_id)
        if gate.form is not None and (approved or data is not None):
            from perdure.client.schemas import check_form

            check_form(f"approval {gate.name!r}: data", data, gate.form)
        decision = {
            "approved": approved,
            "by": None if by is None else check_name("by", by),
            "comment": None if comment is None else readable(str(comment)),
            "data": data,
            # The entry's own time becomes that at which a worker takes it in.
            "at": link.store.now(),
        }
        outcome = Completed(link.store.now(), gate.step, Raw(codec.dump(decision)))
        send = Send(run_id, f"{new_token():x}", True, encode_entries([outcome]), gate.step)
        if (await link.batcher.write(send)).outcome is not Outcome.DONE:
            raise RunConflict(f"the approval {gate.name!r} of run {run_id} is no longer open")

    async def _gate(self, run_id: str, name: str | None, step: int | None) -> Gate:
        gates = await (await self._open()).store.gates(
            check_name("a run id", run_id), None, MAX_PAGE
        )
        found = [g for g in gates if name in (None, g.name) and step in (None, g.step)]
        if len(found) == 1:
            return found[0]
        if found:
            choices = ", ".join(f"{gate.name!r} (step {gate.step})" for gate in found[:10])
            raise InvalidInput(f"run {run_id} has several open approvals; choose one of {choices}")
        run = await self._record(run_id)
        advice = did_you_mean(name or "", (gate.name for gate in gates))
        which = "" if name is None else f" named {name!r}"
        raise RunConflict(f"run {run_id} is {run.status} and has no open approval{which}.{advice}")

    # Output

    async def stream_workflow(
        self, run_id: str, after: int | None = None
    ) -> AsyncIterator[StreamItem]:
        """What the run emits, from the cursor `after` on, until it stops.

        An item with `abandoned` says that its step is running again: drop that step's earlier
        items. Items that were abandoned before they are read are left out.
        """
        if after is not None and (type(after) is not int or not 0 <= after < 2**62):
            raise InvalidInput(f"after must be the cursor of an item, not {after!r:.60}")
        store, pace, cursor = (await self._open()).store, Pace(0.05), after or 0
        voided = await store.voided(check_name("a run id", run_id), cursor)
        shown: set[int] = set()
        while True:
            page = await store.read_stream(run_id, cursor)
            if page is None:
                raise RunNotFound(run_id)
            numbered = list(enumerate(page.chunks, cursor + 1))
            for seq, chunk in numbered:
                if chunk.value is None:
                    voided[chunk.step] = max(seq, voided.get(chunk.step, 0))
            for cursor, chunk in numbered:
                at, step = to_datetime(chunk.at), chunk.step or None
                if chunk.value is not None and cursor > voided.get(chunk.step, 0):
                    shown.add(chunk.step)
                    yield StreamItem(cursor, at, step, codec.load(chunk.value, strict=False))
                elif chunk.value is None and (after or chunk.step in shown):
                    shown.discard(chunk.step)
                    yield StreamItem(cursor, at, step, None, abandoned=True)
            if numbered:
                pace.news()
            if cursor >= page.end or not numbered:
                if page.stopped:
                    return
                await pace.sleep()


def _load(data: Raw, handler: Handler | None) -> Any:
    return codec.load(data, handler.signature.hints["return"] if handler else Any, strict=False)


def _approval(gate: Gate) -> Approval:
    return Approval(
        run_id=gate.run_id,
        step_id=gate.step,
        workflow_name=gate.workflow,
        name=gate.name,
        message=gate.message,
        assignee=gate.assignee,
        form=gate.form,
        requested_at=to_datetime(gate.opened_at),
        expires_at=None if gate.due_at is None else to_datetime(gate.due_at),
    )
