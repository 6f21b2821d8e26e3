"""Replays every unfinished run against this process's code. It runs no step and writes nothing."""

from functools import partial

from msgspec import Struct

from perdure.authoring.definition import Definition
from perdure.authoring.lint import findings
from perdure.authoring.registry import registry
from perdure.client.replaying import failed_instead, spec_definition
from perdure.core.execution import Execution, Interrupted
from perdure.core.loop import outside_tasks
from perdure.core.mismatch import Mismatch
from perdure.model.errors import PerdureError
from perdure.model.exceptions import error_message
from perdure.model.history import History, load_metadata
from perdure.model.journal import Started, decode_entries
from perdure.model.masking import Metadata
from perdure.model.records import RunRecord
from perdure.model.status import Status
from perdure.store.interface import Store
from perdure.store.link import Location, open_to_read
from perdure.worker.recovery import goes_back, restore
from perdure.worker.watchdog import PATIENCE_SECONDS, Watchdog

_MOST_NAMED = 10


class Group(Struct):
    """Runs with one cause. `run_ids` has the oldest few, and `example` is of the first."""

    workflow_name: str
    version: str | None
    where: str | None
    cause: str
    example: str
    count: int = 0
    run_ids: list[str] = []


class Hazard(Struct):
    workflow_name: str
    where: str
    problem: str


class Report(Struct):
    has_database: bool = False
    fine: int = 0
    diverging: list[Group] = []
    # Runs of a workflow or version that this code does not have.
    missing: list[Group] = []
    warnings: list[Hazard] = []


async def check(where: Location) -> Report:
    report = Report()
    for definition in registry:
        if definition.kind == "workflow":
            for file, line, problem in findings(definition.target):
                report.warnings.append(Hazard(definition.name, f"{file}:{line}", problem))
    if (store := await open_to_read(where)) is not None:
        report.has_database, watchdog = True, Watchdog()
        try:
            await _Checker(store, report, watchdog).check_all()
        finally:
            watchdog.close()
            await store.close()
    for groups in report.diverging, report.missing:
        groups.sort(key=lambda group: -group.count)
    return report


class _Checker:
    def __init__(self, store: Store, report: Report, watchdog: Watchdog) -> None:
        self._store = store
        self._report = report
        self._watchdog = watchdog
        self._groups: dict[tuple[str, ...], Group] = {}
        self._specs: dict[tuple[str, str], Definition | None] = {}

    async def check_all(self) -> None:
        after = 0, ""
        while page := await self._store.unfinished(*after):
            for name, version in {(run.lane.name, run.lane.version) for run, _ in page}:
                if (name, version) not in self._specs:
                    stored = await self._store.get_spec(name, version) if version else None
                    self._specs[name, version] = (
                        spec_definition(stored.body, version) if stored else None
                    )
            await outside_tasks(partial(self._check_page, page))
            after = page[-1][0].created_at, page[-1][0].run_id

    def _check_page(self, page: list[tuple[RunRecord, bytes]]) -> None:
        for run, journal in page:
            # A step on another worker and a query have no code to replay. Without a journal, the
            # run has continued as new since its row was read.
            if journal and not (run.parent and run.lane.kind == "activity"):
                self._check(run, journal)

    def _check(self, run: RunRecord, journal: bytes) -> None:
        lane, metadata = run.lane, Metadata()
        try:
            history = History(decode_entries(journal))
            if history.created.question is not None:
                return
            metadata = load_metadata(history.created)
            definition = registry.find(lane.kind, lane.name, lane.version, history.created.origin)
            if definition := definition or self._specs[lane.name, lane.version]:
                self._replay(run.run_id, definition, history)
                self._report.fine += 1
            else:
                what = "version" if registry.find(lane.kind, lane.name) else lane.kind
                self._note(self._report.missing, run, "", f"the code lacks this {what}", "")
        except Interrupted:
            raise PerdureError(
                f"run {run.run_id} of {lane.name} ran for {PATIENCE_SECONDS}s without awaiting, "
                f"at {self._watchdog.culprit}; the check stops here"
            ) from None
        except Mismatch as error:
            example = metadata.scrub(error.sides or str(error))
            self._note(self._report.diverging, run, error.where, error.cause, example)
        except Exception as error:
            cause = f"it cannot be replayed ({type(error).__name__})"
            self._note(self._report.diverging, run, "", cause, metadata.scrub(error_message(error)))

    def _replay(self, run_id: str, definition: Definition, history: History) -> None:
        if not any(type(entry) is Started for entry in history.entries):
            definition.load_input(history.created.input)
            return
        made: list[Execution] = []

        def fresh() -> Execution:
            made.append(Execution(run_id, definition.name, history.created, definition.execute))
            self._watchdog.watched = made[-1]
            return made[-1]

        try:
            # An attempt that is taken back may fail again, as it did before.
            may_fail = goes_back(history)
            execution = restore(fresh, history, [], self._store.now())
            if execution.ended and execution.ended.status is Status.FAILED and not may_fail:
                raise failed_instead(execution, "the run goes on")
        finally:
            try:
                for execution in made:
                    execution.close()
            finally:
                self._watchdog.leave()

    def _note(
        self, groups: list[Group], run: RunRecord, where: str, cause: str, example: str
    ) -> None:
        name, version = run.lane.name, run.lane.version
        if (group := self._groups.get(key := (name, version, where, cause))) is None:
            group = self._groups[key] = Group(name, version or None, where or None, cause, example)
            groups.append(group)
        group.count += 1
        if group.count <= _MOST_NAMED:
            group.run_ids.append(run.run_id)
