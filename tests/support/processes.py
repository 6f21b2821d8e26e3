import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing

from perdure.store.sql.filelock import FileLock


def freeze(worker, url):
    """SIGSTOP, but not inside a write to SQLite, where it would keep the only write lock."""
    with ExitStack() as stack:
        if url.startswith("sqlite"):
            path = f"{url.removeprefix('sqlite:///')}-locks/write"
            stack.enter_context(closing(FileLock(path, create=False))).acquire()
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)


class Processes:
    """Python processes in one folder, which end with the test."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def write(self, name, source):
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *arguments, env=None):
        """Start `python ARGUMENTS`. Its output goes to the file `process.log`."""
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self._started.append(process)
        return process

    def run(self, *arguments, env=None, stdin=""):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=90,
        )
