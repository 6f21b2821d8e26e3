"""The workflows and activities that a process knows."""

from collections.abc import Iterator

from perdure.authoring.definition import Definition
from perdure.model.errors import InvalidInput
from perdure.model.lanes import DefinitionKind


class Registry:
    """With a `base`, it adds to that one without changing it."""

    def __init__(self, base: "Registry | None" = None) -> None:
        self.base = base
        self.changes = 0
        self._by_name: dict[tuple[DefinitionKind, str], list[Definition]] = {}

    @property
    def all_changes(self) -> int:
        return self.changes + (self.base.all_changes if self.base else 0)

    def add(self, definition: Definition, *, as_latest: bool = True) -> None:
        """Defining the same function again, as a reload does, replaces it."""
        key = definition.kind, definition.name
        same = definition.origin, definition.version
        others = [d for d in self._by_name.get(key, ()) if (d.origin, d.version) != same]
        self._by_name[key] = [*others, definition] if as_latest else [definition, *others]
        self.changes += 1

    def own(self, workflow: str) -> list[Definition]:
        return self._by_name.get(("workflow", workflow), [])

    def __iter__(self) -> Iterator[Definition]:
        yield from self.base or ()
        for definitions in list(self._by_name.values()):
            yield from {definition.version: definition for definition in definitions}.values()

    def find(
        self, kind: DefinitionKind, name: str, version: str | None = None, origin: str = ""
    ) -> Definition | None:
        """The latest of that name, or the one from `origin`. Refuses to guess between two."""
        if self.base is not None and (found_there := self.base.find(kind, name, version, origin)):
            return found_there
        found = self._by_name.get((kind, name))
        if not found:
            return None
        if version is None:
            version = found[-1].version
        if len(found) == 1:
            return found[0] if found[0].version == version else None
        found = [definition for definition in found if definition.version == version]
        for definition in found:
            if definition.origin == origin:
                return definition
        rivals = [d.origin for d in found if "<locals>" not in d.origin]
        if len(rivals) > 1 and found[-1].origin in rivals:
            raise InvalidInput(
                f"{' and '.join(rivals)} are both named {name!r}; rename one with @{kind}(name=...)"
            )
        return found[-1] if found else None


# Everything that has been imported.
registry = Registry()
