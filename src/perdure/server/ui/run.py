"""The page of one run, and its actions."""

from typing import Annotated, Any, Literal

from fastapi import Query, Response

from perdure.client import describing
from perdure.model import codec
from perdure.model.history import load_metadata
from perdure.model.masking import Metadata
from perdure.model.status import STOPPED, Status
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui import graph, timeline
from perdure.server.ui.forms import approval_fields
from perdure.server.ui.output import read_output
from perdure.server.ui.pages import Done, Form, Pages, go_to, paged, read_form, render

routes = Pages()
_ROWS = 100
_MOST_CHILDREN = 20
_SHOWN = {
    "failed": (Status.FAILED, Status.FAILED_IGNORED),
    "open": (Status.RUNNING, Status.WAITING, Status.PENDING),
}


async def _secrets(call: Call, run_id: str) -> Metadata:
    """None for a damaged journal, of which the page shows nothing."""
    first = await call.link.store.first_entry(run_id)
    history = describing.read_history(first[1]) if first else None
    return load_metadata(history.created) if history else Metadata()


@routes.add("GET /ui/runs/{run_id}", Need.READ)
async def run_page(
    call: Call,
    run_id: str,
    tab: Literal["timeline", "output", "events"] = "timeline",
    page: Annotated[int, Query(ge=0, le=10**9)] = 0,
    step: str = "",
    show: Literal["", "failed", "open"] = "",
) -> Response:
    client, store = call.client, call.link.store
    run = await client.get_workflow_status(run_id)
    is_live, now = run.status not in STOPPED, store.now()
    values: dict[str, Any]
    if tab == "events":
        values = paged(await client.get_workflow_events(run_id), _ROWS, page, from_end=is_live)
    elif tab == "output":
        names = {each.step_id: each.name for each in run.steps if each.step_id}
        blocks, earlier = await read_output(store, run_id, names, page)
        values = {"blocks": blocks, "earlier": earlier, "page": page}
    else:
        history = describing.read_history((await client._journal(run_id))[1])
        rows = timeline.rows_of(history, run) if history else []
        rows = [
            row for row in rows if step in row.name and (not show or row.status in _SHOWN[show])
        ]
        values = paged(rows, _ROWS, page, from_end=is_live)
        values["rows"] = timeline.drawn(values["rows"], history, run) if history else []
        values["first"] = min((row.start for row in values["rows"]), default=now)
        values["last"] = max((row.end or now for row in values["rows"]), default=now)
        spec = await store.get_spec(run.workflow_name, run.version) if run.version else None
        values["graph"] = drawn = graph.draw(spec.body) if spec else None
        values["statuses"] = drawn.statuses(run.steps, run.status) if drawn else {}
    why = await client.why(run_id) if is_live else ""
    has_children = any(each.child_run_id for each in run.steps)
    approvals = await client.list_approvals(run_id=run_id, limit=10)
    return await render(
        call,
        "run",
        run=run,
        why=why.replace(f"Run {run_id}", "It", 1),
        now=now,
        secrets=await _secrets(call, run_id),
        tab=tab,
        step=step,
        show=show,
        approvals=[(each, approval_fields(each.form)) for each in approvals],
        children=await client.list_workflows(parent_run_id=run_id, limit=_MOST_CHILDREN)
        if has_children
        else [],
        most_children=_MOST_CHILDREN,
        **values,
    )


def _from_step(form: Form) -> str | None:
    return form.get("from_step", "").strip() or None


def _json(form: Form, name: str) -> Any:
    text = form.get(name, "").strip()
    return codec.parse_json(text, f"the {name}") if text else None


@routes.add("POST /ui/runs/{run_id}/resume", Need.ACT)
async def resume_from_page(call: Call, run_id: str) -> Done:
    await call.client.resume_workflow(run_id, _from_step(await read_form(call)))
    return Done("Resumed")


@routes.add("POST /ui/runs/{run_id}/fork", Need.ACT)
async def fork_from_page(call: Call, run_id: str) -> Done:
    form = await read_form(call)
    fork_id = await call.client.fork_workflow(run_id, _from_step(form), _json(form, "input"))
    return go_to(call, "runs", fork_id)


@routes.add("POST /ui/runs/{run_id}/signal", Need.ACT)
async def signal_from_page(call: Call, run_id: str) -> Done:
    form = await read_form(call)
    await call.client.signal_workflow(run_id, form.get("name", "").strip(), _json(form, "value"))
    return Done("Signal sent")
