"""Puts run ids on log records."""

import logging

from perdure.authoring.attempt import current_activity
from perdure.authoring.calls import running_execution
from perdure.model.errors import PerdureError


class RunIdFilter(logging.Filter):
    """Add it to a handler, and every record has a `run_id`: that of its run, or else None."""

    def filter(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "run_id"):
            record.run_id = _run_id(record)
        return True


def _run_id(record: logging.LogRecord) -> str | None:
    # The engine's own messages about a run begin with its id.
    is_about_a_run = record.name == "perdure" and str(record.msg).startswith("run %s")
    if is_about_a_run and isinstance(record.args, tuple) and record.args:
        return str(record.args[0])
    if execution := running_execution():
        return execution.run_id
    try:
        return current_activity().run_id
    except PerdureError:
        return None
