"""Verbs that list runs, definitions and workers."""

import click

from perdure import Client, DefinitionInfo, RunInfo, WorkerInfo
from perdure.cli.options import json_option, verb
from perdure.cli.output import note, shorten, show_list, took, versioned
from perdure.cli.session import with_client
from perdure.model.inputs import search_terms


@verb("list")
@click.argument("name", required=False)
@click.option("--status", metavar="STATUS", help="Only runs with this status, in any case.")
@click.option(
    "--where",
    "search",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda _, __, terms: search_terms("--where", terms),
    help="Only runs with this searchable value. Repeatable.",
)
@click.option("--parent", metavar="RUN", help="Only the children of this run.")
@click.option("--schedule", metavar="ID", help="Only the runs of this schedule.")
@click.option("--limit", type=int, default=100, show_default=True, help="The most runs to list.")
@click.option("--before", metavar="RUN", help="The last run of the previous page.")
@json_option
def list_runs(
    name: str | None,
    status: str | None,
    search: dict[str, str],
    parent: str | None,
    schedule: str | None,
    limit: int,
    before: str | None,
    as_json: bool,
) -> None:
    """List runs, newest first, of all workflows or of NAME."""
    runs = with_client(
        lambda c: c.list_workflows(
            status,
            name,
            search=search,
            parent_run_id=parent,
            schedule_id=schedule,
            limit=limit,
            before=before,
        )
    )
    show_list(runs, as_json, _run_columns, "No runs.")
    if len(runs) == limit and not as_json:
        note(f"For older runs, add --before {runs[-1].run_id}")


def _run_columns(run: RunInfo) -> dict[str, object]:
    return {
        "RUN": run.run_id,
        "WORKFLOW": versioned(run.workflow_name, run.version),
        "STATUS": run.status,
        "CREATED": run.created_at,
        "TOOK": took(run.started_at, run.finished_at),
        "DETAIL": shorten((run.error or run.waiting_for or "").partition("\n")[0]),
    }


@verb()
@json_option
def workflows(as_json: bool) -> None:
    """List what workers have registered, now or earlier."""
    empty = "Nothing is registered; start `perdure worker --import-workflows MODULE`."
    show_list(with_client(Client.list_definitions), as_json, _definition_columns, empty)


def _definition_columns(info: DefinitionInfo) -> dict[str, object]:
    required, names = info.input_schema.get("required", ()), info.input_schema.get("properties", ())
    return {
        "NAME": versioned(info.name, info.version),
        "KIND": info.kind,
        "QUEUE": info.queue,
        "INPUT": ", ".join(name if name in required else f"[{name}]" for name in names),
        "DESCRIPTION": shorten(" ".join(info.description.split())),
    }


@verb()
@json_option
def workers(as_json: bool) -> None:
    """List the workers that are alive."""
    show_list(with_client(Client.list_workers), as_json, _worker_columns, "No worker is running.")


def _worker_columns(worker: WorkerInfo) -> dict[str, object]:
    return {
        "WORKER": worker.worker_id,
        "PID": worker.pid,
        "STARTED": worker.started_at,
        "QUEUES": ", ".join(worker.queues or ["(all)"]),
        "WORKFLOWS": shorten(", ".join(worker.workflows)),
        "ACTIVITIES": shorten(", ".join(worker.activities)),
    }
