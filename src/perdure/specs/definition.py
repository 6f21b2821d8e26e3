"""A spec as a workflow definition."""

from functools import partial
from inspect import Parameter, Signature
from typing import Any

from perdure.authoring.workflow import Workflow
from perdure.specs.interpreter import interpret
from perdure.specs.model import TYPES, Spec
from perdure.specs.scheduling import declaration


def define(spec: Spec, version: str | None = None, *, from_file: bool) -> Workflow[..., Any]:
    """It is in no registry. `version` is for a stored spec, whose encoding may be an older one."""
    parameters = [Parameter("ctx", Parameter.POSITIONAL_ONLY)]
    for name, given in spec.inputs.items():
        hint, default = TYPES[given.type], Parameter.empty if given.required else given.default
        hint = hint | None if default is None and hint is not Any else hint
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    body: Any = partial(interpret, spec)
    body.__signature__, body.__doc__ = Signature(parameters), spec.description
    body.__module__ = __name__
    definition: Workflow[..., Any] = Workflow(
        body,
        name=spec.name,
        retry_policy=None,
        timeout=None,
        queue=spec.queue,
        limits=None,
        debounce=None,
        version=version or spec.version,
        searchable=[name for name, given in spec.inputs.items() if given.searchable],
    )
    definition.masked = tuple(name for name, given in spec.inputs.items() if given.masked)
    definition.source = "pipeline" if from_file else "spec"
    if spec.schedule is not None:
        definition.schedules = (declaration(spec, definition.version),)
    return definition
