"""The one status vocabulary, for runs and for steps."""

from enum import StrEnum

from perdure.model.errors import InvalidInput


class Status(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    SUSPENDED = "SUSPENDED"
    SUCCESS = "SUCCESS"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    FAILED_IGNORED = "FAILED (ignored)"
    SKIPPED = "SKIPPED"

    @classmethod
    def _missing_(cls, value: object) -> "Status":
        for status in cls:
            if status.casefold() == str(value).strip().casefold():
                return status
        raise InvalidInput(f"{value!r:.60} is not a status; use one of {', '.join(RUN_STATUSES)}")


FINISHED = frozenset({Status.SUCCESS, Status.FAILED, Status.CANCELLED})
# Nothing more happens to these unless someone resumes them.
STOPPED = FINISHED | {Status.SUSPENDED}
RUN_STATUSES = tuple(s for s in Status if s not in (Status.FAILED_IGNORED, Status.SKIPPED))
UNFINISHED = tuple(status for status in RUN_STATUSES if status not in FINISHED)

# Looking a member up on its class is slow enough to show in every turn.
PENDING, RUNNING, WAITING = Status.PENDING, Status.RUNNING, Status.WAITING
SUCCESS, CANCELLED = Status.SUCCESS, Status.CANCELLED
