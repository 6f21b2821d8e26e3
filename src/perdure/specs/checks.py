"""Finds all that is wrong with a spec, before anything runs."""

import keyword
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.limits import MAX_CALLS, check_name
from perdure.model.typed import fit
from perdure.specs import expressions, model
from perdure.specs.model import TYPES, AnyNode, Block, Input, Spec, walk
from perdure.specs.scheduling import declaration

_LONGEST_NAME = 100
_RESERVED = ("ctx", "steps", "error", "run")
_MOST_SHOWN = 50
_MOST_SUGGESTIONS = 20


class Problem(NamedTuple):
    message: str
    # The step that it is in, or None, and the key there: with these a reader finds the line.
    node: AnyNode | None = None
    key: str = ""


class InvalidSpec(InvalidInput):
    """Every problem of a spec, one to a line."""

    def __init__(self, problems: list[str]) -> None:
        more = [f"... and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
        super().__init__("\n".join([*problems[:_MOST_SHOWN], *more]))
        self.problems = problems


def require_sound(spec: Spec, more: Iterable[Problem] = ()) -> None:
    if found := [f"{spec.name:.100}: {p.message}" for p in [*problems(spec), *more]]:
        raise InvalidSpec(found)


def problems(spec: Spec) -> Iterator[Problem]:
    return _Checker(spec).check()


def _failing(check: Callable[..., object], *values: Any) -> Iterator[str]:
    try:
        check(*values)
    except InvalidInput as error:
        yield str(error)


def _variable_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII) or keyword.iskeyword(name):
        raise InvalidInput(f"{name!r:.60} cannot name a variable; use letters, digits and _")
    if name in _RESERVED:
        raise InvalidInput(f"{name!r} cannot name a variable: it is taken")


def _input(name: str, given: Input) -> None:
    _variable_name(name)
    if given.type not in TYPES:
        raise InvalidInput(
            f"{name} has the unknown type {given.type!r}.{did_you_mean(given.type, TYPES)}"
        )
    if given.masked and given.searchable:
        raise InvalidInput(f"{name} cannot be both masked and searchable")
    if given.masked and given.default is not None:
        raise InvalidInput(f"{name} is masked, so it can have no default: anyone can read the spec")
    if given.default is not None:
        fit(given.default, TYPES[given.type], f"the default of {name}")


def _environment(env: dict[str, Any]) -> None:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InvalidInput(f"{name!r:.60} cannot name an environment variable")


def templates(node: AnyNode) -> dict[str, Any]:
    """By the key that each has in a file."""
    match node:
        case model.Shell():
            return {"env": node.env}
        case model.Task():
            return {"args": [node.args, node.kwargs]}
        case model.Child():
            return {"input": node.input}
        case model.Assign():
            return {"set": node.values}
        case model.Sleep():
            return {"sleep": node.seconds}
        case model.Ask():
            return {"approval": node.message, "assignee": node.assignee}
        case model.Fail():
            return {"message": node.message, "details": node.details}
        case model.If():
            return {"if": f"${{{{ {node.condition} }}}}"}
        case model.While():
            return {"while": f"${{{{ {node.condition} }}}}"}
        case model.ForEach():
            return {"for_each": node.items}
    return {}


