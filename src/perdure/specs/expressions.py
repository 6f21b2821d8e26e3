"""Expressions are JMESPath, with a few functions for arithmetic and text. Nothing is `eval`ed."""

import json
import operator
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.limits import MAX_CALLS

OPEN, CLOSE = "${{", "}}"
_LONGEST = 10_000
_ARITHMETIC = {
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "modulo": operator.mod,
}


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _range(count: Any) -> list[int]:
    if count > MAX_CALLS:
        raise ValueError(f"range() goes up to {MAX_CALLS:,}")
    return list(range(int(count)))


@cache
def _options() -> Any:
    from jmespath import Options, functions

    def method(function: Any, *types: list[str]) -> Any:
        signature: Any = functions.signature
        return signature(*({"types": t} for t in types))(lambda _, *values: function(*values))

    number, addable = ["number"], ["number", "string", "array"]
    own = {f"_func_{name}": method(f, number, number) for name, f in _ARITHMETIC.items()}
    own["_func_add"] = method(operator.add, addable, addable)
    own["_func_range"] = method(_range, number)
    return Options(custom_functions=type("Functions", (functions.Functions,), own)())


@lru_cache(maxsize=4096)
def parse(expression: str) -> Any:
    import jmespath

    if len(expression) > _LONGEST:
        raise InvalidInput(f"an expression can have {_LONGEST:,} characters at most")
    try:
        return jmespath.compile(expression)
    except (ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0].rstrip(":").removesuffix(", for expression")
        advice = "; a number goes in backticks, as in n > `5`" if "NUMBER" in reason else ""
        if "'-'" in reason:
            advice = '; quote a name that has a hyphen, as in steps."my-step", or use subtract()'
        raise InvalidInput(f"{expression!r:.200} is not an expression: {reason}{advice}") from None


def evaluate(expression: str, scope: Mapping[str, Any]) -> Any:
    try:
        return parse(expression).search(scope, options=_options())
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InvalidInput(f"the expression {expression!r:.200} failed: {error}") from None


def holds(condition: str, scope: Mapping[str, Any]) -> bool:
    value = evaluate(condition, scope)
    if type(value) in (int, float):  # zero is true in JMESPath, and false to most who read it
        raise InvalidInput(f"the condition {condition!r:.200} is a number; compare it with another")
    return bool(value)


@lru_cache(maxsize=4096)
def _pieces(text: str) -> tuple[str, ...]:
    """Text and expressions by turns, beginning and ending with text."""
    pieces: list[str] = []
    while OPEN in text:
        before, _, rest = text.partition(OPEN)
        end, problem = rest.find(CLOSE), InvalidInput(f"{OPEN} is not closed in {text!r:.100}")
        for attempt in range(20):  # an expression may hold `}}` itself
            if end < 0:
                raise problem
            try:
                parse(rest[:end].strip())
                break
            except InvalidInput as error:
                end, problem = rest.find(CLOSE, end + 1), error if attempt == 0 else problem
        else:
            raise problem
        pieces += before, rest[:end].strip()
        text = rest[end + len(CLOSE) :]
    return *pieces, text


def render(template: Any, scope: Mapping[str, Any]) -> Any:
    """A string that is one expression gives that value, of whatever type."""
    if isinstance(template, dict):
        return {key: render(value, scope) for key, value in template.items()}
    if isinstance(template, list):
        return [render(value, scope) for value in template]
    if not isinstance(template, str) or OPEN not in template:
        return template
    pieces = _pieces(template)
    if len(pieces) == 3 and not (pieces[0] or pieces[2]):
        return evaluate(pieces[1], scope)
    return "".join(as_text(evaluate(p, scope)) if n % 2 else p for n, p in enumerate(pieces))


def expressions_in(template: Any) -> Iterator[str]:
    if isinstance(template, dict | list):
        for value in template.values() if isinstance(template, dict) else template:
            yield from expressions_in(value)
    elif isinstance(template, str) and OPEN in template:
        yield from _pieces(template)[1::2]


def references(expression: str) -> Iterator[tuple[str, ...]]:
    """The paths that it reads from the scope, such as ("steps", "pull", "outputs")."""
    return _references(parse(expression).parsed, True)


def _references(tree: Any, at_top: bool) -> Iterator[tuple[str, ...]]:
    if not isinstance(tree, dict):
        return
    kind, children = tree["type"], tree["children"]
    if kind == "function_expression":
        known = _options().custom_functions.FUNCTION_TABLE
        if (name := tree["value"]) not in known:
            raise InvalidInput(f"there is no function {name}().{did_you_mean(name, known)}")
        takes = known[name]["signature"]
        if len(children) != len(takes) and not takes[-1].get("variadic"):
            raise InvalidInput(f"{name}() takes {len(takes)} arguments, not {len(children)}")
    if at_top and (path := _path(tree)):
        yield path
    # Past the first part of these, names are looked up in what that part gives.
    narrows = kind.endswith("projection") or kind in ("subexpression", "pipe", "index_expression")
    for position, child in enumerate(children):
        yield from _references(child, at_top and kind != "expref" and not (narrows and position))


def _path(tree: Any) -> tuple[str, ...]:
    if tree["type"] == "field":
        return (tree["value"],)
    if tree["type"] != "subexpression" or tree["children"][0]["type"] != "field":
        return ()
    first, second = tree["children"][:2]
    while second["type"] not in ("field", "identity") and second["children"][:1]:
        if second["type"].startswith(("multi", "function")):
            break
        second = second["children"][0]
    return (first["value"], second["value"]) if second["type"] == "field" else ()
