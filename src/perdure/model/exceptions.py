"""Taking an exception apart and rebuilding it without its constructor."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

import msgspec

_LONGEST_TEXT = 64 * 1024


def readable(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Text that every database and terminal takes: bounded, with no NUL or lone surrogate."""
    if len(text) > longest:
        text = f"{text[: longest // 2]} ... {text[-longest // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def error_message(error: BaseException) -> str:
    try:
        return readable(str(error))
    except Exception:
        return f"<unprintable {type(error).__name__}>"


def _builtin_base(cls: type[BaseException]) -> Any:
    return next(
        c for c in cls.__mro__ if c.__module__ == "builtins" and issubclass(c, BaseException)
    )


def error_parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of its built-in base class, and its attributes."""
    if isinstance(error, BaseExceptionGroup):
        return (error.message, list(error.exceptions)), dict(vars(error))
    if _is_pydantic_error(type(error)):
        invalid: Any = error
        shows_input = "input_value=" in str(error)
        with suppress(ValueError):  # an input that has no JSON
            problems = invalid.json(include_url=False, include_input=shows_input)
            return (invalid.title, msgspec.json.decode(problems)), {}
    _, arguments, *state = _builtin_base(type(error)).__reduce__(error)
    attributes = dict(state[0] or {}) if state else {}
    for cls in type(error).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(error, name):
                attributes[name] = getattr(error, name)
    return arguments, attributes


def rebuild_error(
    name: str,
    lineage: Iterable[type[BaseException] | None],
    message: str,
    arguments: list[Any],
    attributes: dict[str, Any],
) -> BaseException:
    """The exception as it was or, failing that, a stand-in under its nearest usable base.

    `lineage` is its class and then its bases, with None for those that this process lacks.
    """
    for distance, cls in enumerate([*lineage, Exception]):
        if cls is None:
            continue
        if distance == 0:
            with suppress(Exception):
                if _is_pydantic_error(cls):
                    return _pydantic_error(cls, *arguments)
                error = _instantiate(cls, arguments, attributes)
                if error_message(error) == message:
                    return error
        with suppress(Exception):
            members = {"__str__": lambda _: message, "__module__": cls.__module__}
            members["__qualname__"] = cls.__qualname__ if distance == 0 else name
            if cls.__module__ == "builtins":
                members["__module__"] = __name__
            return _instantiate(type(name, (cls,), members), arguments, attributes)
    return Exception(message)


def _instantiate(
    cls: type[BaseException], arguments: list[Any], attributes: dict[str, Any]
) -> BaseException:
    base = _builtin_base(cls)
    error: BaseException = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    for name, value in attributes.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
    return error


def _is_pydantic_error(cls: type) -> bool:
    """Its state is in native code and it cannot be subclassed, so it needs a way of its own."""
    return cls is getattr(sys.modules.get("pydantic_core"), "ValidationError", None)


def _pydantic_error(cls: Any, title: str, problems: list[dict[str, Any]]) -> BaseException:
    core = sys.modules["pydantic_core"]
    known, hidden = get_args(core.core_schema.ErrorType), "input" not in problems[0]
    for problem in problems:
        problem["loc"] = tuple(problem["loc"])
        if problem["type"] not in known:
            problem["type"] = core.PydanticCustomError(problem["type"], problem["msg"])
    error: BaseException = cls.from_exception_data(title, problems, hide_input=hidden)
    return error
