"""`perdure prune`: deletes old runs."""

import click

from perdure.cli.options import age_option, json_option, verb
from perdure.cli.output import count, show, show_json
from perdure.cli.session import with_client


@verb()
@age_option("--older-than", help="How long ago a run must have ended, as in 30d.", required=True)
@click.option("--dry-run", is_flag=True, help="Only count what would be deleted.")
@json_option
def prune(older_than: float, dry_run: bool, as_json: bool) -> None:
    """Delete old finished runs, with their journals, streams and logs."""
    pruned = with_client(lambda client: client.prune(older_than, dry_run=dry_run))
    if as_json:
        show_json(pruned)
    else:
        done = "Would delete" if dry_run else "Deleted"
        runs, ticks = count(pruned.runs, "run"), count(pruned.skipped_ticks, "skipped tick")
        show(f"{done} {runs} and {ticks}.")
