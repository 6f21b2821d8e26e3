import logging
from dataclasses import dataclass
from urllib.parse import urlencode

import pydantic
import pytest

from perdure import WorkflowFailed, activity, current_activity, workflow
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


async def test_a_log_call_with_a_bad_format_does_not_fail_the_run(sqlite_client, caplog):
    @workflow
    async def main(ctx):
        ctx.logger.warning("%d items", TOKEN)
        return "done"

    assert await sqlite_client.run_workflow(main, metadata={"auth": TOKEN}) == "done"
    assert "%d items" in caplog.text and "s3cr3t" not in caplog.text
