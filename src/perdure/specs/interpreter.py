"""Runs a spec. It is an ordinary workflow, and uses only what any workflow can."""

import asyncio
from collections import ChainMap, defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from perdure.authoring.context import WorkflowContext
from perdure.authoring.remote import remote_activity
from perdure.model import codec
from perdure.model.errors import BusinessError, InvalidInput, PerdureError
from perdure.model.exceptions import error_message
from perdure.model.policy import RetryPolicy
from perdure.model.status import Status
from perdure.model.times import parse_duration, to_seconds
from perdure.specs import model
from perdure.specs.expressions import as_text, holds, render
from perdure.specs.model import ANY_ERROR, TYPES, AnyNode, Block, Input, Spec, walk
from perdure.specs.shell import shell

# These are steps of the run by themselves; the others are shown when they end.
_CALLS = (model.Shell, model.Task, model.Ask)


class StepsFailed(PerdureError):
    """Several steps of a spec failed. Their errors are in the group that is its cause."""


class _Place(NamedTuple):
    """Where in the loops a step runs: what it can read, and what follows its name."""

    scope: ChainMap[str, Any]
    suffix: str = ""

    def within(self, suffix: str = "", **values: Any) -> "_Place":
        return _Place(self.scope.new_child(values), self.suffix + suffix)


class _Flow:
    """One pass through a block: which of its steps still wait, and which have failed."""

    def __init__(self, block: Block, place: _Place) -> None:
        self.place = place
        self.tasks = asyncio.TaskGroup()
        self.errors: dict[str, Exception] = {}
        self._waits = {node.name: len(node.depends_on) for node in block}
        self._dependents: dict[str, list[AnyNode]] = defaultdict(list)
        for node in block:
            for name in node.depends_on:
                self._dependents[name].append(node)

    def freed_by(self, ended: AnyNode) -> list[AnyNode]:
        dependents = self._dependents[ended.name]
        for node in dependents:
            self._waits[node.name] -= 1
        return [node for node in dependents if self._waits[node.name] == 0]

    def cut_off_by(self, failed: AnyNode) -> list[AnyNode]:
        """Gives each step once, however many of its dependencies fail."""
        todo, cut_off = list(self._dependents[failed.name]), []
        for node in todo:
            if self._waits[node.name] >= 0:
                self._waits[node.name] = -1
                cut_off.append(node)
                todo += self._dependents[node.name]
        return cut_off


async def interpret(spec: Spec, ctx: WorkflowContext, /, **given: Any) -> Any:
    inputs = {name: _plain(given.get(name, i.default)) for name, i in spec.inputs.items()}
    if spec.max_parallel:
        ctx.limit_parallel(spec.max_parallel)
    return await _Run(spec, ctx, inputs).result()


def _plain(value: Any) -> Any:
    return codec.to_json(value, reveal=True)


