"""Interrupts workflow code that does not yield, since it holds up every run on its worker."""

import sys
import threading
import traceback

from perdure.core.command import is_library
from perdure.core.execution import Execution, Interrupted

PATIENCE_SECONDS = 10
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd", "debugpy")


class Watchdog:
    """Watches the thread that made it. Set `watched` before running a workflow's code."""

    def __init__(self) -> None:
        self.watched: Execution | None = None
        self.culprit = ""
        self._target = threading.get_ident()
        self._lock = threading.Lock()
        self._armed = False
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="perdure-watchdog", daemon=True).start()

    def leave(self) -> None:
        """After this returns, no interruption is on its way."""
        self.watched = None
        if self._armed:
            with self._lock:
                self._armed = False
                self._raise_in_target(None)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        last, ticks = None, 0
        # Ticks and not time, so that a process that was frozen is not taken for a stuck one.
        while not self._closed.wait(1):
            run = self.watched
            turn = run and (id(run), run.run_id, run.position)
            last, ticks = turn, ticks + 1 if turn and turn == last else 0
            if run and ticks >= PATIENCE_SECONDS:
                with self._lock:
                    # Armed first and checked second, so that `leave` cannot slip in between.
                    self._armed = True
                    if self.watched is run:
                        self._interrupt(run)
            del run

    def _interrupt(self, run: Execution) -> None:
        stack = traceback.walk_stack(sys._current_frames()[self._target])
        lines = [(f.f_globals.get("__name__", ""), f"{f.f_code.co_filename}:{n}") for f, n in stack]
        if not any(module.startswith(_DEBUGGERS) for module, _ in lines):
            self.culprit = next((line for module, line in lines if not is_library(module)), "")
            run.loop.interrupted = True
            self._raise_in_target(Interrupted)

    def _raise_in_target(self, error: type[BaseException] | None) -> None:
        import ctypes

        raised = None if error is None else ctypes.py_object(error)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._target), raised)
