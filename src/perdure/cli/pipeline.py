"""What `perdure run` does for a pipeline file. Only that loads this module, and YAML with it."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from perdure import Client, DefinitionInfo, Event, RunStatus, Status
from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.cli.output import note, printable, shorten
from perdure.cli.session import command
from perdure.cli.verbs.inspect import show_steps
from perdure.client.specs import call_problems, store_pipeline, stored_pipeline
from perdure.specs.checks import Problem
from perdure.specs.definition import define
from perdure.specs.model import Child, Spec, Task, walk
from perdure.specs.reader import read_pipeline

_TAIL_LINES = 20
_MOST_TAILS = 5


def _task_problems(known: list[DefinitionInfo], spec: Spec) -> Iterator[Problem]:
    for problem in call_problems(spec, known, allow_unknown=False):
        if type(problem.node) is Task:
            way = " Pass its code with --import-workflows." * ("registered" in problem.message)
            yield problem._replace(message=problem.message + way)


class PipelineFile:
    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        self._imported = [definition.info for definition in registry]
        self._spec = read_pipeline(
            self._path, partial(call_problems, known=self._imported, allow_unknown=True)
        )
        self._kinds = set(map(type, walk(self._spec.steps)))
        self.definition: Definition = define(self._spec, from_file=True)
        # The pipelines folder is read only where a child may be in it.
        self.others: list[str] | None = None if Child in self._kinds else []

    async def prepare(self, client: Client, earlier: RunStatus | None) -> Definition:
        """Has this process serve the file, or the version of it that `earlier` started with."""
        definition = self.definition
        if earlier is None:
            if Task in self._kinds:
                known = [*await client.list_definitions(), *self._imported]
                if any(_task_problems(known, self._spec)):
                    read_pipeline(self._path, partial(_task_problems, known))  # for the lines
            await store_pipeline(client, self._spec, definition)
        elif earlier.version != definition.version:
            definition = await stored_pipeline(client, definition.name, earlier.version or "")
            self.others = None
            changed = f"{self._path} has changed; this run keeps the version that it started with."
            note(printable(changed))
        registry.add(definition)
        return definition

    @staticmethod
    async def watch(client: Client, run_id: str) -> AsyncIterator[list[Event]]:
        """Like `watch_workflow`, but it ends with the run and not at the next poll after that."""
        batches = client.watch_workflow(run_id)
        told = len(first := await anext(batches))
        yield first
        ended = asyncio.ensure_future(client.get_workflow_result(run_id))
        waits: list[asyncio.Future[Any]] = [ended]
        try:
            while True:
                waits[1:] = [batch := asyncio.ensure_future(anext(batches, None))]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                if not batch.done():
                    break
                if (events := batch.result()) is None:
                    return
                told += len(events)
                yield events
        finally:
            for each in waits:
                each.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
        yield (await client.get_workflow_events(run_id))[told:]

    async def show_summary(self, client: Client, run_id: str) -> None:
        steps = (await client.get_workflow_status(run_id)).steps
        if steps:
            show_steps(steps)
        failed = [step.name for step in steps if step.status is Status.FAILED and step.step_id]
        tails = dict.fromkeys(failed[:_MOST_TAILS], "")
        if not tails:
            return
        attempts: dict[str, int] = {}
        async for piece in client.read_logs(run_id):
            if piece.step in tails:
                so_far = tails[piece.step] if attempts.get(piece.step) == piece.attempt else ""
                tails[piece.step] = (so_far + piece.text)[-64 * 1024 :]
                attempts[piece.step] = piece.attempt
        for name, text in tails.items():
            if lines := [shorten(line, 500) or "" for line in text.splitlines()[-_TAIL_LINES:]]:
                note(printable(f"The end of {command('logs', run_id, name)}:"))
                note("\n".join(f"  {printable(line.expandtabs())}" for line in lines))
