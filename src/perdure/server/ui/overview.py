"""The first page: counts, a chart, durations, and what needs attention."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from fastapi import Response

from perdure.client.waiting import unserved
from perdure.model.status import Status
from perdure.model.times import SECOND, parse_duration
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui.pages import Pages, render, survey
from perdure.store.sql.survey import Glimpse

routes = Pages()
MOST_RUNS = 3000
_MOST_COUNTED = 1000
_MOST_BARS = 60
_BAR_SECONDS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 43_200, 86_400)


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    durations: list[int] = field(default_factory=list)

    def percentile(self, share: float) -> int:
        return self.durations[min(int(len(self.durations) * share), len(self.durations) - 1)]


def _by_workflow(runs: list[Glimpse]) -> list[tuple[str, Tally]]:
    tallies: dict[str, Tally] = defaultdict(Tally)
    for name, status, _, started_at, finished_at in runs:
        tally = tallies[name or ""]
        tally.counts[status] += 1
        if status == "SUCCESS" and started_at is not None and finished_at is not None:
            tally.durations.append(finished_at - started_at)
    for tally in tallies.values():
        tally.durations.sort()
    return sorted(tallies.items(), key=lambda item: (-item[1].counts.total(), item[0]))


def _chart(runs: list[Glimpse], since: int, now: int) -> dict[str, object]:
    width = next(s * SECOND for s in _BAR_SECONDS if now - since <= s * SECOND * _MOST_BARS)
    bars = {at * width: Counter[str]() for at in range(since // width, now // width + 1)}
    for run in runs:
        bars[min(run.created_at, now) // width * width][run.status] += 1
    tallest = max(bar.total() for bar in bars.values())
    tops = (step * 10**power for power in range(5) for step in (2, 4, 6, 8, 10))
    top = next(top for top in tops if top >= tallest)
    marks = (s * SECOND for s in (*_BAR_SECONDS, 2 * 86_400, 7 * 86_400))
    mark = next(each for each in marks if each % width == 0 and now - since <= each * 5)
    return {"bars": bars, "width": width, "top": top, "mark": mark}


@routes.add("GET /ui", Need.READ)
async def overview_page(call: Call, within: Literal["1h", "24h", "7d", "30d"] = "24h") -> Response:
    store, client = survey(call), call.client
    now = store.now()
    since = now - round(parse_duration(within) * SECOND)
    rows = await store.latest_runs(since, MOST_RUNS)
    if is_partial := len(rows) == MOST_RUNS:
        since = min(rows[-1].created_at, now)
    runs = [row for row in rows if row.name is not None]
    under_way = Status.RUNNING, Status.WAITING, Status.PENDING, Status.SUSPENDED
    peers = await call.link.store.peers()
    return await render(
        call,
        "overview",
        within=within,
        since=since,
        is_partial=is_partial,
        totals=Counter(run.status for run in runs),
        under_way={status: await store.count_runs(status, _MOST_COUNTED) for status in under_way},
        chart=_chart(runs, since, now),
        workflows=_by_workflow(runs),
        suspended=await client.list_workflows(Status.SUSPENDED, limit=5),
        approvals=await client.list_approvals(limit=3),
        schedules=[
            each
            for each in await client.list_schedules()
            if each.problem or (each.paused and each.consecutive_failures)
        ],
        unserved={why: run for run in await store.first_in_line() if (why := unserved(run, peers))},
    )
