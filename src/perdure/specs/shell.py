"""The activity behind a pipeline's `run:` steps."""

import asyncio
import os
import signal
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from perdure.authoring.activity import Activity
from perdure.authoring.attempt import ActivityContext, current_activity
from perdure.model.errors import PerdureError
from perdure.specs.logs import LogCopy, log_path
from perdure.specs.processes import Process

MAX_OUTPUT_BYTES = 1024 * 1024
_COPY_SECONDS = 0.25
# From TERM to KILL. A worker that stops hands its runs on after a second, so then it is less.
_GRACE_SECONDS, _STOP_SECONDS = 2.0, 0.7
# By idempotency key: an attempt waits until the last one's processes are gone.
_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class CommandFailed(PerdureError):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


async def _run(
    command: str, env: dict[str, str] | None = None, working_dir: str | None = None
) -> dict[str, str]:
    attempt = current_activity()
    path = log_path(attempt.run_id or "", attempt.name, attempt.attempt)
    outputs = f"{path[:-4]}.out"
    folder = working_dir and os.path.expanduser(working_dir)
    if folder and not os.path.isdir(folder):
        raise CommandFailed(f'step "{attempt.name}": its working_dir {folder} does not exist')
    async with _turns.setdefault(attempt.idempotency_key, asyncio.Lock()):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError):
            os.remove(outputs)
        with open(path, "ab", buffering=0) as log, open(path, "rb", buffering=0) as reader:
            copy, env = LogCopy(attempt, path, reader), _environment(attempt, env or {}, outputs)
            code = await _wait(Process(_runnable(command, folder), env, folder, log), copy, attempt)
    if code:
        how = f"exited with code {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
        raise CommandFailed(f'step "{attempt.name}" {how}', code)
    return _read_outputs(attempt, outputs)


def _runnable(command: str, folder: str | None) -> str:
    """A script of the working folder runs also without `./`, an execute bit or a `#!` line."""
    script = command.split(maxsplit=1)[0]
    path = os.path.join(folder or "", script)
    if not (script.lower().endswith(".sh") and os.path.isfile(path)):
        return command
    with open(path, "rb") as file:
        runs_alone = "/" in script and os.access(path, os.X_OK) and file.read(2) == b"#!"
    return command if runs_alone else f"bash {command}"


async def _wait(process: Process, copy: LogCopy, attempt: ActivityContext) -> int:
    code = None
    try:
        while not process.exited.done():
            await asyncio.wait([process.exited], timeout=_COPY_SECONDS)
            copy.catch_up()
        code = process.exited.result()
        return code
    finally:
        try:
            if code != 0:
                await process.end_group(_STOP_SECONDS if attempt.cancelled else _GRACE_SECONDS)
        finally:
            process.release()
            copy.finish()


def _environment(attempt: ActivityContext, env: dict[str, str], outputs: str) -> dict[str, str]:
    when = attempt.scheduled_for
    return {
        "PYTHONUTF8": "1",  # logs are read as UTF-8
        **os.environ,
        **env,
        "PERDURE_RUN_ID": attempt.run_id or "",
        "PERDURE_STEP": attempt.name,
        "PERDURE_ATTEMPT": str(attempt.attempt),
        "PERDURE_IDEMPOTENCY_KEY": attempt.idempotency_key,
        "PERDURE_SCHEDULED_FOR": when.isoformat() if when else "",
        "PERDURE_OUTPUT": outputs,
    }


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def _read_outputs(attempt: ActivityContext, path: str) -> dict[str, str]:
    """Lines of `name=value`, which the command has appended to $PERDURE_OUTPUT."""
    step = attempt.name
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_OUTPUT_BYTES + 1)
    except FileNotFoundError:
        return {}
    os.remove(path)
    if len(data) > MAX_OUTPUT_BYTES:
        raise CommandFailed(f'step "{step}" wrote over {MAX_OUTPUT_BYTES >> 20} MiB of outputs')
    outputs = {}
    for line in filter(bytes.strip, data.splitlines()):
        name, equals, value = line.decode("utf-8-sig", "replace").partition("=")
        if not equals:
            shown = f"{attempt.scrub(name)!r:.60}"
            raise CommandFailed(f'step "{step}" wrote the output {shown}, which is not name=value')
        outputs[name.strip()] = value
    return outputs


# In no registry, so that nobody can start it, or call it by name, with a command of their own.
shell: Activity[..., Any] = Activity(_run, "shell", None, None, None, None, at_most_once=False)
shell.stays_local = True
