"""`@schedule`: a schedule that lives in the code."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from perdure.authoring.definition import definition_of
from perdure.authoring.registry import registry
from perdure.model.errors import InvalidInput
from perdure.model.inputs import as_object
from perdure.model.lanes import DEFAULT_QUEUE, Lane
from perdure.model.schedules import ScheduleOptions, make_spec

T = TypeVar("T")


def schedule(
    cron: str | None = None, input_data: Any = None, **options: Unpack[ScheduleOptions]
) -> Callable[[T], T]:
    """Goes above `@workflow` or `@activity`. Workers that have the code store it when they start.

    Unless `schedule_id` says otherwise, its id is the name of what it starts, so that editing it
    updates it. Further schedules above that one get ids from their definitions.
    """
    if callable(cron):
        raise InvalidInput('@schedule needs to be told when, as in @schedule(cron="0 9 * * *")')

    def declare(target: T) -> T:
        found = definition_of(target)
        own = options.copy()
        if own.get("schedule_id") is None and not found.schedules:
            own["schedule_id"] = found.name[:160]

        lane = Lane(found.kind, found.name, found.version, found.queue or DEFAULT_QUEUE)
        data = found.check_input(as_object("the input", input_data))
        spec = make_spec(lane, found.origin, data, cron, own)
        spec.declared = True
        spec.searchable = found.search_values(data) if found.searchable else None
        found.schedules += (spec,)
        registry.changes += 1
        return target

    return declare
