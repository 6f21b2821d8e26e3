"""Says what a run with nothing to run is waiting for."""

from perdure.core.command import Command, describe
from perdure.core.execution import Execution
from perdure.model.journal import TIMERS, Kind
from perdure.model.records import AND_FOR
from perdure.model.times import describe_time


def waiting_for(execution: Execution, timer: Command | None) -> tuple[str, bool]:
    """Also whether mail may come so soon that the run is worth keeping in memory."""
    gate = step = None
    for command in execution.pending.values():
        if command.kind is Kind.APPROVAL:
            gate = gate or command
        elif command.kind not in TIMERS and command.due is None and not command.detached:
            step = command
            break
    conditions = (execution.conditions or {}).items()
    condition = next((what for future, (_, what) in conditions if not future.done()), None)
    waits = [f"the {call.kind} {call.name!r}" for call in (step, gate) if call is not None]
    if condition:
        waits.append(condition)
    if gate is not None or condition:
        waits[-1] += f" until {describe_time(timer.due)}" if timer and timer.due else ""
    elif timer is not None and timer.due is not None:
        what = describe(timer) if timer.kind in TIMERS else f"a retry of {timer.name}"
        waits.append(f"{what}, due at {describe_time(timer.due)}")
    expects_mail = not waits or step is not None or condition is not None
    return AND_FOR.join(waits) or "a message", expects_mail
