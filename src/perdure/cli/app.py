"""The verbs under one command, and what each kind of error becomes."""

import gc
import io
import sys
from collections import UserDict
from importlib import import_module
from typing import Any, NoReturn

import click

from perdure import InvalidInput, PerdureError
from perdure.cli.options import location_options
from perdure.cli.output import note, printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

# Under each heading of the help, the verbs, each with its module in `perdure.cli.verbs`.
VERBS = {
    "Running": {"run": "run", "start": "start", "worker": "worker", "server": "server"},
    "Looking": {
        "list": "history",
        "status": "inspect",
        "why": "inspect",
        "events": "inspect",
        "logs": "specs",
        "stream": "messages",
        "workflows": "history",
        "workers": "history",
    },
    "Controlling a run": {"cancel": "control", "resume": "control", "fork": "control"},
    "Messages and people": {
        "signal": "messages",
        "query": "messages",
        "update": "messages",
        "approvals": "people",
        "approve": "people",
    },
    "Deploying": {
        "validate": "specs",
        "deploy": "specs",
        "check": "deploys",
        "export": "deploys",
        "replay": "deploys",
    },
    "Operating": {
        "schedule": "schedules",
        "schedules": "schedules",
        "limits": "limits",
        "prune": "prune",
        "keys": "keys",
    },
}


class _LoadedOnUse(UserDict[str, Any]):
    """Holds each verb's module by name, and gives its command."""

    def __getitem__(self, verb: str) -> click.Command:
        found = vars(import_module(f"perdure.cli.verbs.{self.data[verb]}")).values()
        return next(each for each in found if isinstance(each, click.Command) and each.name == verb)


class _ByJob(click.Group):
    """Lists the verbs under headings, each with its whole first sentence."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, verbs in VERBS.items():
            with formatter.section(job):
                formatter.write_dl([(v, self.commands[v].get_short_help_str(200)) for v in verbs])


@click.group(
    cls=_ByJob,
    commands=_LoadedOnUse(pair for verbs in VERBS.values() for pair in verbs.items()),
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="To begin: perdure run FILE.py:WORKFLOW. Every verb has --help.",
)
@location_options
@click.version_option(package_name="perdure", message="perdure %(version)s")
def perdure() -> None:
    """Durable workflows for Python."""


def main() -> NoReturn:
    gc.freeze()  # our own modules hold no garbage, and looking for some takes long
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        sys.exit(perdure.main(prog_name="perdure", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "perdure"
        said = error.format_message()
        _fail(
            f"{said}{'' if said.endswith(('.', '?', '?)')) else '.'} See `{where} --help`.",
            BAD_INPUT,
        )
    except InvalidInput as error:
        if hasattr(error, "problems"):  # of a spec, each on a line that starts with its place
            note(printable(str(error), lines=True))
            sys.exit(BAD_INPUT)
        _fail(" ".join(_message(error).splitlines()), BAD_INPUT)
    except (PerdureError, OSError) as error:
        _fail(_message(error), FAILED)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(INTERRUPTED)


def _message(error: Exception) -> str:
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def _fail(message: str, code: int) -> NoReturn:
    note(f"{click.style('error:', fg='red', bold=True)} {printable(message, lines=True)}")
    sys.exit(code)
