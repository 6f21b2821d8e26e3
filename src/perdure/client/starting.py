"""Checks a request to start a run, and stores the run."""

from asyncio import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec import Raw

from perdure import observing
from perdure.authoring.definition import Definition, check_version, definition_of
from perdure.authoring.registry import registry
from perdure.model import codec
from perdure.model.errors import InvalidInput, RunConflict, UnknownWorkflow, did_you_mean
from perdure.model.history import History
from perdure.model.inputs import as_object
from perdure.model.journal import EMPTY, Created, decode_entries, encode_entries
from perdure.model.lanes import DEFAULT_QUEUE, KEYED, DefinitionKind, Lane
from perdure.model.limits import check_name, check_priority
from perdure.model.masking import MASK
from perdure.model.records import DefinitionInfo, new_token, search_text
from perdure.model.writes import NewRun, Verdict, first_turn
from perdure.store.batcher import settle
from perdure.store.interface import ClientStore
from perdure.store.link import Link

_last_start = 0


class Target(NamedTuple):
    """What is to be started, and its checked input."""

    kind: DefinitionKind
    name: str
    version: str
    queue: str
    input: dict[str, Any]
    searchable: dict[str, str] | None
    debounce: float | None
    definition: Definition | None
    masked: tuple[str, ...] = ()


def new_run_id(now: int, nonce: int = 0) -> str:
    """Ids sort by time."""
    return f"{now:014x}{(nonce or new_token()) >> 14:012x}"


def start_time(store: ClientStore) -> int:
    """Never the same twice in a process, so that runs are listed in the order of their starts."""
    global _last_start
    now = store.now()
    _last_start = now = _last_start + 1 if 0 <= _last_start - now < 1000 else now
    return now


def target_of(found: Definition, data: Any) -> Target:
    checked = found.check_input(as_object("the input", data))
    search = found.search_values(checked) if found.searchable else None
    queue = found.queue or DEFAULT_QUEUE
    return Target(
        found.kind,
        found.name,
        found.version,
        queue,
        checked,
        search,
        found.debounce,
        found,
        found.masked,
    )


async def resolve(
    store: ClientStore, workflow: object, data: Any, allow_unknown: bool, version: str | int | None
) -> Target:
    """By its code where this process has it, and otherwise by what workers have registered."""
    wanted = None if version is None else check_version(version)
    if not isinstance(workflow, str):
        given = definition_of(workflow)
        if wanted in (None, given.version):
            return target_of(given, data)
        workflow = given.name
    name, data = check_name("a workflow's name", workflow), as_object("the input", data)
    if found := registry.find("workflow", name, wanted):
        return target_of(found, data)
    stored = [d for d in await store.definitions(name) if wanted in (None, d.version)]
    workflows = [d for d in stored if d.kind == "workflow"]
    if not workflows and (found := registry.find("activity", name, wanted)):
        return target_of(found, data)
    if stored:
        info = (workflows or stored)[-1]
        if info.input_schema["properties"] or not info.input_schema["additionalProperties"]:
            from perdure.client.schemas import check_against_schema

            check_against_schema(name, data, info.input_schema, info.masked)
        return Target(
            info.kind,
            name,
            info.version,
            info.queue,
            data,
            _indexable(info, data),
            info.debounce,
            None,
            info.masked,
        )
    if allow_unknown:
        return Target("workflow", name, wanted or "", DEFAULT_QUEUE, data, None, None, None)
    known = [d for d in [*registry, *await store.definitions()] if d.kind == "workflow"]
    if versions := sorted({d.version for d in known if d.name == name}):
        raise UnknownWorkflow(
            f"{name} has no version {wanted!r}, only {', '.join(map(repr, versions))}"
        )
    advice = did_you_mean(name, (d.name for d in known))
    raise UnknownWorkflow(f"no workflow is named {name!r}.{advice}")


def _indexable(info: DefinitionInfo, data: dict[str, Any]) -> dict[str, str] | None:
    described = info.input_schema["properties"]
    values = {n: data.get(n, described.get(n, {}).get("default")) for n in info.searchable}
    return {name: search_text(v) for name, v in values.items() if v is not None} or None


def prepare(
    store: ClientStore,
    target: Target,
    run_id: str | None,
    metadata: Any,
    queue: str | None,
    priority: int,
    key: str | None = None,
) -> tuple[str, NewRun, Created]:
    queue = target.queue if queue is None else check_name("a queue", queue)
    priority, flow = check_priority(priority), 0 if key is None else KEYED
    lane = Lane(target.kind, target.name, target.version, queue, priority, flow)
    now, nonce = start_time(store), new_token()
    created = Created(
        now,
        Raw(codec.dump(target.input)),
        EMPTY if metadata is None else Raw(codec.dump(as_object("metadata", metadata))),
        nonce,
        target.definition.origin if target.definition else "",
    )
    new = NewRun(lane, now, nonce, None, run_id is None)
    created.masked = target.masked
    if key is not None:
        new.key = created.key = check_name("a key", key)
    new.searchable = created.searchable = target.searchable
    run_id = new_run_id(now, nonce) if run_id is None else check_name("a run id", run_id)
    if observing.spans is not None:
        created.trace = observing.spans.start(run_id, target.name)
    return run_id, new, created


def submit(link: Link, run_id: str, new: NewRun, created: Created, delay: int) -> Future[Verdict]:
    stored: Future[Verdict] = link.loop.create_future()
    done = partial(settle, stored)
    for worker in () if delay else link.workers:
        if worker.adopt(run_id, new, created, done):
            return stored
    body = encode_entries([created])
    link.batcher.submit(first_turn(run_id, new, body, new.created_at + delay), done)
    return stored


def check_same_start(run_id: str, target: Target, first: tuple[Lane, bytes] | None) -> None:
    """A start may join a run with the same workflow and input, given that run's first entry."""
    if first is None:
        raise RunConflict(f"run {run_id!r} was deleted while it was being started again")
    lane, line = first
    if (lane.kind, lane.name) != (target.kind, target.name):
        raise RunConflict(f"run {run_id!r} already exists, as a run of {lane.name!r}")
    created = History(decode_entries(line)).created
    data = created.input
    # One start may have had typed values and the other their JSON, or left a default out.
    earlier, later = codec.load(data, strict=False), target.input
    if (definition := target.definition) is not None:
        try:
            earlier = definition.signature.defaults | definition.load_input(data)
        except InvalidInput:
            earlier = None
        later = definition.signature.defaults | later
    if isinstance(earlier, dict):  # a server does not tell what a masked input was
        earlier |= {k: later.get(k) for k in created.masked if earlier.get(k) == MASK}
    if earlier != later and _as_json(earlier) != _as_json(later):
        raise RunConflict(f"run {run_id!r} already exists, with a different input")


def _as_json(value: Any) -> bytes:
    return codec.canonical(codec.to_json(value, reveal=True), untagged=True)
