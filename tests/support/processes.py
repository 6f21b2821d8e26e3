import os
import subprocess
import sys
import textwrap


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
