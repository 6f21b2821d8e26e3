"""The specs that a worker serves: those of its pipeline files, and those that were deployed."""

import asyncio
import logging
import os
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from perdure.authoring.registry import Registry
from perdure.model.errors import InvalidInput, StoreError
from perdure.model.records import SpecRecord
from perdure.store.link import Link, Pace

if TYPE_CHECKING:
    from perdure.authoring.definition import Definition

log = logging.getLogger("perdure")


def pipelines_folder() -> str:
    return os.environ.get("PERDURE_PIPELINES_DIR") or "pipelines"


def _stamps(sources: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Each pipeline file, with what changes when it is edited."""
    stamps = {}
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
            if os.path.isfile(path):
                stat = os.stat(path)
                stamps[path] = stat.st_mtime_ns, stat.st_size
    return stamps


def _mark(body: str) -> str:
    """A file that says this machine has had the spec, so it may end its runs after an edit."""
    from perdure.specs.logs import logs_folder

    return os.path.join(logs_folder(), ".pipelines", sha256(body.encode()).hexdigest())


class Library:
    def __init__(self, link: Link, registry: Registry, sources: Sequence[str]) -> None:
        self._link = link
        self._registry = registry
        self._sources = [os.path.abspath(source) for source in sources]
        self._stamps: dict[str, tuple[int, int]] = {}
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
        from perdure.specs.definition import define
        from perdure.specs.model import Spec

        stored = await self._link.store.get_spec(head.name, head.version)
        self._loaded.add((head.name, head.version))
        if is_current:
            self._deployed[head.name] = head.version
        try:
            spec = Spec.decode(stored.body if stored else "")
            if spec.has_shell and not head.from_file:
                raise InvalidInput("a deployed spec cannot have shell steps")
            if (
                spec.has_shell
                and stored
                and not (stored.trusted or os.path.exists(_mark(stored.body)))
            ):
                raise InvalidInput("it came from another worker's file, by way of an API key")
            self._add(define(spec, head.version, from_file=head.from_file), is_current)
        except ValueError as error:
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
        except InvalidInput as error:
            log.error("a pipeline was not loaded:\n%s", error)
            return
        record = SpecRecord(spec.name, definition.version, True, body=spec.encode().decode())
        if self._link.remote is not None:
            os.makedirs(os.path.dirname(mark := _mark(record.body)), exist_ok=True)
            open(mark, "a").close()
        await self._link.store.put_spec(record, definition.info)
        if earlier := self._files.get(path):
            earlier.schedules = ()
        self._files[path] = definition
        self._add(definition, is_current=True)
