"""The chaos benchmark in short."""

import pytest

from benchmarks.chaos.trial import FAULTS, run_trial


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_nothing_is_lost_or_repeated_through_a_kill_a_freeze_and_a_restart(servers, kind):
    servers(kind)  # which skips the test where there is none
    # On a loaded machine the time of a takeover proves nothing, so the benchmark alone judges it.
    findings = await run_trial(kind, runs=200, seed=1, lease=1, slack=60, at_once=20, deadline=90)

    assert {check: found for check, found in findings.violations.items() if found} == {}
    assert {fault.kind for fault in findings.faults} == set(FAULTS)
    assert findings.remote_steps > 0
