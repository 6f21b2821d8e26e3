import logging
import traceback
from dataclasses import dataclass
from urllib.parse import urlencode

import pydantic
import pytest

from perdure import BusinessError, WorkflowFailed, activity, current_activity, workflow
from tests.engine.helpers import at_once

TOKEN = 's3cr3t/t0ken+"é'


@dataclass
class Login:
    token: str


@pytest.mark.parametrize(
    "held",
    [TOKEN, f"Bearer {TOKEN}", {"in": [TOKEN]}, Login(TOKEN), pydantic.SecretStr(TOKEN)],
    ids=["plain", "bearer", "nested", "record", "secret"],
)
async def test_metadata_reaches_steps_and_nothing_that_is_shown(sqlite_client, caplog, held):
    caplog.set_level(logging.DEBUG, "perdure")
    received = []

    @activity
    async def echo(text):
        received.append(current_activity().metadata["auth"])
        return text

    @activity(retry_policy=at_once(1))
    async def call(token):
        raise OSError(f"401 for {token!r} at /?{urlencode({'key': token})}")

    @workflow(retry_policy=at_once(1))
    async def main(ctx):
        ctx.logger.info("%s and %s", ctx.metadata, TOKEN)
        await echo("x" * 105 + TOKEN)
        try:
            await call(TOKEN)
        except OSError:
            ctx.logger.exception("no luck")
            raise

    with pytest.raises(WorkflowFailed) as failed:
        await sqlite_client.run_workflow(main, run_id="r", metadata={"auth": held})
    status = await sqlite_client.get_workflow_status("r")
    events, runs = (
        await sqlite_client.get_workflow_events("r"),
        await sqlite_client.list_workflows(),
    )
    assert received == [held] and status.metadata == {"auth": "***"}
    for shown in status, events, runs, failed.value, caplog.text:
        assert "401" in str(shown) and "s3cr3t" not in str(shown)


@dataclass
class Session:
    account_id: int
    parts: tuple


async def test_metadata_that_is_also_input_or_result_is_masked_in_the_status(sqlite_client):
    @workflow
    async def main(login: Login, account: int) -> Session:
        return Session(account, (f"Bearer {login.token}", login.token.encode(), {login.token: 1}))

    data = {"login": Login(TOKEN), "account": 123456789}
    metadata = {"auth": TOKEN, "account": 123456789, "search_by": "account_id"}
    result = await sqlite_client.run_workflow(main, data, run_id="r", metadata=metadata)
    status = await sqlite_client.get_workflow_status("r")
    assert result == Session(123456789, (f"Bearer {TOKEN}", TOKEN.encode(), {TOKEN: 1}))
    assert status.input_data == {"login": Login("***"), "account": "***"}
    assert status.result == Session("***", ("Bearer ***", "***", {"***": 1}))


async def test_metadata_that_is_also_input_is_masked_in_a_schedule(sqlite_client):
    @workflow
    async def main(login: Login): ...

    data, metadata = {"login": Login(TOKEN)}, {"auth": TOKEN}
    await sqlite_client.schedule_workflow(main, "0 9 29 2 *", data, metadata=metadata)
    (schedule,) = await sqlite_client.list_schedules()
    assert schedule.input_data == {"login": Login("***")}


async def test_the_cause_of_a_failure_is_masked_for_the_client_and_whole_for_a_parent(
    sqlite_client,
):
    seen = []

    @workflow
    async def child():
        raise BusinessError("denied", f"for {TOKEN}", {"sent": [TOKEN]}) from OSError(TOKEN)

    @workflow
    async def main():
        try:
            await child()
        except BusinessError as error:
            seen.append(error.details)
            raise

    with pytest.raises(WorkflowFailed) as failed:
        await sqlite_client.run_workflow(main, metadata={"auth": TOKEN})
    cause = failed.value.__cause__
    assert seen == [{"sent": [TOKEN]}]
    assert (type(cause), cause.name, cause.details) == (BusinessError, "denied", {"sent": ["***"]})
    assert "s3cr3t" not in repr(cause) + "".join(traceback.format_exception(failed.value))


async def test_a_log_call_with_a_bad_format_does_not_fail_the_run(sqlite_client, caplog):
    @workflow
    async def main(ctx):
        ctx.logger.warning("%d items", TOKEN)
        return "done"

    assert await sqlite_client.run_workflow(main, metadata={"auth": TOKEN}) == "done"
    assert "%d items" in caplog.text and "s3cr3t" not in caplog.text


async def test_a_failure_that_quotes_no_metadata_is_stored_once(sqlite_client):
    @workflow
    async def broken():
        raise ValueError("out of stock")

    run = await sqlite_client.start_workflow(broken, metadata={"token": TOKEN})
    with pytest.raises(WorkflowFailed):
        await sqlite_client.get_workflow_result(run)
    assert str(await sqlite_client.export_workflow(run)).count("builtins:ValueError") == 1
