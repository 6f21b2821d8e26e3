"""Logging for the command line. The library itself configures none."""

import logging
import os
import warnings

from perdure import InvalidInput, NoWorkerWarning, RunIdFilter
from perdure.cli.output import note, printable

_SETTING = "PERDURE_LOG_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class _Stderr(logging.Handler):
    """Looks up stderr for each record, since the live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_id = getattr(record, "run_id", None)
            record.of_run = f" [{run_id}]" if run_id and record.name != "perdure" else ""
            note(printable(self.format(record), lines=True))
        except Exception:
            self.handleError(record)


def configure_logging(*, serving: bool = False) -> None:
    """Unless `serving`, the engine's routine messages appear only when a level is asked for."""
    asked = os.environ.get(_SETTING, "").strip()
    level = asked.upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise InvalidInput(f"{_SETTING} must be one of {', '.join(_LEVELS)}, not {asked!r:.60}")
    layout = "%(asctime)s %(levelname)s %(name)s%(of_run)s: %(message)s"
    handler = _Stderr()
    handler.addFilter(RunIdFilter())
    logging.basicConfig(level=level, format=layout, datefmt="%F %T", handlers=[handler])
    logging.getLogger("perdure").setLevel(level if serving or asked else "WARNING")
    logging.getLogger("perdure.workflow").setLevel(level)
    # The same notice comes as a log record.
    warnings.simplefilter("ignore", NoWorkerWarning)


def leave_out_ending(run_id: str) -> None:
    """For a verb that itself tells how the run failed or why it is suspended."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(f"run {run_id} of ")

    logging.getLogger("perdure").addFilter(is_news)
