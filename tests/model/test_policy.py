from datetime import timedelta

import pytest

from perdure import BusinessError, InvalidInput, RetryPolicy, UnstorableValue


def test_delays_grow_to_their_cap_and_end_with_the_retries():
    policy = RetryPolicy(5, timedelta(seconds=1), max_delay=10, backoff_multiplier=3, jitter=False)
    assert [policy.delay_after(OSError(), n) for n in range(1, 7)] == [1, 3, 9, 10, 10, None]


def test_jitter_spreads_delays_within_its_factor_and_the_cap():
    policy = RetryPolicy(10_000, initial_delay=10, jitter_factor=0.2)
    first = {policy.delay_after(OSError(), 1) for _ in range(50)}
    assert len(first) > 1 and all(8 <= delay <= 12 for delay in first)
    assert all(48 <= policy.delay_after(OSError(), 9_999) <= 60 for _ in range(50))


@pytest.mark.parametrize("error", [BusinessError("no"), UnstorableValue("no"), KeyError("no")])
def test_final_errors_are_not_retried_alone_or_in_a_group(error):
    policy = RetryPolicy(no_retry=(LookupError,))
    assert policy.delay_after(error, 1) is None
    assert policy.delay_after(ExceptionGroup("", [OSError(), error]), 1) is None
    assert policy.delay_after(ExceptionGroup("", [OSError()]), 1) is not None


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("max_retries", -1),
        ("initial_delay", "1s"),
        ("max_delay", float("nan")),
        ("backoff_multiplier", 0.5),
        ("jitter_factor", 2),
        ("no_retry", ["KeyError"]),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(InvalidInput, match=option):
        RetryPolicy(**{option: value})
