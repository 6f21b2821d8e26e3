"""Imports the user's workflows from a module or a file."""

import os
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from perdure import InvalidInput, Workflow
from perdure.authoring.definition import Definition, definition_of
from perdure.authoring.registry import registry
from perdure.cli.logs import configure_logging
from perdure.cli.output import stdout_reserved
from perdure.model.errors import did_you_mean
from perdure.model.exceptions import error_message

_LIBRARIES = sys.stdlib_module_names | {"perdure"}


def import_source(source: str) -> ModuleType:
    _add_to_path(os.getcwd())
    is_file = source.endswith(".py") or "/" in source or os.sep in source
    if not is_file and not all(source.split(".")):
        raise InvalidInput(f"{source!r} is neither a module's name nor a .py file")
    try:
        return _import_file(source) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        if place := _place_of(error):
            text = error.msg if isinstance(error, SyntaxError) else error_message(error)
            raise InvalidInput(f"{place}: {type(error).__name__}: {text}") from None
        if isinstance(error, InvalidInput):
            raise
        raise InvalidInput(f"cannot import {source} from {os.getcwd()}: {error}") from None


def import_sources(sources: Iterable[str]) -> None:
    """What `--import-workflows` names, for a verb whose stdout is parsed."""
    configure_logging()
    with stdout_reserved():
        for source in sources:
            import_source(source)


def is_pipeline(target: str) -> bool:
    """Whether a target means a YAML file, and not Python code."""
    name = target.lower()
    return name.endswith((".yaml", ".yml")) or (os.path.isfile(target) and not name.endswith(".py"))


def import_target(target: str) -> Definition:
    """The workflow or activity that `file.py:name` or `module:name` means."""
    source, _, name = target.rpartition(":")
    if target.endswith(".py"):
        defined = vars(import_source(target)).items()
        if names := [key for key, value in defined if isinstance(value, Workflow)]:
            choices = " or ".join(f"{target}:{name}" for name in names[:5])
            raise InvalidInput(f"name the workflow too, as in {choices}")
    if not source or not name:
        raise InvalidInput(
            f"{target!r} names no workflow; write file.py:name, module:name or pipeline.yaml"
        )
    module = import_source(source)
    if name in vars(module):
        return definition_of(vars(module)[name])
    if found := registry.find("workflow", name) or registry.find("activity", name):
        return found
    advice = did_you_mean(name, (definition.name for definition in registry))
    raise InvalidInput(f"{source} has no workflow {name!r}.{advice}")


def _add_to_path(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


def _import_file(source: str) -> ModuleType:
    """Under the name that `import` gives it, since stored values name their classes by module."""
    path = Path(os.path.expanduser(source)).resolve()
    if path.is_dir():
        path /= "__init__.py"
    if not path.is_file() or path.suffix != ".py":
        raise InvalidInput(f"there is no Python file {path}")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    _add_to_path(str(root))
    name = ".".join(parts)
    top = sys.modules.get(parts[0])
    if top and not Path(getattr(top, "__file__", None) or "/").resolve().is_relative_to(root):
        raise InvalidInput(f"{source}: the module name {parts[0]!r} is taken; rename it")
    if top or root != path.parent:
        return import_module(name)
    spec = spec_from_file_location(name, path)  # also takes names such as flows.v2.py
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _place_of(error: BaseException) -> str | None:
    """The innermost line of the user's own code, or failing that of an installed package."""
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        return f"{error.filename}:{error.lineno}"
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
        or frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    own = [place for place in places if "site-packages" not in place]
    return (own or places)[-1] if places else None
