"""The list of runs, and acting on a selection."""

from typing import Annotated

from fastapi import Query, Response

from perdure.model.errors import InvalidInput, RunConflict, RunNotFound
from perdure.model.inputs import search_terms
from perdure.model.limits import check_name
from perdure.model.records import RunFilter, search_text
from perdure.model.status import Status
from perdure.model.times import SECOND, parse_duration, to_micros
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui.formats import counted
from perdure.server.ui.forms import parse_time
from perdure.server.ui.pages import Done, Pages, read_form, render, survey
from perdure.store.sql.survey import Place

routes = Pages()
_PAGE = 50
_MOST_TERMS = 20
_END_OF_TIME = 2**62


def _terms(typed: str) -> list[str]:
    terms = typed.split(",") if "=" in typed else []
    if not all("=" in term for term in terms):  # the comma is part of a value
        terms = [typed]
    if len(terms) > _MOST_TERMS:
        raise InvalidInput(f"a search takes up to {_MOST_TERMS} values, not {len(terms)}")
    return ["=".join(map(str.strip, term.split("=", 1))) for term in terms]


@routes.add("GET /ui/runs", Need.READ)
async def runs_page(
    call: Call,
    status: str = "",
    name: str = "",
    schedule: str = "",
    q: str = "",
    where: str = "",
    since: str = "",
    until: str = "",
    within: str = "",
    at: Annotated[int, Query(ge=0, le=_END_OF_TIME)] = _END_OF_TIME,
    before: str = "",
) -> Response:
    """`q` is a run's id, or searchable values as in `customer=7, region=eu`.

    `where` is one more such value, exactly as it stands, for links.
    """
    store, q = survey(call), q.strip()
    terms = _terms(q)
    search = search_terms("a search", [*terms, where] if where else terms)
    wanted = RunFilter(
        status=Status(status) if status else None,
        name=check_name("a workflow's name", name) if name else None,
        schedule=check_name("a schedule's id", schedule) if schedule else None,
        search={check_name("a searchable name", k): search_text(v) for k, v in search.items()},
        limit=_PAGE,
    )
    first = to_micros(parse_time(since)) if since else 0
    if within:
        first = max(first, store.now() - round(min(parse_duration(within), 1e10) * SECOND))
    last = Place(at, before and check_name("a run id", before))
    if until:
        last = min(last, Place(to_micros(parse_time(until)), ""))
    exact = await call.link.store.get_run(q) if q and q.isprintable() else None
    if exact or (q and not terms):
        runs, more = [exact] if exact else [], None
    else:
        runs, more = await store.find_runs(wanted, first, last)
    known = await call.client.list_definitions()
    return await render(
        call,
        "runs",
        runs=await call.client._describe(runs),
        more=more,
        is_short=len(runs) < _PAGE,
        is_later_page=at != _END_OF_TIME,
        now=store.now(),
        names=sorted({info.name for info in known if info.kind == "workflow"} | {name} - {""}),
        filters={"status": wanted.status or "", "name": name, "schedule": schedule, "q": q}
        | {"where": where, "since": since, "until": until, "within": within},
    )


async def _selection(call: Call) -> list[str]:
    if not (run_ids := (await read_form(call)).getlist("run")):
        raise InvalidInput("select at least one run")
    return run_ids


@routes.add("POST /ui/cancel", Need.ACT)
async def cancel_runs(call: Call) -> Done:
    run_ids = await _selection(call)
    done = sum([await call.client.cancel_workflow(run_id) for run_id in run_ids])
    rest = f"; {len(run_ids) - done} had already ended" if done < len(run_ids) else ""
    return Done(f"Cancelling {counted(done, 'run')}{rest}")


@routes.add("POST /ui/resume", Need.ACT)
async def resume_runs(call: Call) -> Done:
    run_ids, refusals = await _selection(call), []
    for run_id in run_ids:
        try:
            await call.client.resume_workflow(run_id)
        except (RunConflict, RunNotFound) as error:
            refusals.append(error)
    rest = f"; left {len(refusals)} alone ({refusals[0]})" if refusals else ""
    return Done(f"Resumed {counted(len(run_ids) - len(refusals), 'run')}{rest}")