class _Checker:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._nodes = list(walk(spec.steps))
        self._names = {node.name for node in self._nodes}
        assigned = (name for n in self._nodes if type(n) is model.Assign for name in n.values)
        self._variables = frozenset({"steps", "run", *spec.inputs, *assigned})
        self._suggestions = _MOST_SUGGESTIONS
        self._after: dict[str, list[str]] = {}
        # For a nested step: the step that it is in, and which of that one's blocks.
        self._parent: dict[str, str] = {}
        self._block_of: dict[str, int] = {}
        self._per_item: set[str] = set()
        # For each step, those that were found to come after it, so that no search is made twice.
        self._followers: dict[str, set[str]] = {}

    def check(self) -> Iterator[Problem]:
        spec = self._spec
        for key, check, *values in [
            ("name", check_name, "the name", spec.name),
            ("queue", check_name, "the queue", spec.queue or "-"),
            ("env", _environment, spec.env),
            *(("params", _input, name, given) for name, given in spec.inputs.items()),
            *([("schedule", declaration, spec)] if spec.schedule is not None else []),
        ]:
            yield from (Problem(message, None, key) for message in _failing(check, *values))  # type: ignore[arg-type]
        if not 1 <= len(self._nodes) <= MAX_CALLS:
            yield Problem(
                f"there must be 1 to {MAX_CALLS:,} steps, not {len(self._nodes)}", None, "steps"
            )
        if spec.max_parallel is not None and spec.max_parallel < 1:
            yield Problem("max_parallel must be 1 or more", None, "max_parallel")
        by_capitals: dict[str, str] = {}
        for name in spec.inputs if spec.has_shell else ():
            if (twin := by_capitals.setdefault(name.upper(), name)) != name:
                clash = f"{twin} and {name} would both be $PERDURE_PARAM_{name.upper()}; rename one"
                yield Problem(clash, None, "params")
        seen: set[str] = set()
        for node in self._nodes:
            if node.name in seen:
                yield Problem(f'another step is named "{node.name:.100}" already', node, "name")
            seen.add(node.name)
            self._after[node.name] = node.depends_on
            for block in node.blocks():
                for inner in block:
                    self._parent[inner.name], self._block_of[inner.name] = node.name, id(block)
            if type(node) is model.ForEach:
                self._per_item.update(inner.name for inner in node.steps)
        yield from self._block(spec.steps, self._variables)
        for key, template, variables in [
            ("env", spec.env, self._variables - {"steps"}),  # every step gets it, also the first
            ("output", spec.output, self._variables),
        ]:
            for message in _failing(self._template, template, variables, None):
                yield Problem(message, None, key)

    def _advice(self, name: str, known: Collection[str]) -> str:
        """Looking for near matches is slow among thousands, so only the first problems get them."""
        self._suggestions -= 1
        return did_you_mean(name, known).replace("'", '"') if self._suggestions >= 0 else ""

    def _block(self, block: Block, variables: frozenset[str]) -> Iterator[Problem]:
        siblings = {node.name: node for node in block}
        for node in block:
            for name in node.depends_on:
                if name not in siblings:
                    why = (
                        "is not in the same list of steps."
                        if name in self._names
                        else "does not exist."
                    )
                    advice = "" if name in self._names else self._advice(name, siblings)
                    message = f'step "{node.name}" depends on "{name:.100}", which {why}{advice}'
                    yield Problem(message, node, "depends_on")
            for key, message in self._node(node, variables):
                yield Problem(f'step "{node.name:.100}": {message}', node, key)
            inner = variables | {node.variable} if type(node) is model.ForEach else variables
            handlers = 1 + len(node.on_error)
            for count, nested in enumerate(reversed(node.blocks())):
                if nested:
                    yield from self._block(
                        nested, variables | {"error"} if count < handlers else inner
                    )
        try:
            TopologicalSorter({node.name: node.depends_on for node in block}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            shown = " -> ".join(cycle if len(cycle) < 50 else [*cycle[:25], "...", *cycle[-25:]])
            yield Problem(
                f"steps depend on each other in a cycle: {shown}", siblings[cycle[0]], "depends_on"
            )

    def _node(self, node: AnyNode, variables: frozenset[str]) -> Iterator[tuple[str, str]]:
        checks: list[tuple[Any, ...]] = []
        if not (0 < len(node.name) <= _LONGEST_NAME and node.name.isprintable()):
            yield "name", f"its name must be 1 to {_LONGEST_NAME} printable characters"
        match node:
            case model.Shell():
                checks = [("env", _environment, node.env)] if node.env else []
                if not node.command.strip() or "\0" in node.command:
                    yield "run", "its command is empty or holds a NUL character"
                if expressions.OPEN in node.command:
                    yield "run", "values are never spliced into a command; pass them through `env`"
            case model.Task():
                checks = [("task", check_name, "the task", node.task)]
                checks += [("queue", check_name, "the queue", node.queue or "-")]
            case model.Child():
                checks = [("workflow", check_name, "the workflow", node.workflow)]
            case model.Wait():
                checks = [("wait_for", check_name, "the signal", node.signal)]
            case model.Assign():
                checks = [("set", _variable_name, name) for name in node.values]
            case model.ForEach():
                checks = [("as", _variable_name, node.variable)]
            case model.Ask():
                checks = [("form", _input, name, field) for name, field in node.form.items()]
        if isinstance(node, model.Attempted) and min(node.retries or 0, node.retry_delay or 0) < 0:
            yield "retries", "retries and their delay cannot be negative"
        if (timeout := getattr(node, "timeout", None)) is not None and not timeout > 0:
            yield "timeout_seconds", "its timeout must be more than zero"
        checks += [
            (key, self._template, t, variables, node) for key, t in templates(node).items() if t
        ]
        for key, check, *values in checks:
            yield from ((key, message) for message in _failing(check, *values))

    def _template(self, template: Any, variables: frozenset[str], node: AnyNode | None) -> None:
        for expression in expressions.expressions_in(template):
            for first, *rest in expressions.references(expression):
                if first not in variables:
                    literal = first in ("true", "false", "null")
                    advice = (
                        f" Write `{first}` in backticks."
                        if literal
                        else self._advice(first, variables)
                    )
                    raise InvalidInput(f'there is no variable "{first}".{advice}')
                if first == "steps" and rest and rest[0] not in self._names:
                    raise InvalidInput(
                        f'there is no step "{rest[0]}".{self._advice(rest[0], self._names)}'
                    )
                if first == "steps" and rest:
                    self._check_read(node, rest[0])

    def _lineage(self, name: str) -> list[str]:
        lineage = [name]
        while (parent := self._parent.get(lineage[-1])) and parent not in lineage:
            lineage.append(parent)
        return lineage

    def _check_read(self, reader: AnyNode | None, read: str) -> None:
        own, targets = self._lineage(reader.name) if reader else [], self._lineage(read)
        inside = {self._parent[name] for name in own if name in self._per_item}
        for name in targets:
            if name in self._per_item and (loop := self._parent[name]) not in inside:
                raise InvalidInput(f'step "{read}" runs once for each item; read "{loop}" instead')
        while own and targets and own[-1] == targets[-1]:
            del own[-1], targets[-1]
        # Otherwise a handler reads its step, or a loop's condition reads its body.
        side_by_side = (
            own and targets and self._block_of.get(own[-1]) == self._block_of.get(targets[-1])
        )
        if side_by_side and not self._follows(own[-1], targets[-1]):
            raise InvalidInput(f'it reads step "{read}", so it must depend on that')

    def _follows(self, later: str, earlier: str) -> bool:
        known, todo, seen = self._followers.setdefault(earlier, {earlier}), [later], set()
        for name in todo:
            if name in known:
                known.add(later)
                return True
            todo += [before for before in self._after.get(name, []) if before not in seen]
            seen.update(self._after.get(name, []))
        return False
