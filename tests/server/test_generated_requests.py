"""Schemathesis makes requests from the OpenAPI document, valid ones and others."""

import asyncio

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from perdure import workflow
from tests.server.conftest import as_key

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]
EXAMPLES = 4


def explore(url, headers):
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json", headers=headers)
    operations = [found.ok() for found in schema.get_all_operations()]
    for operation in operations:
        requests = st.one_of(
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        )

        @seed(7)
        @settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(requests, st.booleans())
        def attempt(case, is_stranger):
            # Most requests must name what exists, to get past the first check.
            if not is_stranger:
                case.path_parameters = dict.fromkeys(case.path_parameters or (), "known")
            if isinstance(case.body, dict) and "workflow_name" in case.body:
                case.body["workflow_name"] = "known"
            if case.path == "/tasks/poll" and isinstance(case.body, dict):
                case.body["wait"] = 0
            case.call_and_validate(base_url=url, headers=headers, checks=CHECKS)

        attempt()
    return len(operations)


async def test_no_request_gets_a_server_error_or_an_undocumented_answer(api, keys):
    @workflow
    async def known(ctx):
        ctx.emit(1)

    await api.client.run_workflow(known, run_id="known")
    await api.client.schedule_workflow(known, "0 0 1 1 *", schedule_id="known")
    assert await asyncio.to_thread(explore, api.url, as_key(keys["admin"])) >= 40
