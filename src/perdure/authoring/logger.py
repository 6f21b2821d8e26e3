"""The logger of workflow code."""

import logging
import sys
import traceback
from typing import Any

from perdure.core.execution import Execution


class RunLogger(logging.LoggerAdapter[logging.Logger]):
    """Says each thing once, with the run's id on the record and its metadata masked."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(logging.getLogger("perdure.workflow"))
        self._execution = execution

    def isEnabledFor(self, level: int) -> bool:
        return not self._execution.replaying and super().isEnabledFor(level)

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        run = self._execution
        if run.metadata:
            try:
                text = logging.LogRecord("", level, "", 0, msg, args, None).getMessage()
            except Exception:  # raising here would send the live run down a path that replay skips
                text = f"{msg} (its arguments do not fit)"
            if wanted := kwargs.pop("exc_info", None):
                wanted = wanted[1] if isinstance(wanted, tuple) else wanted
                error = wanted if isinstance(wanted, BaseException) else sys.exception()
                text += "\n" + "".join(traceback.format_exception(error)).rstrip()
            msg, args = run.metadata.scrub(text), ()
        kwargs["extra"] = {
            "run_id": run.run_id,
            "workflow": run.name,
            **(kwargs.get("extra") or {}),
        }
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        self.logger.log(level, msg, *args, **kwargs)
