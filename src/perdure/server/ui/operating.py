"""The pages of approvals, workers and keys."""

from typing import Annotated

from fastapi import Query, Response

from perdure.model.errors import InvalidInput
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui.forms import approval_fields, read_approval
from perdure.server.ui.pages import MOST_APPROVALS, Done, Pages, read_form, render, survey

routes = Pages()


@routes.add("GET /ui/approvals", Need.READ)
async def approvals_page(call: Call, assignee: str = "") -> Response:
    assignee = assignee.strip()
    found = await call.client.list_approvals(assignee=assignee or None, limit=MOST_APPROVALS)
    approvals = [(each, approval_fields(each.form)) for each in found]
    return await render(call, "approvals", approvals=approvals, assignee=assignee)


@routes.add("POST /ui/runs/{run_id}/decide", Need.ACT)
async def decide_from_page(call: Call, run_id: str, step: Annotated[int, Query(ge=0)]) -> Done:
    form, gate = await read_form(call), await call.client._gate(run_id, None, step)
    if form.get("decision") not in ("approve", "reject"):
        raise InvalidInput("choose to approve or to reject")
    approved = form["decision"] == "approve"
    await call.client.approve_workflow(
        run_id,
        approved,
        step_id=step,
        by=call.key.name,
        comment=form.get("comment", "").strip() or None,
        data=read_approval(gate.form, form) if approved and gate.form is not None else None,
    )
    return Done("Approved" if approved else "Rejected")


@routes.add("GET /ui/workers", Need.READ)
async def workers_page(call: Call) -> Response:
    workers, loads = await call.client.list_workers(), await survey(call).loads()
    limits = await call.client.list_limits()
    return await render(call, "workers", workers=workers, loads=loads, limits=limits)


@routes.add("GET /ui/keys", Need.ADMINISTER)
async def keys_page(call: Call) -> Response:
    return await render(call, "keys", keys=await call.client.list_keys())


@routes.add("POST /ui/keys", Need.ADMINISTER)
async def create_key_from_page(call: Call) -> Done:
    form = await read_form(call)
    name, role = form.get("name", "").strip(), form.get("role", "client")
    queues = [queue.strip() for queue in form.get("queues", "").split(",") if queue.strip()]
    limited = queues if queues and role == "worker" else None
    return Done(secret=await call.client.create_key(name, role, queues=limited))


@routes.add("POST /ui/keys/{name}/revoke", Need.ADMINISTER)
async def revoke_key_from_page(call: Call, name: str) -> Done:
    await call.client.revoke_key(name)
    call.request.app.state.doorkeeper.forget()
    return Done("Revoked")
