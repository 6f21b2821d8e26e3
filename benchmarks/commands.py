"""Timing a whole command, from the start of its process to the end."""

import os
import subprocess
import sys

from benchmarks.bench import Failed
from benchmarks.measuring import Stopwatch

PERDURE = [sys.executable, "-m", "perdure"]


def timed_command(words: list[str], folder: str, cache: str) -> tuple[float, str]:
    """Its seconds and its output. Compiled modules go to `cache`, so time a second call."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PERDURE_", "FLOWA_"))}
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    with Stopwatch() as watch:
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    said = done.stdout + done.stderr
    if done.returncode:
        raise Failed(f"`{' '.join(words)}` failed: {said[-2000:]}")
    return watch.seconds, said
