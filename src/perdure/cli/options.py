"""Options that several verbs share."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import click

from perdure import InvalidInput
from perdure.model import codec
from perdure.model.inputs import as_object
from perdure.model.limits import MAX_PAYLOAD_BYTES
from perdure.model.packing import too_large
from perdure.model.times import parse_duration

C = TypeVar("C", bound=Callable[..., Any] | click.Command)

_LOCATION = "perdure.location"
# Has the shell complete file names. The verb itself says what is wrong with one.
PATH = click.Path(readable=False)


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta.setdefault(_LOCATION, {})[option.name] = value


def location() -> dict[str, Any]:
    """What `--db`, `--server` and `--api-key` say, before or after the verb."""
    given = click.get_current_context().meta.get(_LOCATION, {})
    return {name: given.get(name) for name in ("database_url", "server_url", "api_key")}


def location_options(command: C) -> C:
    option = partial(click.option, expose_value=False, callback=_remember)
    database = "The database. Default: $PERDURE_DATABASE_URL, then sqlite:///perdure.db."
    server = "A server to use instead of a database. Default: $PERDURE_SERVER_URL."
    key = "The key for that server. Default: $PERDURE_API_KEY."
    options = [
        option("--db", "database_url", metavar="URL", help=database),
        option("--server", "server_url", metavar="URL", help=server),
        option("--api-key", metavar="KEY", help=key),
    ]
    # As decorators of a function, the last one applied is listed first.
    for add in options if isinstance(command, click.Command) else reversed(options):
        add(command)
    return command


def _parse(what: str, text: str, example: str) -> tuple[str, Any]:
    """JSON, @FILE or - for stdin: what to call it in an error, and its value."""
    if click.get_current_context().resilient_parsing:  # completion must not wait for stdin
        return what, {}
    if text == "-" or text.startswith("@"):
        what = f"{what} {text}"
        return what, codec.parse_json(_read(text, what), what)
    try:
        return what, codec.parse_json(text, what)
    except InvalidInput as error:
        advice = f"for a file, write @{text}" if os.path.isfile(text) else example
        raise InvalidInput(f"{error}; {advice}") from None


def _json_value(_: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    what = parameter.opts[0] if isinstance(parameter, click.Option) else "the value"
    example = """text needs double quotes, as in '"hello"'"""
    return None if text is None else _parse(what, text, example)[1]


def _json_object(
    _: click.Context, option: click.Parameter, text: str | None
) -> dict[str, Any] | None:
    example = """write it as in '{"name": "value"}'"""
    return None if text is None else as_object(*_parse(option.opts[0], text, example))


def _read(source: str, what: str) -> str:
    path = os.path.expanduser(source[1:])
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else open(path, "rb") as file:
            data = file.read(MAX_PAYLOAD_BYTES + 1)
        if len(data) > MAX_PAYLOAD_BYTES:
            raise too_large()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInput(f"{what} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{what} is not Unicode (byte {error.start}); save as UTF-8") from None


def _seconds(_: click.Context, option: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except InvalidInput as error:
        raise InvalidInput(f"{option.opts[0]}: {error}") from None


def _age(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    seconds = _seconds(context, option, text)
    # Elsewhere a bare number is seconds. Here, one that was meant as days would delete everything.
    if text and seconds and not text.strip()[-1].isalpha():
        raise InvalidInput(f"{option.opts[0]} needs a unit, as in 30d, 12h or 90s")
    return seconds


json_object_option = partial(click.option, metavar="JSON", callback=_json_object)
json_value_option = partial(click.option, metavar="JSON", callback=_json_value)
value_argument = click.argument("value", metavar="[JSON]", required=False, callback=_json_value)
run_argument = click.argument("run_id", metavar="RUN")
duration_option = partial(click.option, metavar="DURATION", callback=_seconds)
age_option = partial(click.option, metavar="DURATION", callback=_age)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
input_option = json_object_option(
    "--input", "input_data", help="A JSON object, @FILE, or - for stdin."
)
metadata_option = json_object_option(
    "--metadata", help="Like --input; its values are masked wherever shown."
)
import_option = click.option(
    "--import-workflows",
    "imports",
    type=PATH,
    metavar="MODULE_OR_FILE",
    multiple=True,
    help="Code that defines workflows and activities. Repeatable.",
)


def verb(
    name: str | None = None, **settings: Any
) -> Callable[[Callable[..., None]], click.Command]:
    return lambda function: location_options(
        click.command(name, context_settings=settings)(function)
    )
