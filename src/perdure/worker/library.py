"""The specs that a worker serves: those of its pipeline files, and those that were deployed."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from stat import S_ISREG
from typing import TYPE_CHECKING

import msgspec

from perdure.authoring.registry import Registry
from perdure.model.errors import InvalidInput, StoreError
from perdure.model.records import SpecRecord
from perdure.store.link import Link, Pace

if TYPE_CHECKING:
    from perdure.authoring.definition import Definition
    from perdure.specs.model import Spec

log = logging.getLogger("perdure")


def pipelines_folder() -> str:
    return os.environ.get("PERDURE_PIPELINES_DIR") or "pipelines"


def _stamps(sources: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Each pipeline file, with what changes when it is edited."""
    stamps: dict[str, tuple[int, ...]] = {}
    for source in sources:
        paths = [source]
        try:
            if os.path.isdir(source):
                names = (name for name in sorted(os.listdir(source)) if not name.startswith("."))
                paths = [
                    os.path.join(source, n) for n in names if n.lower().endswith((".yaml", ".yml"))
                ]
        except OSError as error:
            log.error("the pipelines in %s cannot be listed: %s", source, error.strerror)
        for path in paths:
            with suppress(OSError):  # an editor may be replacing it
                if S_ISREG((stat := os.stat(path)).st_mode):
                    stamps[path] = stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size
    return stamps


def _mark(body: str) -> str:
    """A file that says this machine has had the spec, so it may end its runs after an edit."""
    from perdure.specs.logs import logs_folder

    return os.path.join(logs_folder(), ".pipelines", sha256(body.encode()).hexdigest())


async def store_spec(
    link: Link, spec: "Spec", definition: "Definition", *, is_latest: bool = True
) -> None:
    from_file, body = definition.source == "pipeline", spec.encode().decode()
    if from_file and link.remote is not None:
        os.makedirs(os.path.dirname(mark := _mark(body)), exist_ok=True)
        open(mark, "a").close()
    record = SpecRecord(spec.name, definition.version, from_file, is_latest, body=body)
    await link.store.put_spec(record, definition.info)


def load_stored(stored: SpecRecord) -> "Definition":
    from perdure.specs.definition import define
    from perdure.specs.model import Spec

    try:
        spec = Spec.decode(stored.body)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"it is damaged, or from a newer Perdure: {error}") from None
    if spec.has_shell and not stored.from_file:
        raise InvalidInput("a deployed spec cannot have shell steps")
    if spec.has_shell and not (stored.trusted or os.path.exists(_mark(stored.body))):
        raise InvalidInput("it came from another worker's file, by way of an API key")
    return define(spec, stored.version, from_file=stored.from_file)


class Library:
    def __init__(self, link: Link, registry: Registry, sources: Sequence[str]) -> None:
        self._link = link
        self._registry = registry
        self._sources = [os.path.abspath(source) for source in sources]
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Definition] = {}
        self._loaded: set[tuple[str, str]] = set()
        self._deployed: dict[str, str] = {}

    async def watch(self, pace: Pace) -> None:
        task = asyncio.current_task()
        while task is not None and not task.cancelling():
            await pace.sleep()
            try:
                await self.refresh()
            except Exception as error:
                trace = not isinstance(error, StoreError | OSError)
                log.error("the specs cannot be refreshed: %s", error, exc_info=trace)

    async def refresh(self) -> None:
        changes = self._registry.changes
        await self._read_files()
        own = {definition.name for definition in self._files.values()}
        for head in await self._link.store.specs_in_use():
            key = head.name, head.version
            # Commands run only for a pipeline that this worker has, in any of its versions.
            if head.from_file and head.name not in own:
                continue
            is_current = head.is_latest and head.name not in own
            if key not in self._loaded or (
                is_current and self._deployed.get(head.name) != head.version
            ):
                await self._fetch(head, is_current)
        if changes != self._registry.changes:
            self._link.wake_workers()

    async def _fetch(self, head: SpecRecord, is_current: bool) -> None:
        stored = await self._link.store.get_spec(head.name, head.version)
        self._loaded.add((head.name, head.version))
        if is_current:
            self._deployed[head.name] = head.version
        try:
            if stored is not None and stored.from_file <= head.from_file:
                self._add(load_stored(stored), is_current)
        except (ValueError, LookupError, TypeError) as error:
            log.error("the stored spec %s (%s) cannot be used: %s", head.name, head.version, error)

    def _add(self, definition: "Definition", is_current: bool) -> None:
        """Only the current version of a name has its schedule."""
        for other in self._registry.own(definition.name) if is_current else [definition]:
            other.schedules = ()
        self._registry.add(definition, as_latest=is_current)
        self._loaded.add((definition.name, definition.version))

    async def _read_files(self) -> None:
        stamps = _stamps(self._sources)
        if gone := self._stamps.keys() - stamps.keys():
            for path in gone & self._files.keys():
                self._files.pop(path).schedules = ()
                self._registry.changes += 1
            # One that lost out to a file of the same name gets another chance.
            self._stamps = {p: s for p, s in self._stamps.items() if p in self._files}
        for path, stamp in stamps.items():
            if self._stamps.get(path) != stamp:
                await self._read_file(path)
                self._stamps[path] = stamp

    async def _read_file(self, path: str) -> None:
        """A broken file is reported, and its last good version goes on."""
        from perdure.specs.definition import define
        from perdure.specs.reader import read_pipeline

        try:
            spec = await asyncio.to_thread(read_pipeline, path)
            rival = next(
                (p for p, d in self._files.items() if d.name == spec.name and p != path), None
            )
            if rival is not None:
                raise InvalidInput(f"{path}: {rival} already has the name {spec.name!r}")
            definition = define(spec, from_file=True)
            await store_spec(self._link, spec, definition)
        except InvalidInput as error:
            log.error("a pipeline was not loaded:\n%s", error)
            return
        if earlier := self._files.get(path):
            earlier.schedules = ()
        self._files[path] = definition
        self._add(definition, is_current=True)
