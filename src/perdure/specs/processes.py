"""Commands in process groups of their own, which end with their attempt and with the worker."""

import asyncio
import logging
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from perdure.authoring.threads import threads

_POSIX = sys.platform != "win32"
_PIPE_BYTES = 1024 * 1024  # no less than a pipe can hold
# It hears of each group as it starts and ends. When the worker dies, even by kill -9, its input
# closes and it kills the groups that are left.
_GUARD = """
live=' '
while read -r sign group; do
    case $sign$live in
    +*) live="$live$group " ;;
    -*" $group "*) live="${live%% $group *} ${live#* $group }" ;;
    esac
done
for group in $live; do kill -s KILL -- "-$group"; done
"""
# The command's own shell reports itself, so that no moment exists in which it is unknown.
_REPORT = "echo + $$ >&0; exec </dev/null; "


class _Guard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def pipe(self) -> IO[bytes]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            assert self._process.stdin is not None
            return self._process.stdin

    def leave_to_parent(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._lock, self._process = threading.Lock(), None


_guard = _Guard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guard.leave_to_parent)


class Process:
    """Its output reaches the log through a pipe: `> /dev/stderr` would empty a file."""

    def __init__(
        self, command: str, env: dict[str, str], folder: str | None, log: IO[bytes]
    ) -> None:
        self._pipe = _guard.pipe() if _POSIX else None
        self._process = subprocess.Popen(
            _REPORT + command if _POSIX else command,
            shell=True,
            stdin=self._pipe or subprocess.DEVNULL,
            stdout=subprocess.PIPE if _POSIX else log,
            stderr=subprocess.STDOUT,
            bufsize=0,
            cwd=folder,
            env=env,
            start_new_session=True,
        )
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = loop.create_future()

        own_log = open(os.dup(log.fileno()), "ab")  # noqa: SIM115

        def wait() -> None:
            try:
                with own_log:
                    if (output := self._process.stdout) is not None:
                        with output:
                            self._copy(output, own_log)
            except OSError as error:
                logging.getLogger("perdure").error("a command's log is incomplete: %s", error)
            code = self._process.wait()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.exited.set_result, code)

        threads.run(wait)

    def _copy(self, output: IO[bytes], log: IO[bytes]) -> None:
        watch, has_exited = select.poll(), False
        watch.register(output, select.POLLIN)
        while not has_exited:
            has_exited = self._process.poll() is not None
            if watch.poll(0 if has_exited else 20):
                if not (data := output.read(_PIPE_BYTES)):
                    return
                log.write(data)
                log.flush()
        if watch.poll(0) != [(output.fileno(), select.POLLHUP)]:
            # What it left in the background may write for longer than this worker lives.
            relay = ["/bin/sh", "-c", "exec 3<&0; cat <&3 &"]
            subprocess.run(relay, stdin=output, stdout=log, stderr=log, start_new_session=True)

    def _signal(self, number: int) -> bool:
        """Whether any process of the group was there to get it."""
        if not _POSIX:
            self._process.kill()
            return False
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    async def _gone_within(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._signal(0):
                    await asyncio.sleep(0.01)

    async def end_group(self, grace: float) -> None:
        if self._signal(signal.SIGTERM):
            try:
                await self._gone_within(grace)
            finally:
                self._signal(signal.SIGKILL)
            # Not for ever: a dead process stays in its group until something collects it.
            await self._gone_within(0.2)
        await asyncio.wait([self.exited], timeout=0.1)  # for its last output

    def release(self) -> None:
        """What a command that succeeded has left in the background is its own business."""
        if self._pipe is not None:
            with suppress(OSError, ValueError):
                self._pipe.write(b"- %d\n" % self._process.pid)
