"""`perdure prune`: deletes old runs."""

from functools import partial

import click

from perdure import InvalidInput
from perdure.cli.options import json_option, verb
from perdure.cli.output import show, show_json
from perdure.cli.session import with_client
from perdure.model.times import parse_duration


def _age(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        seconds = parse_duration(text)
    except InvalidInput as error:
        raise InvalidInput(f"{option.opts[0]}: {error}") from None
    # Elsewhere a bare number is seconds. Here, one that was meant as days would delete everything.
    if seconds and not text.strip()[-1].isalpha():
        raise InvalidInput(f"{option.opts[0]} needs a unit, as in 30d, 12h or 90s")
    return seconds


age_option = partial(click.option, metavar="DURATION", callback=_age)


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
        runs, ticks = _count(pruned.runs, "run"), _count(pruned.skipped_ticks, "skipped tick")
        show(f"{done} {runs} and {ticks}.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
