"""`perdure limits`: how much work may run at once."""

from typing import Any

import click

from perdure import Client, InvalidInput, Limits
from perdure.cli.options import duration_option, json_option, verb
from perdure.cli.output import show_json, show_list
from perdure.cli.session import with_client
from perdure.model.times import describe_duration, to_seconds


@verb()
@click.argument("queue", required=False)
@click.option("--concurrency", type=int, metavar="N", help="Runs at once.")
@click.option("--per-key", type=int, metavar="N", help="Runs at once with one key.")
@click.option("--rate", type=int, metavar="N", help="Starts in any span of --per.")
@duration_option("--per", help="Default: 1s.")
@click.option("--lift", is_flag=True, help="Remove the queue's limits.")
@json_option
def limits(queue: str | None, lift: bool, as_json: bool, **options: Any) -> None:
    """List limits, or replace or lift those of QUEUE."""
    given = {name: value for name, value in options.items() if value is not None}
    if lift and given:
        raise InvalidInput("--lift removes all of a queue's limits, so it takes no others")
    if queue is None and (lift or given):
        raise InvalidInput("name the queue, as in `perdure limits default --concurrency 5`")
    wanted = Limits(**given) if given else None

    async def work(client: Client) -> dict[str, Limits]:
        if queue is not None and (lift or wanted):
            await client.set_queue_limits(queue, wanted)
        found = await client.list_limits()
        return {on: held for on, held in found.items() if queue is None or on == f"queue {queue}"}

    found = with_client(work, create=bool(wanted))
    if as_json:
        show_json(found)
    else:
        show_list(list(found.items()), False, _limit_columns, "No limits.")


def _limit_columns(item: tuple[str, Limits]) -> dict[str, object]:
    scope, held = item
    return {
        "ON": scope,
        "CONCURRENCY": held.concurrency,
        "PER KEY": held.per_key,
        "RATE": held.rate and f"{held.rate} per {describe_duration(to_seconds('per', held.per))}",
    }
