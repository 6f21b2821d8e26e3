"""A web app with its background work in the same process, and no broker or scheduler beside it.

    pip install fastapi uvicorn
    uvicorn examples.fastapi_app:app
    curl -X PUT localhost:8000/sites/docs --json '{"url": "http://localhost:8000/docs"}'
    curl localhost:8000/sites/docs

It checks each site on a schedule, which outlives restarts. Set PERDURE_DATABASE_URL to
sqlite:///:memory: to keep nothing, or to a server's URL to run several copies of the app.
It fetches whatever URL it is given, so keep it to people you trust.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.request import urlopen

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, HttpUrl

from perdure import (
    Client,
    InvalidInput,
    RetryPolicy,
    ScheduleNotFound,
    Worker,
    activity,
    workflow,
)


# A plain `def` runs in a thread, so the app keeps answering meanwhile.
@activity(retry_policy=RetryPolicy(max_retries=3, initial_delay=0.2))
def fetch_status(url: str) -> int:
    with urlopen(url, timeout=10) as response:
        return int(response.status)


@workflow
async def check_site(url: str) -> int:
    return await fetch_status(url)


client = Client()


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with client, Worker():
        yield


app = FastAPI(lifespan=lifespan)


class Site(BaseModel):
    url: HttpUrl
    every_seconds: float = 10


@app.put("/sites/{name}", status_code=204)
async def watch(name: str, site: Site) -> None:
    await client.schedule_workflow(
        check_site,
        input_data={"url": str(site.url)},
        interval=site.every_seconds,
        schedule_id=name,
        pause_after_failures=5,
        cooldown=600,
    )


@app.get("/sites/{name}")
async def checks(name: str) -> list[dict[str, object]]:
    return [
        {"at": tick.scheduled_for, "status": tick.status, "reason": tick.reason}
        for tick in await client.get_schedule_history(name)
    ]


@app.exception_handler(ScheduleNotFound)
@app.exception_handler(InvalidInput)
async def refuse(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, ScheduleNotFound) else 422)
