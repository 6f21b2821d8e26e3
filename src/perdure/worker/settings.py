"""A worker's options, checked."""

from collections.abc import Iterable
from dataclasses import dataclass

from perdure.model.errors import InvalidInput
from perdure.model.limits import check_name

MOST_WORKFLOWS = 1000
MOST_ACTIVITIES = 1000
MOST_THREADS = 64
POLL_SECONDS = 0.35
DRAIN_SECONDS = 10.0


@dataclass
class Settings:
    queues: list[str] | None
    most_workflows: int
    most_activities: int
    most_threads: int
    poll_interval: float
    drain_timeout: float
    lease: float
    group_id: str | None
    only: str | None = None


def check_queues(queues: Iterable[str] | str | None) -> list[str] | None:
    if queues is None:
        return None
    names = [check_name("a queue", q) for q in ([queues] if isinstance(queues, str) else queues)]
    if not names:
        raise InvalidInput("queues is empty; leave it out to serve every queue")
    return names


def check_address(host: str, port: int | None) -> tuple[str, int] | None:
    if port is not None and (type(port) is not int or not 0 <= port <= 65_535):
        raise InvalidInput(f"metrics_port must be from 0 to 65535, not {port!r:.60}")
    return None if port is None else (check_name("metrics_host", host), port)


def check_cap(what: str, cap: int | None, default: int) -> int:
    if cap is not None and (not isinstance(cap, int) or cap < 1):
        raise InvalidInput(f"{what} must be 1 or more, not {cap!r}")
    return cap or default
