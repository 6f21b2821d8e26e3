"""Builds a spec in Python. This code runs once; the spec is what runs, wherever it is deployed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, Unpack

from msgspec import to_builtins

from perdure.model import codec
from perdure.model.errors import InvalidInput
from perdure.model.schedules import ScheduleOptions
from perdure.model.times import Duration, to_seconds, to_timeout
from perdure.specs import model
from perdure.specs.checks import require_sound
from perdure.specs.expressions import CLOSE, OPEN
from perdure.specs.model import ANY_ERROR, AnyNode, Block, Input, Spec

N = TypeVar("N", bound=AnyNode)
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}


def _source(value: Any) -> str:
    if isinstance(value, Expression):
        return value.source
    if isinstance(value, Mapping) and value:
        return f"{{{', '.join(f'{json.dumps(str(k))}: {_source(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple) and value:
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(plain := codec.to_json(value, reveal=True), dict | list) and plain:
        return _source(plain)
    # Written as escapes, a backtick cannot end the literal, nor braces the template.
    literal = json.dumps(plain)
    return "`" + literal.replace("`", "\\u0060").replace(CLOSE, "\\u007d\\u007d") + "`"


def _template(value: Any) -> Any:
    """Text that only looks like an expression stays text."""
    if isinstance(value, Mapping):
        return {str(key): _template(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_template(item) for item in value]
    plain = value if isinstance(value, Expression) else codec.to_json(value, reveal=True)
    if isinstance(plain, dict | list):
        return _template(plain)
    if isinstance(plain, Expression) or (isinstance(plain, str) and OPEN in plain):
        return f"{OPEN} {_source(plain)} {CLOSE}"
    return plain


def _operator(pattern: str, *, swapped: bool = False) -> Any:
    def apply(self: "Expression", other: Any) -> "Expression":
        operands = [self.source, _source(other)]
        return Expression(pattern.format(*(operands[::-1] if swapped else operands)))

    return apply


class Expression:
    """A value that exists only when the spec runs. Combine conditions with `&`, `|` and `~`."""

    def __init__(self, source: str) -> None:
        self.source = source

    def __getitem__(self, key: str | int) -> "Expression":
        part = f"[{key}]" if isinstance(key, int) else f".{json.dumps(key)}"
        return Expression(self.source + part)

    def __bool__(self) -> bool:
        raise InvalidInput("this value is not known yet; use `with spec.if_(...)`, `&` and `|`")

    def __iter__(self) -> Any:
        raise InvalidInput("this value is not known yet; use `with spec.for_each(...)`")

    def __str__(self) -> str:
        raise InvalidInput("this value is not known yet; join text with +, as in 'Hi ' + name")

    def __repr__(self) -> str:
        return f"<expression {self.source}>"

    def __invert__(self) -> "Expression":
        return Expression(f"(!({self.source}))")

    def length(self) -> "Expression":
        return Expression(f"length({self.source})")

    def text(self) -> "Expression":
        return Expression(f"to_string({self.source})")

    contains = _operator("contains({}, {})")
    __eq__, __ne__ = _operator("({} == {})"), _operator("({} != {})")
    __lt__, __le__ = _operator("({} < {})"), _operator("({} <= {})")
    __gt__, __ge__ = _operator("({} > {})"), _operator("({} >= {})")
    __and__, __or__ = _operator("({} && {})"), _operator("({} || {})")
    __add__, __radd__ = _operator("add({}, {})"), _operator("add({}, {})", swapped=True)
    __sub__, __rsub__ = _operator("subtract({}, {})"), _operator("subtract({}, {})", swapped=True)
    __mul__, __rmul__ = _operator("multiply({}, {})"), _operator("multiply({}, {})", swapped=True)
    __truediv__, __mod__ = _operator("divide({}, {})"), _operator("modulo({}, {})")
    __rtruediv__ = _operator("divide({}, {})", swapped=True)


class Result(Expression):
    """A step's result, and the step itself for `on_failure` and `on_error`."""

    def __init__(self, node: AnyNode) -> None:
        super().__init__(f"steps.{json.dumps(node.name)}.result")
        self.node = node


