"""Who may use each route. A new route needs a line in RULES."""

import re

import pytest

from perdure.server import create_app
from tests.server.conftest import ROLES, as_key, refusal, serving

OPEN = {None, *ROLES}
ANY_KEY = set(ROLES)
READ = {"viewer", "client", "admin"}
ACT = {"client", "admin"}
WORK = {"worker", "admin"}
ADMIN = {"admin"}

RULES = {
    "GET /health": OPEN,
    "GET /metrics": READ,
    "GET /docs": READ,
    "GET /docs/{name}": READ,
    "GET /openapi.json": READ,
    "GET /workflows": READ,
    "GET /activities": READ,
    "GET /pipelines": READ,
    "POST /workflows/{name}/run": ACT,
    "POST /pipelines/{name}/run": ACT,
    "POST /workflows/{workflow}/signals/{name}": ACT,
    "POST /specs": ACT,
    "GET /runs": READ,
    "GET /runs/{run_id}": READ,
    "GET /runs/{run_id}/events": READ,
    "GET /runs/{run_id}/why": READ,
    "GET /runs/{run_id}/stream": READ,
    "GET /runs/{run_id}/steps/{step}/logs": READ,
    "GET /runs/{run_id}/result": ACT,
    "POST /runs/{run_id}/cancel": ACT,
    "POST /runs/{run_id}/resume": ACT,
    "POST /runs/{run_id}/fork": ACT,
    "POST /runs/{run_id}/signals/{name}": ACT,
    "POST /runs/{run_id}/queries/{name}": ACT,
    "POST /runs/{run_id}/updates/{name}": ACT,
    "POST /runs/{run_id}/approve": ACT,
    "GET /approvals": READ,
    "GET /schedules": READ,
    "POST /schedules": ACT,
    "GET /schedules/{schedule_id}": READ,
    "GET /schedules/{schedule_id}/history": READ,
    "POST /schedules/{schedule_id}/pause": ACT,
    "POST /schedules/{schedule_id}/resume": ACT,
    "POST /schedules/{schedule_id}/trigger": ACT,
    "POST /schedules/{schedule_id}/backfill": ACT,
    "DELETE /schedules/{schedule_id}": ACT,
    "GET /limits": READ,
    "PUT /queues/{queue}/limits": ADMIN,
    "DELETE /queues/{queue}/limits": ADMIN,
    "GET /workers": READ,
    "GET /keys": ADMIN,
    "POST /keys": ADMIN,
    "DELETE /keys/{name}": ADMIN,
    "POST /tasks/poll": WORK,
    "POST /tasks/{task_id}/heartbeat": WORK,
    "POST /tasks/{task_id}/complete": WORK,
    "POST /tasks/{task_id}/fail": WORK,
    "POST /store/hello": ANY_KEY,
    "POST /store/news": ANY_KEY,
    "POST /store/export": READ,
    "POST /store/fork": ACT,
    "POST /store/group": WORK,
    "POST /store/kafka_token": WORK,
    # Each call on the store has a rule of its own behind this one.
    "POST /store/{method}": ANY_KEY,
    # The dashboard
    "GET /": OPEN,
    "GET /ui/static/{name}": OPEN,
    "GET /sign-in": OPEN,
    "POST /sign-in": OPEN,
    "POST /sign-out": OPEN,
    "GET /ui": READ,
    "GET /ui/runs": READ,
    "POST /ui/cancel": ACT,
    "POST /ui/resume": ACT,
    "GET /ui/runs/{run_id}": READ,
    "POST /ui/runs/{run_id}/resume": ACT,
    "POST /ui/runs/{run_id}/fork": ACT,
    "POST /ui/runs/{run_id}/signal": ACT,
    "GET /ui/registry": READ,
    "GET /ui/registry/{kind}/{name}": READ,
    "GET /ui/start": ACT,
    "POST /ui/start": ACT,
    "GET /ui/schedules": READ,
    "GET /ui/schedules/{schedule_id}": READ,
    "GET /ui/schedule-form": ACT,
    "POST /ui/schedule-preview": READ,
    "POST /ui/schedule-form": ACT,
    "POST /ui/schedules/{schedule_id}/backfill": ACT,
    "POST /ui/schedules/{schedule_id}": ACT,
    "GET /ui/approvals": READ,
    "POST /ui/runs/{run_id}/decide": ACT,
    "GET /ui/workers": READ,
    "GET /ui/keys": ADMIN,
    "POST /ui/keys": ADMIN,
    "POST /ui/keys/{name}/revoke": ADMIN,
}


def ask(api, route, **options):
    method, path = route.split()
    return api.request(method, re.sub(r"{\w+}", "x", path), **options)


def test_every_route_has_a_rule():
    routes = create_app("sqlite:///:memory:").routes
    served = [f"{method} {route.path_format}" for route in routes for method in route.methods]
    assert set(served) == set(RULES) and len(served) == len(RULES)


async def test_each_role_reaches_its_routes_and_no_other(api, keys):
    for route, allowed in RULES.items():
        for role in OPEN:
            response = await ask(api, route, headers=as_key(keys[role]) if role else {})
            if role in allowed:
                assert response.status_code not in (401, 403, 405, 500), (route, role)
            else:
                assert response.status_code == (403 if role else 401), (route, role)


async def test_a_wrong_or_revoked_key_reaches_only_what_is_open(api):
    revoked = await api.client.create_key("old", "admin")
    await api.client.revoke_key("old")
    for route, allowed in RULES.items():
        for key in revoked, "pdk_wrong":
            response = await ask(api, route, headers=as_key(key))
            assert (response.status_code == 401) == (None not in allowed), route


@pytest.mark.parametrize("trust_local", [True, False])
async def test_a_local_user_needs_a_key_only_to_work_if_trusted(sqlite_url, trust_local):
    async with serving(sqlite_url, trust_local=trust_local) as api:
        for route, allowed in RULES.items():
            gets_in = None in allowed or (trust_local and allowed != WORK)
            assert ((await ask(api, route)).status_code not in (401, 403)) == gets_in, route


async def test_the_key_is_looked_at_before_the_parameters(api, keys):
    refusal(await api.get("/runs?limit=many"), 401)
    refusal(await api.get("/runs?limit=many", headers=as_key(keys["worker"])), 403)
    assert "limit" in refusal(await api.get("/runs?limit=x", headers=as_key(keys["viewer"])), 422)
