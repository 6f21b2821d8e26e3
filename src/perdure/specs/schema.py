"""The JSON Schema of pipeline files, for editors. Its keys are the reader's."""

from collections.abc import Iterable
from typing import Any

from perdure.specs.reader import ACTIONS, PARAMETER_KEYS, PIPELINE_KEYS, SCHEDULE_KEYS, STEP_KEYS

# An editor types scalars by YAML's rules, where `run: true` is no string and `retries: "3"` is.
_SCALARS = ["string", "number", "boolean", "null"]
_TEXT = {"type": _SCALARS}
_COUNT = {"type": ["integer", "string", "null"], "minimum": 0, "pattern": r"^\s*\+?\d+(\.0+)?\s*$"}
_DURATION = {"type": ["number", "string", "null"], "minimum": 0}
_FLAG = {"type": ["boolean", "string", "integer", "null"], "examples": [True, False]}
_NAMES = {"type": [*_SCALARS, "array"], "items": _TEXT}
_MAPPING = {"type": ["object", "null"]}
_STEPS = {"type": ["array", "null"], "items": {"$ref": "#/definitions/step"}}
_PARAMETERS = _MAPPING | {"additionalProperties": {"$ref": "#/definitions/parameter"}}
_ANY: dict[str, Any] = {}

_KEYS: dict[str, tuple[dict[str, Any], str]] = {
    "name": (_TEXT, "Unique."),
    "description": (_TEXT, "For people."),
    "steps": (_STEPS, "At the top they run side by side; when nested, one after another."),
    "max_parallel": (_COUNT, "Steps running at once. Default: 4."),
    "schedule": ({"$ref": "#/definitions/schedule"}, "When workers start it."),
    "params": (_PARAMETERS, "The run's input: each name with its default, or its options."),
    "output": (_ANY, "The run's result."),
    "env": (_MAPPING | {"additionalProperties": _TEXT}, "Environment variables of commands."),
    "working_dir": (_TEXT, "Default: the folder that the worker was started in."),
    "queue": (_TEXT, "The queue whose workers serve it."),
    "use_uv": (_FLAG, "Puts `uv run` before commands that start with python."),
    "workspace": (_ANY, "Ignored."),
    "teams_chat": (_ANY, "Ignored."),
    "depends_on": (_NAMES, "Steps of the same list that must end first."),
    "continue_on_error": (_FLAG, "After a failure, dependents run and the run can succeed."),
    "on_failure": (_STEPS, "Steps that handle a technical failure."),
    "on_error": (_MAPPING | {"additionalProperties": _STEPS}, "Steps by business error, or *."),
    "retries": (_COUNT, "Excludes the first attempt."),
    "retry_delay_seconds": (_DURATION, "The wait before each retry."),
    "timeout_seconds": (_DURATION, "Per attempt."),
    "run": (_TEXT, "A shell command."),
    "task": (_TEXT, "The name of an activity."),
    "args": (_ANY, "A list, or a mapping by parameter."),
    "workflow": (_TEXT, "The name of a child workflow."),
    "input": (_MAPPING, "The input of the run that it starts."),
    "detached": (_FLAG, "Do not wait for the child."),
    "set": (_MAPPING, "Variables to assign."),
    "sleep": (_DURATION, "Seconds, or a duration such as 5m."),
    "wait_for": (_TEXT, "The name of a signal."),
    "approval": (_TEXT, "A question for a person."),
    "assignee": (_TEXT, "Who is to decide."),
    "form": (_PARAMETERS, "Data that the person gives."),
    "fail": (_TEXT, "The name of a business error to raise."),
    "message": (_TEXT, "The error's message."),
    "details": (_ANY, "The error's details."),
    "if": (_TEXT, "A JMESPath condition."),
    "then": (_STEPS, "Where the condition holds."),
    "else": (_STEPS, "Where it does not."),
    "while": (_TEXT, "A JMESPath condition."),
    "for_each": ({"type": ["string", "array"]}, "A list, or an expression that gives one."),
    "as": (_TEXT, "The variable that holds the item. Default: item."),
    "parallel": (_STEPS, "Steps that run side by side."),
    "type": (_TEXT, "string, integer, number, boolean, array, object or any."),
    "required": (_FLAG, "A run cannot start without it."),
    "default": (_ANY, "Its value where none is given."),
    "searchable": (_FLAG, "Runs can be found by it."),
    "masked": (_FLAG, "Hidden wherever a run is shown."),
    "days": (_NAMES, "Such as Mon,Tue. Default: All Days."),
    "start": (_TEXT, "Default: 00:00."),
    "end": (_TEXT, "Inclusive. Default: 23:59."),
    "interval_minutes": (_COUNT, "Counted from start. Default: 60."),
    "cron": (_TEXT, "Instead of a window."),
    "interval": (_DURATION, "Instead of a window."),
    "timezone": (_TEXT, "Default: UTC."),
    "overlap": (_TEXT, "skip, queue or cancel."),
    "catchup": (_TEXT, "What becomes of missed ticks."),
    "max_instances": (_COUNT, "Runs of the schedule at once."),
    "pause_after_failures": (_COUNT, "Failed runs in a row that pause the schedule."),
    "cooldown": (_DURATION, "How long that pause lasts."),
}


def _keys(keys: Iterable[str]) -> dict[str, Any]:
    return {
        "properties": {key: _KEYS[key][0] | {"description": _KEYS[key][1]} for key in keys},
        "patternProperties": {r"^(x-|\.|<<$)": {}},
        "additionalProperties": False,
    }


def pipeline_schema() -> dict[str, Any]:
    of_actions = [key for action, keys in ACTIONS.items() for key in (action, *keys)]
    step = {
        **_MAPPING,
        **_keys([*STEP_KEYS, *of_actions]),
        "required": ["name"],
        "anyOf": [{"required": [action]} for action in ACTIONS],
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Perdure pipeline",
        "type": "object",
        "required": ["name", "steps"],
        **_keys(PIPELINE_KEYS),
        "definitions": {
            "step": step,
            "parameter": _keys(PARAMETER_KEYS),
            "schedule": {"type": ["object", "string", "null"], **_keys(SCHEDULE_KEYS)},
        },
    }
