"""Verbs that send a run messages and read its answers and output."""

from collections.abc import Awaitable
from typing import Any

import click

from perdure import Client, PerdureError
from perdure.cli.importing import import_sources
from perdure.cli.options import (
    duration_option,
    import_option,
    json_option,
    run_argument,
    value_argument,
    verb,
)
from perdure.cli.output import as_json_text, note, show, show_json, stdout_reserved
from perdure.cli.session import with_client
from perdure.cli.verbs.start import result_of
from perdure.model import codec
from perdure.model.failure import Failure

# So that a negative number is a value.
_message_verb = verb(ignore_unknown_options=True)
_name_argument = click.argument("name")
_dedup_option = click.option(
    "--dedup-id", metavar="ID", help="Sending the same id again has no second effect."
)


@_message_verb
@run_argument
@_name_argument
@value_argument
@_dedup_option
@import_option
def signal(
    run_id: str, name: str, value: Any, dedup_id: str | None, imports: tuple[str, ...]
) -> None:
    """Send a run a signal. Its value is JSON, @FILE, or - for stdin."""
    import_sources(imports)
    with_client(lambda client: client.signal_workflow(run_id, name, value, dedup_id=dedup_id))
    show(f"Run {run_id} has the signal {name!r}.")


@_message_verb
@run_argument
@_name_argument
@value_argument
@duration_option("--timeout", default="30s", help="How long to wait for a worker's answer.")
@import_option
@json_option
def query(
    run_id: str, name: str, value: Any, timeout: float, imports: tuple[str, ...], as_json: bool
) -> None:
    """Print the answer of a run's @query method, always as JSON.

    A worker answers it, or this process if it has the code.
    """
    import_sources(imports)
    with stdout_reserved():
        answer = with_client(
            lambda client: _answer(client.query_workflow(run_id, name, value, timeout=timeout))
        )
    show_json(answer)


@_message_verb
@run_argument
@_name_argument
@value_argument
@_dedup_option
@duration_option("--timeout", default="30s", help="How long to wait for the answer.")
@import_option
def update(run_id: str, name: str, value: Any, imports: tuple[str, ...], **options: Any) -> None:
    """Call a run's @update method, and print its answer as JSON."""
    import_sources(imports)
    show_json(with_client(lambda c: _answer(c.update_workflow(run_id, name, value, **options))))


async def _answer(call: Awaitable[Any]) -> Any:
    """A handler's own error may be of any class."""
    try:
        return codec.to_json(await call)
    except (PerdureError, TimeoutError):
        raise
    except Exception as error:
        raise PerdureError(Failure.of(error).summary) from None


@verb()
@run_argument
@click.option("--after", type=int, metavar="CURSOR", help="Begin after this item.")
@json_option
def stream(run_id: str, after: int | None, as_json: bool) -> None:
    """Print what a run emits, one JSON value a line, until it stops.

    With --json, each line is a whole item, with its cursor and step.
    """

    async def work(client: Client) -> None:
        async for item in client.stream_workflow(run_id, after):
            item.value = codec.to_json(item.value)
            if as_json or not item.abandoned:
                show(as_json_text(item if as_json else item.value))
            else:
                note(f"Step {item.step_id} starts again; what it emitted so far is void.")
        await result_of(client, run_id)  # output that was cut short must not pass for complete

    with_client(work)
