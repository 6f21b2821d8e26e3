"""Holds what the engine recorded against the effects that were counted outside it."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from benchmarks.chaos.app import labels_of, result_of


class Effect(NamedTuple):
    run_id: str
    label: str
    attempt: int
    key: str
    pid: int
    began: float
    mark: str


class Fault(NamedTuple):
    kind: str
    pid: int | None
    began: float
    ended: float


@dataclass
class Findings:
    runs: int = 0
    steps: int = 0
    remote_steps: int = 0
    # Attempts that a fault cut short, and that ran again with the same key.
    interrupted: int = 0
    faults: list[Fault] = field(default_factory=list)
    takeovers: dict[Fault, float] = field(default_factory=dict)
    seconds: float = 0
    violations: dict[str, list[str]] = field(default_factory=dict)


CHECKS = LOST, WRONG, REPEATED, STALE, RETRY, KEY, SLOW = (
    "runs lost",
    "wrong results",
    "recorded steps repeated",
    "stale commits",
    "retries used up",
    "idempotency keys changed or shared",
    "slow takeovers",
)


def read_effects(path):
    types = Effect.__annotations__.values()
    for line in path.read_text().splitlines():
        yield Effect(*(kind(word) for kind, word in zip(types, line.split(), strict=True)))


class Audit:
    def __init__(self, effects, faults):
        self.findings = Findings(faults=faults, violations={check: [] for check in CHECKS})
        self._effects = defaultdict(list)
        self._keys = set()
        thaws = [fault for fault in faults if fault.kind == "freeze"]
        for effect in sorted(effects, key=lambda effect: effect.began):
            # A process can freeze between the engine's last look at its lease and a step's first
            # line. That one step was in flight, whatever its clock says afterwards.
            if thaw := next((f for f in thaws if _follows(effect, f)), None):
                thaws.remove(thaw)
                if effect.began < thaw.ended + 0.05:
                    effect = effect._replace(began=thaw.began)
            self._effects[effect.run_id, effect.label].append(effect)

    def check_run(self, n, status):
        """`status` is None for a run that the store does not have."""
        self.findings.runs += 1
        if status is None or status.status != "SUCCESS":
            said = status and f"{status.status} {status.error or status.waiting_for}"
            self._violated(LOST, f"run {n}: {said}")
            return
        value, marks = status.result
        if value != result_of(n):
            self._violated(WRONG, f"run {n}: {value}")
        if status.retry_count:
            self._violated(RETRY, f"run {n} was retried")
        for label, mark, step in zip(labels_of(n), marks, status.steps, strict=True):
            self._check_step(status.run_id, label, mark, step)

    def finish(self, longest_takeover):
        for fault, seconds in self.findings.takeovers.items():
            if seconds > longest_takeover:
                self._violated(SLOW, f"{seconds:.2f} s after the {fault.kind} of {fault.pid}")
        return self.findings

    def _check_step(self, run_id, label, mark, step):
        findings, where = self.findings, f"{run_id} {label}"
        effects = sorted(self._effects[run_id, label], key=lambda effect: effect.began)
        attempts = 2 if label.startswith("flaky") else 1
        findings.steps += 1
        findings.remote_steps += step.child_run_id is not None
        findings.interrupted += len(effects) - attempts
        kept = next((effect for effect in effects if effect.mark == mark), None)
        if kept is None:
            self._violated(WRONG, f"{where} has a result that it never gave")
            return
        if step.attempts != attempts or max(effect.attempt for effect in effects) != attempts:
            self._violated(RETRY, where)
        if {effect.key for effect in effects} != {kept.key} or kept.key in self._keys:
            self._violated(KEY, where)
        self._keys.add(kept.key)
        # Whoever began the step last held the run last, so only its outcome may be on record.
        for later in effects[effects.index(kept) + 1 :]:
            recorded = later.began > step.finished_at.timestamp()
            self._violated(REPEATED if recorded else STALE, f"{where}: {kept}, then {later}")
        for cut, again in pairwise(effects):
            if cut.attempt == again.attempt:
                self._note_takeover(cut, again)

    def _note_takeover(self, cut, again):
        takeovers = self.findings.takeovers
        for fault in self.findings.faults:
            if fault.pid == cut.pid and cut.began <= fault.began < again.began:
                takeovers[fault] = max(takeovers.get(fault, 0), again.began - fault.began)
                return

    def _violated(self, check, detail):
        self.findings.violations[check].append(detail)


def _follows(effect, freeze):
    return effect.pid == freeze.pid and effect.began > freeze.began
