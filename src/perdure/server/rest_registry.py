"""The REST API for what runs can be started from."""

import asyncio
from operator import attrgetter

from msgspec import Struct

from perdure.client.specs import call_problems, shell_problems
from perdure.model.records import DefinitionInfo
from perdure.server.access import Need
from perdure.server.paging import Before, LimitOrAll, page
from perdure.server.routing import Call, Routes
from perdure.specs.checks import Problem
from perdure.specs.model import Spec
from perdure.specs.reader import parse_pipeline

routes = Routes("registry")


class Deployed(Struct):
    name: str
    version: str


async def _definitions(call: Call, kind: str) -> list[DefinitionInfo]:
    return [info for info in await call.client.list_definitions() if info.kind == kind]


async def _latest(call: Call, kind: str) -> list[DefinitionInfo]:
    return list({info.name: info for info in await _definitions(call, kind)}.values())


@routes.add("GET /workflows", Need.READ)
async def list_workflows(
    call: Call, limit: LimitOrAll = None, before: Before = None
) -> list[DefinitionInfo]:
    """Every registered version of every workflow, with the schema of its input."""
    return page(await _definitions(call, "workflow"), attrgetter("name"), limit, before)


@routes.add("GET /activities", Need.READ)
async def list_activities(
    call: Call, limit: LimitOrAll = None, before: Before = None
) -> list[DefinitionInfo]:
    return page(await _latest(call, "activity"), attrgetter("name"), limit, before)


@routes.add("GET /pipelines", Need.READ)
async def list_pipelines(
    call: Call, limit: LimitOrAll = None, before: Before = None
) -> list[DefinitionInfo]:
    pipelines = [info for info in await _latest(call, "workflow") if info.source == "pipeline"]
    return page(pipelines, attrgetter("name"), limit, before)


@routes.add("POST /specs", Need.ACT)
async def deploy_spec(call: Call, body: bytes, allow_unknown: bool = False) -> Deployed:
    """The body is a spec's YAML file, or the same keys as JSON."""
    known = await call.client.list_definitions()

    def problems(spec: Spec) -> list[Problem]:
        return [*shell_problems(spec), *call_problems(spec, known, allow_unknown)]

    spec = await asyncio.to_thread(parse_pipeline, body, "the body", problems)
    return Deployed(spec.name, await call.client.deploy_spec(spec, allow_unknown=True))
