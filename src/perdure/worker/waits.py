"""Says what a run with nothing to run is waiting for."""

from perdure.core.command import Command, describe
from perdure.core.execution import Execution
from perdure.model.journal import TIMERS, Kind
from perdure.model.times import describe_time


def waiting_for(execution: Execution, timer: Command | None) -> tuple[str, bool]:
    """Also whether mail may come so soon that the run is worth keeping in memory."""
    until = f" until {describe_time(timer.due)}" if timer and timer.due else ""
    gate = None
    for command in execution.pending.values():
        if command.kind is Kind.APPROVAL:
            gate = gate or command
        elif command.kind not in TIMERS and command.due is None and not command.detached:
            return f"the {command.kind} {command.name!r}", True
    conditions = (
        what for future, (_, what) in (execution.conditions or {}).items() if not future.done()
    )
    if gate is not None:
        return f"the approval {gate.name!r}{until}", next(conditions, None) is not None
    if what := next(conditions, None):
        return what + until, True
    if timer is None or timer.due is None:
        return "a message", True
    what = describe(timer) if timer.kind in TIMERS else f"a retry of {timer.name}"
    return f"{what}, due at {describe_time(timer.due)}", False
