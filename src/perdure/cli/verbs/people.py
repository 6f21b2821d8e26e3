"""Verbs for the people whom runs wait for."""

import getpass
from typing import Any

import click

from perdure import Approval, InvalidInput
from perdure.cli.options import json_option, json_value_option, run_argument, verb
from perdure.cli.output import note, shorten, show, show_list
from perdure.cli.session import with_client


@verb()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--assignee", metavar="NAME", help="Only those that are assigned to NAME.")
@click.option("--limit", type=int, default=1000, show_default=True, help="The most to list.")
@json_option
def approvals(as_json: bool, **wanted: Any) -> None:
    """List open approvals, oldest first, of all runs or of RUN."""
    found = with_client(lambda client: client.list_approvals(**wanted))
    show_list(found, as_json, _columns, "No approval is open.")
    if len(found) == wanted["limit"] and not as_json:
        note("There may be more; raise --limit.")


def _columns(approval: Approval) -> dict[str, object]:
    return {
        "RUN": approval.run_id,
        "WORKFLOW": approval.workflow_name,
        "NAME": approval.name,
        "ASSIGNEE": approval.assignee,
        "REQUESTED": approval.requested_at,
        "EXPIRES": approval.expires_at,
        "FORM": approval.form and "yes",
        "MESSAGE": shorten(approval.message),
    }


@verb()
@run_argument
@click.option("--approve", "yes", is_flag=True, help="Say yes.")
@click.option("--reject", "no", is_flag=True, help="Say no.")
@click.option("--name", metavar="NAME", help="Which approval, if several are open.")
@click.option("--step", "step_id", type=int, help="The same by step id, if they share a name.")
@click.option("--by", metavar="WHO", help="For the audit trail. Default: your user name.")
@click.option("--comment", metavar="TEXT", help="The reason, for the audit trail.")
@json_value_option("--data", help="The approval's form: JSON, @FILE, or - for stdin.")
def approve(run_id: str, yes: bool, no: bool, by: str | None, **answer: Any) -> None:
    """Decide an open approval. The first valid answer wins."""
    if yes == no:
        raise click.UsageError("Give either --approve or --reject.", click.get_current_context())
    who = _user_name() if by is None else by
    with_client(lambda client: client.approve_workflow(run_id, yes, by=who, **answer))
    show(f"{'Approved' if yes else 'Rejected'} for run {run_id}, by {who}.")


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InvalidInput("this system gives you no user name; pass --by") from None
