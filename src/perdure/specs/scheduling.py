"""A spec's `schedule`, as a declared schedule."""

from typing import Any

from perdure.model.errors import InvalidInput
from perdure.model.lanes import DEFAULT_QUEUE, Lane
from perdure.model.schedules import ScheduleSpec, make_spec
from perdure.model.timing import Window
from perdure.model.typed import fit
from perdure.specs.model import TYPES, Spec


def declaration(spec: Spec, version: str = "") -> ScheduleSpec:
    options: Any = {"schedule_id": spec.name[:160], **(spec.schedule or {})}
    cron, data = options.pop("cron", None), options.pop("input_data", {})
    if missing := [
        name for name, given in spec.inputs.items() if given.required and name not in data
    ]:
        raise InvalidInput(f"the schedule's input lacks the required parameter {missing[0]!r}")
    if unknown := data.keys() - spec.inputs.keys():
        raise InvalidInput(f"the schedule's input has the unknown parameter {min(unknown)!r}")
    for name, value in data.items():
        if spec.inputs[name].masked:
            raise InvalidInput(f"{name} is masked, so its value cannot be written in the spec")
        if value is not None or spec.inputs[name].required:
            fit(value, TYPES.get(spec.inputs[name].type, Any), f"the schedule's {name}")
    if "window" in options:
        options["window"] = Window(**options["window"])
    lane = Lane("workflow", spec.name, version, spec.queue or DEFAULT_QUEUE)
    made = make_spec(lane, "", data, cron, options)
    made.declared = True
    made.masked = tuple(name for name, given in spec.inputs.items() if given.masked)
    return made
