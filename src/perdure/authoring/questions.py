"""Answers a query from a run's journal. The copy of the run that it makes is thrown away."""

from collections.abc import Callable

from msgspec import Raw

from perdure.authoring.definition import Definition
from perdure.core.execution import Execution
from perdure.core.replay import replay_entries
from perdure.model import codec
from perdure.model.errors import PerdureError
from perdure.model.history import History
from perdure.model.journal import Started, decode_entries


def answer(
    run_id: str,
    journal: bytes,
    find: Callable[[str], Definition],
    name: str,
    value: Raw,
    watch: Callable[[Execution], None] = lambda _: None,
) -> bytes:
    """Call it from a plain callback. `find` gives the run's definition from its origin."""
    history = History(decode_entries(journal))
    definition, entries = find(history.created.origin), history.entries
    if not any(type(entry) is Started for entry in entries):
        entries = [*entries, Started(history.created.at, None, 0)]
    execution = Execution(run_id, definition.name, history.created, definition.execute)
    watch(execution)
    try:
        replay_entries(execution, entries)
        execution.replaying = True
        if execution.context is None:
            raise PerdureError(f"run {run_id} has no state to query")
        return codec.dump(execution.context.inbox.ask(name, value))
    finally:
        execution.close()
