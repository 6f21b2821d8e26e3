"""Answers a query for a client that lacks the workflow's code."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING

from msgspec import Raw

from perdure.authoring.questions import answer
from perdure.core.execution import Execution, Interrupted
from perdure.model.errors import RunNotFound
from perdure.model.failure import Failure
from perdure.model.journal import Created, Ended
from perdure.model.lanes import Lane
from perdure.model.status import Status

if TYPE_CHECKING:
    from perdure.worker.host import Host


async def answer_question(
    host: "Host", lane: Lane, created: Created, done: Callable[[Ended], None]
) -> None:
    question = created.question
    assert question is not None

    def fail(error: BaseException) -> None:
        done(Ended(host.now(), Status.FAILED, failure=Failure.of(error)))

    try:
        found = await host.link.store.read_journal(question.run_id)
    except Exception as error:
        fail(error)
        return

    def watch(execution: Execution) -> None:
        host.watchdog.watched = execution

    def work() -> None:
        try:
            try:
                if found is None:
                    raise RunNotFound(question.run_id)
                find = lambda origin: host.definition(lane, origin)  # noqa: E731
                data = answer(question.run_id, found[1], find, question.name, created.input, watch)
            finally:
                host.watchdog.leave()
        except (Exception, Interrupted) as error:
            fail(error)
        else:
            done(Ended(host.now(), Status.SUCCESS, Raw(data)))

    asyncio.get_running_loop().call_soon(work, context=Context())