class SpecBuilder:
    """Steps follow one another in the order of the calls, except within `parallel()`."""

    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        max_parallel: int | None = None,
        queue: str | None = None,
    ) -> None:
        self._spec = Spec(
            name=name, description=description, steps=[], max_parallel=max_parallel, queue=queue
        )
        self._block, self._in_sequence = self._spec.steps, True
        self._uses: dict[str, int] = {}

    def build(self) -> Spec:
        """Raises `InvalidSpec` with every problem."""
        spec = Spec.decode(self._spec.encode())
        require_sound(spec)
        return spec

    # Values

    def input(
        self,
        name: str,
        type: Any = Any,
        *,
        required: bool | None = None,
        default: Any = None,
        searchable: bool = False,
        masked: bool = False,
        description: str = "",
    ) -> Expression:
        """One without a default is required, unless `required` says otherwise."""
        if name in self._spec.inputs:
            raise InvalidInput(f"the input {name!r} is declared twice")
        self._spec.inputs[name] = Input(
            type=_type_name(type),
            required=default is None if required is None else required,
            default=codec.to_json(default, reveal=True),
            searchable=searchable,
            masked=masked,
            description=description,
        )
        return Expression(name)

    def set(self, variable: str | Expression, value: Any, *, name: str | None = None) -> Expression:
        """Assign a variable, which this also declares."""
        target = variable.source if isinstance(variable, Expression) else variable
        self._add(
            model.Assign(name=self._name(name, f"set {target}"), values={target: _template(value)})
        )
        return Expression(target)

    def output(self, value: Any) -> None:
        self._spec.output = _template(value)

    def schedule(
        self, cron: str | None = None, input_data: Any = None, **options: Unpack[ScheduleOptions]
    ) -> None:
        given: dict[str, Any] = {"cron": cron, "input_data": input_data, **options}
        if (window := given.get("window")) is not None:
            given["window"] = vars(window) | {
                "interval": to_seconds("the interval", window.interval)
            }
        given["timezone"] = getattr(given.get("timezone"), "key", given.get("timezone"))
        for key in ("interval", "cooldown"):
            given[key] = None if given.get(key) is None else to_seconds(key, given[key])
        self._spec.schedule = to_builtins({key: v for key, v in given.items() if v is not None})

    # Steps

    def task(
        self,
        task: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        retries: int | None = None,
        retry_delay: Duration | None = None,
        timeout: Duration | None = None,
        queue: str | None = None,
    ) -> Result:
        """Call an activity by name, on whichever worker has it."""
        task = getattr(task, "name", task)
        node = model.Task(name=self._name(name, task), task=task, queue=queue, retries=retries)
        node.args, node.kwargs = _template(args), _template(kwargs or {})
        node.retry_delay = None if retry_delay is None else to_seconds("retry_delay", retry_delay)
        node.timeout = to_timeout(timeout)
        return Result(self._add(node))

    def child(
        self,
        workflow: str,
        input_data: Mapping[str, Any] | None = None,
        *,
        detached: bool = False,
        name: str | None = None,
    ) -> Result:
        workflow = getattr(workflow, "name", workflow)
        node = model.Child(name=self._name(name, workflow), workflow=workflow, detached=detached)
        node.input = _template(input_data or {})
        return Result(self._add(node))

    def sleep(self, duration: Duration | Expression, *, name: str | None = None) -> None:
        seconds = (
            _template(duration)
            if isinstance(duration, Expression)
            else to_seconds("a sleep", duration)
        )
        self._add(model.Sleep(name=self._name(name, "sleep"), seconds=seconds))

    def wait_for(
        self, signal: str, *, timeout: Duration | None = None, name: str | None = None
    ) -> Result:
        return Result(
            self._add(
                model.Wait(
                    name=self._name(name, signal), signal=signal, timeout=to_timeout(timeout)
                )
            )
        )

    def approval(
        self,
        name: str,
        message: Any = None,
        *,
        assignee: Any = None,
        form: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> Result:
        """A human task. Its result has `approved`, `timed_out`, `by`, `comment` and `data`."""
        node = model.Ask(name=self._name(name, name), timeout=to_timeout(timeout))
        node.message, node.assignee = _template(message), _template(assignee)
        node.form = {
            key: Input(type=_type_name(t), required=True) for key, t in (form or {}).items()
        }
        return Result(self._add(node))

    def fail(self, error: str, message: Any = "", details: Any = None) -> None:
        """Raise a business error."""
        node = model.Fail(name=self._name(None, f"fail {error}"), error=error)
        node.message, node.details = _template(message), _template(details)
        self._add(node)

    # Blocks, each used in a `with`

    def if_(self, condition: Any, *, name: str | None = None) -> AbstractContextManager[Result]:
        node = self._add(model.If(name=self._name(name, "if"), condition=_source(condition)))
        return self._within(node.then, Result(node))

    def else_(self) -> AbstractContextManager[None]:
        if not self._block or not isinstance(last := self._block[-1], model.If) or last.otherwise:
            raise InvalidInput("else_() must come right after an if_()")
        return self._within(last.otherwise, None)

    def while_(self, condition: Any, *, name: str | None = None) -> AbstractContextManager[Result]:
        node = self._add(model.While(name=self._name(name, "while"), condition=_source(condition)))
        return self._within(node.steps, Result(node))

    def for_each(
        self, items: Any, *, name: str | None = None
    ) -> AbstractContextManager[Expression]:
        """All items at once. Gives the item; `result(name)` gives each one's last result."""
        node = model.ForEach(name=self._name(name, "for_each"), items=_template(items))
        node.variable = self._name(None, "_item").replace(" ", "_")
        return self._within(self._add(node).steps, Expression(node.variable))

    def sequence(self, *, name: str | None = None) -> AbstractContextManager[Result]:
        """Several steps as one: a branch of `parallel()`, or the reach of one handler."""
        node = self._add(model.Group(name=self._name(name, "sequence")))
        return self._within(node.steps, Result(node))

    def parallel(self, *, name: str | None = None) -> AbstractContextManager[Result]:
        node = self._add(model.Group(name=self._name(name, "parallel")))
        return self._within(node.steps, Result(node), in_sequence=False)

    def on_failure(self, step: Result) -> AbstractContextManager[Expression]:
        """What to do if the step fails for a technical reason. Gives the error."""
        return self._within(step.node.on_failure, Expression("error"))

    def on_error(self, step: Result, error: str = ANY_ERROR) -> AbstractContextManager[Expression]:
        """What to do if the step raises this business error, or by default any."""
        return self._within(step.node.on_error.setdefault(error, []), Expression("error"))

    def result(self, name: str) -> Expression:
        return Expression(f"steps.{json.dumps(name)}.result")

    def _name(self, given: str | None, default: str) -> str:
        base = default if given is None else given
        uses = self._uses[base] = self._uses.get(base, 0) + 1
        return base if uses == 1 or given is not None else f"{base} {uses}"

    def _add(self, node: N) -> N:
        if self._in_sequence and self._block:
            node.depends_on = [self._block[-1].name]
        self._block.append(node)
        return node

    @contextmanager
    def _within(self, block: Block, value: Any, *, in_sequence: bool = True) -> Iterator[Any]:
        outer = self._block, self._in_sequence
        self._block, self._in_sequence = block, in_sequence
        try:
            yield value
        finally:
            self._block, self._in_sequence = outer


def _type_name(hint: Any) -> str:
    if isinstance(hint, str):
        return hint
    if hint is Any:
        return "any"
    if (name := _TYPES.get(getattr(hint, "__origin__", hint))) is None:
        raise InvalidInput(f"a spec's values are str, int, float, bool, list or dict, not {hint!r}")
    return name