class _Run:
    def __init__(self, spec: Spec, ctx: WorkflowContext, inputs: dict[str, Any]) -> None:
        self._spec = spec
        self._ctx = ctx
        when = ctx.scheduled_for and ctx.scheduled_for.isoformat()
        self._variables = inputs | {"steps": {}, "run": {"id": ctx.run_id, "scheduled_for": when}}
        self._parameters = {f"PERDURE_PARAM_{n.upper()}": as_text(v) for n, v in inputs.items()}
        if inputs:
            ctx.show_variables(inputs)

    async def result(self) -> Any:
        place = _Place(ChainMap(self._variables))
        await self._block(self._spec.steps, place)
        return render(self._spec.output, place.scope)

    async def _block(self, block: Block, place: _Place) -> Any:
        """Each step starts as soon as its dependencies have ended. Gives the last one's result."""
        flow = _Flow(block, place)
        async with flow.tasks:
            for node in block:
                if not node.depends_on:
                    flow.tasks.create_task(self._go_on_from(node, flow))
        _raise_any(flow.errors)
        return place.scope["steps"][block[-1].name]["result"] if block else None

    async def _go_on_from(self, node: AnyNode, flow: _Flow) -> None:
        while True:
            try:
                await self._step(node, flow.place)
            except Exception as error:
                flow.errors[node.name + flow.place.suffix] = error
                self._pass_over(flow.cut_off_by(node), flow.place)
                return
            ready = flow.freed_by(node)
            if len(ready) != 1:
                break
            node = ready[0]
        for later in ready:
            flow.tasks.create_task(self._go_on_from(later, flow))

    def _pass_over(self, block: Block, place: _Place) -> None:
        for node in walk(block):
            place.scope["steps"][node.name] = {"status": str(Status.SKIPPED), "result": None}
            self._ctx.show_step(node.name + place.suffix, Status.SKIPPED)

    async def _step(self, node: AnyNode, place: _Place) -> None:
        label, status = node.name + place.suffix, Status.SUCCESS
        try:
            try:
                result = await self._act(node, label, place)
            except Exception as error:
                handler = _handler(node, error)
                if handler is None:
                    raise
                result = await self._block(handler, place.within(error=_described(error)))
                status = Status.FAILED_IGNORED
        except Exception as error:
            result, status = (
                None,
                Status.FAILED_IGNORED if node.continue_on_error else Status.FAILED,
            )
            self._ctx.show_step(label, status, _summary(error))
            if not node.continue_on_error:
                place.scope["steps"][node.name] = {"status": str(status), "result": None}
                raise
        else:
            if status is not Status.SUCCESS or not isinstance(node, _CALLS):
                self._ctx.show_step(label, status)
        outputs = {"outputs": result or {}} if type(node) is model.Shell else {}
        place.scope["steps"][node.name] = {"status": str(status), "result": result, **outputs}

    async def _act(self, node: AnyNode, label: str, place: _Place) -> Any:
        ctx, scope = self._ctx, place.scope
        match node:
            case model.Shell():
                given = render(self._spec.env | node.env, scope)
                env = self._parameters | {name: as_text(value) for name, value in given.items()}
                step = shell.options(label=label, timeout=node.timeout, retry_policy=_policy(node))
                folder = node.working_dir or self._spec.working_dir
                given = {"env": env, "working_dir": folder}
                return await step(node.command, **{key: v for key, v in given.items() if v})
            case model.Task():
                task = remote_activity(
                    node.task, timeout=node.timeout, retry_policy=_policy(node), queue=node.queue
                )
                return _plain(
                    await task.options(label=label)(
                        *render(node.args, scope), **render(node.kwargs, scope)
                    )
                )
            case model.Child():
                child = ctx.start_child(
                    node.workflow, render(node.input, scope), node.detached, label=label
                )
                return child.run_id if node.detached else _plain(await child.result())
            case model.Assign():
                values = render(node.values, scope)
                self._variables.update(values)
                ctx.show_variables(values)
                return values
            case model.Sleep():
                await asyncio.sleep(_seconds(render(node.seconds, scope)))
            case model.Wait():
                return _plain(await ctx.wait_for_signal(node.signal, timeout=node.timeout))
            case model.Ask():
                message, assignee = (
                    as_text(render(t, scope)) or None for t in (node.message, node.assignee)
                )
                form = _form(node.form) if node.form else None
                return _plain(
                    await ctx.wait_for_approval(
                        label, node.timeout, message=message, form=form, assignee=assignee
                    )
                )
            case model.Fail():
                raise BusinessError(
                    node.error, as_text(render(node.message, scope)), render(node.details, scope)
                )
            case model.If():
                is_true = holds(node.condition, scope)
                self._pass_over(node.otherwise if is_true else node.then, place)
                return await self._block(node.then if is_true else node.otherwise, place)
            case model.Group():
                return await self._block(node.steps, place)
            case model.While():
                result, rounds = None, 0
                while holds(node.condition, scope):
                    result = await self._block(node.steps, place.within(f"[{rounds}]"))
                    rounds += 1
                return result
            case model.ForEach():
                return await self._for_each(node, label, place)
        return None

    async def _for_each(self, node: model.ForEach, label: str, place: _Place) -> list[Any]:
        items = render(node.items, place.scope)
        if not isinstance(items, list):
            raise InvalidInput(f"for_each needs a list, not {type(items).__name__}")

        def round_of(index: int, item: Any) -> Awaitable[Any]:
            # Each round has its own results, since all of them run at once.
            values = {node.variable: item, "steps": ChainMap({}, place.scope["steps"])}
            return self._block(node.steps, place.within(f"[{index}]", **values))

        rounds = (round_of(index, item) for index, item in enumerate(items))
        results = await asyncio.gather(*rounds, return_exceptions=True)
        _raise_any({f"{label}[{i}]": r for i, r in enumerate(results) if isinstance(r, Exception)})
        return results


def _raise_any(errors: dict[str, Exception]) -> None:
    if len(errors) == 1:
        raise next(iter(errors.values()))
    if errors:
        names = ", ".join(list(errors)[:10]) + (", ..." if len(errors) > 10 else "")
        group = ExceptionGroup("the steps' errors", list(errors.values()))
        raise StepsFailed(f"{len(errors)} steps failed: {names}") from group


def _handler(node: AnyNode, error: Exception) -> Block | None:
    """Several errors are business errors only if all are, and go by the first one's name."""
    errors = [error]
    while any(isinstance(each, StepsFailed) for each in errors):
        errors = [
            e
            for each in errors
            for e in (
                getattr(each.__cause__, "exceptions", ())
                if isinstance(each, StepsFailed)
                else [each]
            )
        ]
    if errors and all(isinstance(each, BusinessError) for each in errors):
        return node.on_error.get(getattr(errors[0], "name", ""), node.on_error.get(ANY_ERROR))
    return node.on_failure or None


def _seconds(value: Any) -> float:
    with suppress(InvalidInput):  # which would quote the start of a value that may be masked
        return parse_duration(value) if isinstance(value, str) else to_seconds("a sleep", value)
    raise InvalidInput(f"a sleep takes seconds or a duration such as 5m, not {value!r}")


def _summary(error: Exception) -> str:
    """A long message is left out and not cut, since half a masked value would not be hidden."""
    message = error_message(error)
    return type(error).__name__ + f": {message}" * (len(message) <= 2000)


def _described(error: Exception) -> dict[str, Any]:
    if isinstance(error, BusinessError):
        return {"name": error.name, "message": error.message, "details": _plain(error.details)}
    return {"name": type(error).__name__, "message": error_message(error), "details": None}


def _policy(node: model.Attempted) -> RetryPolicy | None:
    if node.retries is None:
        return None
    delay = node.retry_delay or 0
    return RetryPolicy(node.retries, delay, delay, jitter=False)


def _form(inputs: dict[str, Input]) -> type:
    fields: list[Any] = [
        (name, TYPES[i.type]) if i.required else (name, TYPES[i.type] | None, _default(i))
        for name, i in inputs.items()
    ]
    return msgspec.defstruct("Form", fields, kw_only=True, forbid_unknown_fields=True)


def _default(given: Input) -> Any:
    return msgspec.field(default_factory=lambda: _plain(given.default))
