"""What is registered, and starting it."""

from collections import Counter
from typing import Literal

from fastapi import Response

from perdure.model.errors import RunConflict, UnknownWorkflow, did_you_mean
from perdure.model.lanes import Lane
from perdure.model.records import DefinitionInfo
from perdure.model.times import parse_duration
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui import graph
from perdure.server.ui.forms import fields_of, read_input
from perdure.server.ui.pages import Done, Pages, go_to, read_form, render

routes = Pages()
Kind = Literal["workflow", "activity"]


async def versions_of(call: Call, name: str, kind: str = "workflow") -> list[DefinitionInfo]:
    """Latest first."""
    known = [info for info in await call.client.list_definitions() if info.kind == kind]
    if not (found := [info for info in reversed(known) if info.name == name]):
        advice = did_you_mean(name[:200], {info.name for info in known})
        raise UnknownWorkflow(f"no {kind} is named {name!r:.200}.{advice}")
    return found


@routes.add("GET /ui/registry", Need.READ)
async def registry_page(call: Call, show: str = "") -> Response:
    known = await call.client.list_definitions()
    latest = {(info.kind, info.name): info for info in known}
    offers = [peer.offer for peer in await call.link.store.peers() if peer.alive]
    return await render(
        call,
        "registry",
        show=show,
        definitions=list(latest.values()),
        versions=Counter((info.kind, info.name) for info in known),
        workers={
            key: sum(offer.covers(Lane(*key, info.version, info.queue)) for offer in offers)
            for key, info in latest.items()
        },
    )


@routes.add("GET /ui/registry/{kind}/{name}", Need.READ)
async def definition_page(call: Call, kind: Kind, name: str, version: str = "") -> Response:
    versions = await versions_of(call, name, kind)
    info = next((each for each in versions if each.version == version), versions[0])
    spec = await call.link.store.get_spec(name, info.version) if info.source != "code" else None
    return await render(
        call,
        "definition",
        info=info,
        versions=versions,
        fields=fields_of(info.input_schema, info.masked),
        graph=graph.draw(spec.body) if spec else None,
        runs=await call.client.list_workflows(name=name, limit=10),
        now=call.link.store.now(),
    )


async def choose_workflow(call: Call, name: str, kind: str = "workflow") -> dict[str, object]:
    """What a form needs to offer the workflows, and the input of the chosen one."""
    known = await call.client.list_definitions()
    names = sorted({info.name for info in known if info.kind == "workflow"})
    info = (await versions_of(call, name or names[0], kind))[0] if name or names else None
    fields = fields_of(info.input_schema, info.masked) if info else []
    return {"names": names, "info": info, "fields": fields}


@routes.add("GET /ui/start", Need.ACT)
async def start_page(call: Call, workflow: str = "") -> Response:
    return await render(call, "start", **await choose_workflow(call, workflow))


@routes.add("POST /ui/start", Need.ACT)
async def start_from_page(call: Call) -> Done:
    form = await read_form(call)
    info = (await versions_of(call, form.get("workflow", "")))[0]
    run_id, queue, delay = (form.get(name, "").strip() for name in ("run_id", "queue", "delay"))
    if run_id.isprintable() and await call.link.store.get_run(run_id):
        raise RunConflict(f"a run has the id {run_id!r} already")
    run_id = await call.client.start_workflow(
        info.name,
        read_input(fields_of(info.input_schema), form),
        run_id=run_id or None,
        queue=queue or None,
        delay=parse_duration(delay) if delay else 0,
    )
    return go_to(call, "runs", run_id)
