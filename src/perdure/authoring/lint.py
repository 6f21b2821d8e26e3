"""Warns, when a workflow is defined, about calls that will not repeat on replay."""

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from perdure.model.errors import DeterminismWarning
from perdure.model.scalars import is_path

_CLOCK = "reads the clock; use ctx.now()"
_RANDOM = "is random; use ctx.random"
_UUID = "is random; use ctx.uuid()"
_IO = "does I/O; move it into an @activity"
_SET_ORDER = "has no fixed order; use sorted(...)"

# By full name or, failing that, by module.
_ADVICE = {
    **dict.fromkeys(["datetime.datetime.now", "datetime.datetime.utcnow"], _CLOCK),
    **dict.fromkeys(["datetime.datetime.today", "datetime.date.today"], _CLOCK),
    **{
        f"time.{f}{ns}": _CLOCK for f in ("time", "monotonic", "perf_counter") for ns in ("", "_ns")
    },
    "time.sleep": "blocks the worker; use await asyncio.sleep(...)",
    **dict.fromkeys(["uuid.uuid1", "uuid.uuid4", "uuid.uuid6", "uuid.uuid7"], _UUID),
    **dict.fromkeys(["random", "secrets", "os.urandom", "posix.urandom", "numpy.random"], _RANDOM),
    **dict.fromkeys(["random.Random", "secrets.compare_digest", "glob.escape"], ""),
    **dict.fromkeys(
        ["httpx.URL", "httpx.Timeout", "requests.utils", "subprocess.list2cmdline"], ""
    ),
    **dict.fromkeys(["builtins.open", "builtins.input", "asyncio.to_thread"], _IO),
    **dict.fromkeys(["os.system", "os.listdir", "os.scandir", "os.walk", "os.remove"], _IO),
    **dict.fromkeys(["requests", "httpx", "aiohttp", "subprocess", "shutil", "glob"], _IO),
    **dict.fromkeys(["urllib.request", "socket", "smtplib", "sqlite3"], _IO),
}
_PATH_IO = {"read_text", "read_bytes", "write_text", "write_bytes", "iterdir", "glob", "rglob"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Finding(NamedTuple):
    file: str
    line: int
    problem: str


def warn_about(target: Any, name: str) -> None:
    for file, line, problem in findings(target):
        message = f"in workflow {name!r}, {problem}, so that replay gives the same result"
        warnings.warn_explicit(message, DeterminismWarning, file, line, target.__module__)


def findings(target: Any) -> list[Finding]:
    """In a workflow function or class, and in the plain functions of its file that it calls."""
    is_class = isinstance(target, type)
    members = [m for _, m in inspect.getmembers_static(target)] if is_class else [target]
    todo = [f for f in map(_plain_function, members) if f is not None]
    found = set()
    for function in todo:  # grows as helpers turn up
        file = function.__code__.co_filename
        names = {**vars(inspect.getmodule(len)), **function.__globals__, **_closure(function)}
        body = list(_body(function))
        names |= _assigned(body)
        for node in body:
            if isinstance(node, ast.For | ast.ListComp | ast.GeneratorExp):
                loops = [node] if isinstance(node, ast.For) else node.generators
                if any(_is_set(loop.iter) for loop in loops) and _awaits(node):
                    found.add(Finding(file, node.lineno, f"a loop over a set {_SET_ORDER}"))
            elif isinstance(node, ast.Call):
                if advice := _advice(node.func, names):
                    found.add(Finding(file, node.lineno, f"{ast.unparse(node.func)}() {advice}"))
                helper = names.get(node.func.id) if isinstance(node.func, ast.Name) else None
                is_helper = type(helper) is FunctionType and helper.__code__.co_filename == file
                if is_helper and helper not in todo:
                    todo.append(helper)  # type: ignore[arg-type]
    return sorted(found)


def _plain_function(member: Any) -> FunctionType | None:
    is_function = type(member) in (FunctionType, staticmethod, classmethod)
    function = inspect.unwrap(member) if is_function else None
    return function if type(function) is FunctionType else None


def _closure(function: FunctionType) -> dict[str, Any]:
    """Its enclosing variables; its own are None, since they hide globals of the same name."""
    code = function.__code__
    names: dict[str, Any] = dict.fromkeys(code.co_varnames + code.co_cellvars)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


@lru_cache(maxsize=8)
def _functions_in(source: str) -> dict[int, ast.AST]:
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _DEFINITIONS)]
        return {[*node.decorator_list, node][0].lineno: node for node in nodes}
    return {}


def _body(function: FunctionType) -> Iterator[ast.AST]:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    node = _functions_in(source).get(code.co_firstlineno)
    todo: list[ast.AST] = list(getattr(node, "body", ()))
    for each in todo:
        # A decorated function inside a workflow is an activity, where anything goes.
        if not (isinstance(each, _DEFINITIONS) and each.decorator_list):
            todo += ast.iter_child_nodes(each)
            yield each


class _Named(str):
    """Stands for something imported inside the function, which is not imported from here."""


def _assigned(body: list[ast.AST]) -> dict[str, _Named | None]:
    """The names that a body binds, also in its comprehensions and inner functions."""
    names: dict[str, _Named | None] = {}
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names |= _imported(node)
        elif isinstance(node, ast.arg):
            names[node.arg] = None
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
    return names


def _imported(node: ast.Import | ast.ImportFrom) -> dict[str, _Named]:
    if isinstance(node, ast.ImportFrom):
        return {a.asname or a.name: _Named(f"{node.module}.{a.name}") for a in node.names}
    tops = [(alias, alias.name.partition(".")[0]) for alias in node.names]
    return {a.asname or top: _Named(a.name if a.asname else top) for a, top in tops}


def _advice(called: ast.expr, names: dict[str, Any]) -> str:
    attributes: list[str] = []
    while isinstance(called, ast.Attribute):
        attributes.insert(0, called.attr)
        called = called.value
    if isinstance(called, ast.Call) and isinstance(called.func, ast.Name):
        made = names.get(called.func.id)
        is_on_path = isinstance(made, type) and is_path(made)
        return _IO if is_on_path and _PATH_IO.intersection(attributes) else ""
    if not isinstance(called, ast.Name):
        return ""
    value = member = names.get(called.id)
    for attribute in attributes:
        member = inspect.getattr_static(member, attribute, None)
    if isinstance(member, type) and issubclass(member, BaseException):
        return ""
    name = ".".join([_full_name(value, called.id), *attributes])
    while name and name not in _ADVICE:
        name = name.rpartition(".")[0]
    return _ADVICE.get(name, "")


def _full_name(value: Any, spelled: str) -> str:
    if isinstance(value, _Named):
        return value
    if isinstance(value, ModuleType):
        return value.__name__
    if value is open:
        return "builtins.open"
    if not (isinstance(value, type) or inspect.isroutine(value)):
        return ""
    module = value.__module__ or type(getattr(value, "__self__", None)).__module__
    return f"{module}.{getattr(value, '__name__', spelled)}"


def _is_set(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in ("set", "frozenset")
    return isinstance(node, ast.Set | ast.SetComp)


def _awaits(loop: ast.AST) -> bool:
    """Only a loop that waits makes its order visible to the journal."""
    return any(isinstance(node, ast.Await) for node in ast.walk(loop))
