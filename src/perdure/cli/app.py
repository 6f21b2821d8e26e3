"""The verbs under one command, and what each kind of error becomes."""

import gc
import io
import sys
from typing import NoReturn

import click

from perdure import InvalidInput, PerdureError
from perdure.cli.options import location_options
from perdure.cli.output import note, printable
from perdure.cli.verbs import (
    control,
    deploys,
    history,
    inspect,
    keys,
    messages,
    people,
    prune,
    run,
    schedules,
    server,
    specs,
    start,
    why,
    worker,
)

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

VERBS = {
    "Running": [run.run, start.start, worker.worker, server.server],
    "Looking": [
        history.list_runs,
        inspect.status,
        why.why,
        inspect.events,
        specs.logs,
        messages.stream,
        history.workflows,
        history.workers,
    ],
    "Controlling a run": [control.cancel, control.resume, control.fork],
    "Messages and people": [
        messages.signal,
        messages.query,
        messages.update,
        people.approvals,
        people.approve,
    ],
    "Deploying": [specs.validate, specs.deploy, deploys.check, deploys.export, deploys.replay],
    "Operating": [
        schedules.schedule,
        schedules.schedules,
        schedules.limits,
        prune.prune,
        keys.keys,
    ],
}


class _ByJob(click.Group):
    """Lists the verbs under headings, each with its whole first sentence."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, verbs in VERBS.items():
            with formatter.section(job):
                formatter.write_dl([(str(v.name), v.get_short_help_str(200)) for v in verbs])


@click.group(
    cls=_ByJob,
    commands=[verb for verbs in VERBS.values() for verb in verbs],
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
        _fail(f"{error.format_message()} See `{where} --help`.", BAD_INPUT)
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
