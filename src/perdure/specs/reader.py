"""Pipeline files to specs."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from perdure.model.errors import InvalidInput
from perdure.specs import checks, document, expressions, fields, model
from perdure.specs.checks import InvalidSpec, Problem
from perdure.specs.document import Document, Mapping, Scalar, Sequence, Unreadable, Value
from perdure.specs.fields import Fields, count, data, duration, environment, flag, name, text
from perdure.specs.model import AnyNode, Block, Input, Spec

PIPELINE_KEYS = (
    *("name", "description", "steps", "max_parallel", "schedule", "params", "output", "env"),
    *("working_dir", "queue", "use_uv", "workspace", "teams_chat"),
)
STEP_KEYS = ("name", "description", "depends_on", "continue_on_error", "on_failure", "on_error")
_ATTEMPTS = ("retries", "retry_delay_seconds", "timeout_seconds")
# The key that says what a step does, and the keys that go with it. `steps` is last, since loops
# have it too.
ACTIONS = {
    "run": (*_ATTEMPTS, "env", "working_dir", "use_uv"),
    "task": (*_ATTEMPTS, "args", "queue"),
    "workflow": ("input", "detached"),
    "set": (),
    "sleep": (),
    "wait_for": ("timeout_seconds",),
    "approval": ("assignee", "form", "timeout_seconds"),
    "fail": ("message", "details"),
    "if": ("then", "else"),
    "while": ("steps",),
    "for_each": ("as", "steps"),
    "parallel": (),
    "steps": (),
}
PARAMETER_KEYS = ("type", "required", "default", "searchable", "masked", "description")
_WINDOW_KEYS = ("days", "start", "end", "interval_minutes")
_SCHEDULE_OPTIONS: dict[str, Callable[[Value], Any]] = {
    **dict.fromkeys(["cron", "timezone", "overlap", "catchup"], name),
    **dict.fromkeys(["max_instances", "pause_after_failures"], count),
    **dict.fromkeys(["interval", "cooldown"], duration),
}
SCHEDULE_KEYS = (*_WINDOW_KEYS, *_SCHEDULE_OPTIONS, "input")
_TYPE_NAMES = {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
MoreChecks = Callable[[Spec], Iterable[Problem]]


def read_pipeline(path: str | os.PathLike[str], more: MoreChecks = lambda _: ()) -> Spec:
    """Raises `InvalidSpec` with every problem, each with its file and line."""
    try:
        with open(path, "rb") as file:
            content = file.read(document.MAX_BYTES + 1)
    except OSError as error:
        raise InvalidSpec([f"{os.fspath(path)}: it cannot be read: {error.strerror}"]) from None
    return parse_pipeline(content, os.fspath(path), more)


def parse_pipeline(content: bytes, source: str, more: MoreChecks) -> Spec:
    try:
        reader = _Reader(Document(content))
    except Unreadable as error:
        raise InvalidSpec([f"{source}:{error.line}: {error.message}"]) from None
    spec = reader.spec()
    found = reader.problems
    if spec is not None:
        lines = {line for line, _ in found}
        located = [(reader.line_of(p), p.message) for p in [*checks.problems(spec), *more(spec)]]
        found += [
            problem for problem in located if problem[0] not in lines or "step" in problem[1][:5]
        ]
    if spec is None or found:
        ordered = sorted(dict.fromkeys(found), key=lambda problem: problem[0])
        raise InvalidSpec([f"{source}:{line}: {message}" for line, message in ordered])
    return spec


def _expression(value: Value) -> str:
    """A condition is an expression as it stands, but people also wrap it."""
    written = name(value)
    if written.lower() in ("true", "false"):
        return f"`{written.lower()}`"
    if written.startswith(expressions.OPEN) and written.endswith(expressions.CLOSE):
        return written[len(expressions.OPEN) : -len(expressions.CLOSE)].strip()
    return written


def _seconds(value: Value) -> Any:
    return text(value) if expressions.OPEN in text(value) else duration(value)


class _Reader:
    def __init__(self, source: Document) -> None:
        self.problems = source.problems
        self._root = source.root
        self._fields: dict[int, Fields] = {}
        self._use_uv = False

    def line_of(self, problem: Problem) -> int:
        return self._fields[0 if problem.node is None else id(problem.node)].line(problem.key)

    def _open(self, value: Value, what: str, where: str = "") -> Fields | None:
        if isinstance(value, Mapping):
            return Fields(value, where, self.problems)
        self.problems.append((value.line, f"{what} must be a mapping of keys to values"))
        return None

    def spec(self) -> Spec | None:
        top = self._open(self._root, "a pipeline")
        if top is None:
            return None
        self._fields[0] = top
        top.allow(PIPELINE_KEYS)
        if "name" not in top:
            top.complain("name", 'the pipeline needs a "name"')
        self._use_uv = top.get("use_uv", flag, False)
        return Spec(
            name=top.get("name", name, "?"),
            description=top.get("description", text, "").strip(),
            steps=self._block(top, "steps", in_sequence=False),
            inputs=self._inputs(top, "params"),
            output=top.get("output", data),
            max_parallel=top.get("max_parallel", count, 4),
            env=top.get("env", environment, {}),
            working_dir=top.get("working_dir", text),
            queue=top.get("queue", name),
            schedule=self._schedule(top.source.items["schedule"]) if "schedule" in top else None,
        )

    def _schedule(self, value: Value) -> dict[str, Any] | None:
        if isinstance(value, Scalar):
            return {"cron": name(value)}
        given = self._open(value, "schedule", "schedule: ")
        if given is None:
            return None
        given.allow(SCHEDULE_KEYS)
        options = {key: given.get(key, read) for key, read in _SCHEDULE_OPTIONS.items()}
        options["input_data"] = given.get("input", fields.mapping)
        if any(key in given for key in _WINDOW_KEYS) or not (
            "cron" in given or "interval" in given
        ):
            options["window"] = {
                "days": ",".join(given.get("days", fields.names, ["all"])),
                "start": given.get("start", name, "00:00"),
                "end": given.get("end", name, "23:59"),
                "interval": 60 * given.get("interval_minutes", count, 60),
            }
        return {key: option for key, option in options.items() if option is not None}

    def _inputs(self, parent: Fields, key: str) -> dict[str, Input]:
        given = self._open(parent.source.items[key], key) if key in parent else None
        inputs = {}
        for variable, value in given.source.items.items() if given else ():
            if not isinstance(value, Mapping):  # just its default
                default = data(value)
                kind = _TYPE_NAMES.get(type(default).__name__, "any")
                inputs[variable] = Input(type=kind, default=default, required=default is None)
                continue
            options = Fields(value, f"{variable}: ", self.problems)
            options.allow(PARAMETER_KEYS)
            kind = options.get("type", name, "any").lower()
            kind = _TYPE_NAMES.get(kind, kind)
            inputs[variable] = Input(
                type=kind,
                required=options.get("required", flag, False),
                default=options.get("default", lambda v, kind=kind: _default(v, kind)),  # type: ignore[misc]
                searchable=options.get("searchable", flag, False),
                masked=options.get("masked", flag, False),
                description=options.get("description", text, ""),
            )
        return inputs

    def _block(self, parent: Fields, key: str, *, in_sequence: bool = True) -> Block:
        """Nested steps follow one another, unless one says what it depends on."""
        value = parent.source.items[key] if key in parent else Sequence(0, [])
        if not isinstance(value, Sequence):
            parent.complain(key, f'{key} must be a list of steps, each starting with "- "')
            return []
        block: Block = []
        for item in value.items:
            if not (isinstance(item, Scalar) and item.is_empty) and (node := self._step(item)):
                if (
                    in_sequence
                    and block
                    and "depends_on" not in self._fields[id(node)].source.items
                ):
                    node.depends_on = [block[-1].name]
                block.append(node)
        return block

    def _step(self, value: Value) -> AnyNode | None:
        step = self._open(value, "a step")
        if step is None:
            return None
        called = step.get("name", name)
        step.where = "a step: " if called is None else f'step "{called:.100}": '
        if "name" not in step:
            step.complain("name", 'it needs a "name"')
        # An approval needs no message, so its key counts also when it is empty.
        actions = [k for k in ACTIONS if k in step or (k == "approval" and k in step.source.items)]
        action = actions[0] if actions else ""
        others = [key for key in actions[1:] if key not in ACTIONS[action]]
        if others or not action:
            choice = (
                f"only one of {action} and {others[0]}"
                if others
                else f"one of {', '.join(ACTIONS)}"
            )
            step.complain("", f"it must have {choice}")
        allowed = ACTIONS[action] if action else {key for keys in ACTIONS.values() for key in keys}
        step.allow([*STEP_KEYS, *ACTIONS, *allowed])
        handlers = (
            self._open(step.source.items["on_error"], "on_error") if "on_error" in step else None
        )
        node = self._action(step, action, called or f"line {value.line}")
        node.description = step.get("description", text, "").strip()
        node.depends_on = step.get("depends_on", fields.names, [])
        node.continue_on_error = step.get("continue_on_error", flag, False)
        if "on_failure" in step or handlers:
            node.on_failure = self._block(step, "on_failure")
            node.on_error = (
                {e: self._block(handlers, e) for e in handlers.source.items} if handlers else {}
            )
        self._fields[id(node)] = step
        return node

    def _action(self, step: Fields, action: str, called: str) -> AnyNode:
        get, timeout = step.get, None
        if "timeout_seconds" in ACTIONS.get(action, ()):
            timeout = get("timeout_seconds", duration)
        node: AnyNode
        match action:
            case "run":
                command = get("run", text, ":")
                is_python = "".join(command.split()[:1]).endswith(("python", "python3"))
                uses_uv = get("use_uv", flag, self._use_uv) and is_python
                node = model.Shell(
                    name=called,
                    command=f"uv run {command}" if uses_uv else command,
                    env=get("env", environment, {}),
                    working_dir=get("working_dir", text),
                )
            case "task":
                node = model.Task(
                    name=called, task=get("task", name, "?"), queue=get("queue", name)
                )
                arguments = get("args", data, {})
                if isinstance(arguments, dict):
                    node.kwargs = arguments
                else:
                    node.args = arguments if isinstance(arguments, list) else [arguments]
            case "workflow":
                return model.Child(
                    name=called,
                    workflow=get("workflow", name, "?"),
                    input=get("input", fields.mapping, {}),
                    detached=get("detached", flag, False),
                )
            case "set":
                return model.Assign(name=called, values=get("set", fields.mapping, {}))
            case "sleep":
                return model.Sleep(name=called, seconds=get("sleep", _seconds, 0))
            case "wait_for":
                return model.Wait(name=called, signal=get("wait_for", name, "?"), timeout=timeout)
            case "approval":
                message, assignee = get("approval", text), get("assignee", name)
                form = self._inputs(step, "form")
                return model.Ask(
                    name=called, message=message, assignee=assignee, form=form, timeout=timeout
                )
            case "fail":
                error, message = get("fail", name, "?"), get("message", text, "")
                return model.Fail(
                    name=called, error=error, message=message, details=get("details", data)
                )
            case "if":
                then, otherwise = self._block(step, "then"), self._block(step, "else")
                condition = get("if", _expression, "`true`")
                return model.If(name=called, condition=condition, then=then, otherwise=otherwise)
            case "while":
                condition = get("while", _expression, "`true`")
                return model.While(
                    name=called, condition=condition, steps=self._block(step, "steps")
                )
            case "for_each":
                items = get("for_each", data)
                if isinstance(items, str) and expressions.OPEN not in items:
                    items = f"{expressions.OPEN} {items} {expressions.CLOSE}"
                steps = self._block(step, "steps")
                return model.ForEach(
                    name=called, items=items, variable=get("as", name, "item"), steps=steps
                )
            case _:
                steps = self._block(step, action, in_sequence=action != "parallel")
                return model.Group(name=called, steps=steps)
        node.retries, node.timeout = get("retries", count), timeout
        node.retry_delay = get("retry_delay_seconds", duration)
        return node


def _default(value: Value, kind: str) -> Any:
    if kind == "string":
        return text(value)
    if kind == "boolean":
        return flag(value)
    if kind in ("integer", "number") and isinstance(value, Scalar):
        number = data(Scalar(value.line, value.text.strip()))
        if type(number) not in (int, float):
            raise InvalidInput("a number")
        return number
    return data(value)
