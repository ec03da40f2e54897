"""When a failed attempt is followed by another."""

import math
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import (
    Discard,
    HeartbeatTimeout,
    Invalid,
    Permanent,
    Retry,
    RetryAfter,
    RunTimeout,
    StepTimeout,
    WaitTimeout,
)
from perdure.core.retry import is_final, next_delay


def delay_after(policy, attempt, *, errors=None, elapsed=0, asked=None, roll=0.5):
    errors = attempt if errors is None else errors
    return next_delay(policy, attempt=attempt, errors=errors, elapsed=elapsed, asked=asked, roll=roll)


def test_by_default_four_attempts_are_one_two_and_four_seconds_apart():
    assert [delay_after(Retry(), attempt) for attempt in (1, 2, 3, 4)] == [1, 2, 4, None]
    assert (delay_after(Retry(), 1, roll=0), delay_after(Retry(), 1, roll=1)) == (0.8, 1.2)


@given(st.integers(1, 10**6), st.floats(0, 1), st.floats(0, 1), st.floats(1, 1e6), st.floats(0, 1e4))
def test_no_delay_is_negative_or_above_the_maximum(attempt, roll, jitter, factor, delay):
    policy = Retry(attempts=10**7, delay=delay, factor=factor, jitter=jitter, max_delay=timedelta(minutes=1))
    assert 0 <= delay_after(policy, attempt, roll=roll) <= 60


def test_an_asked_delay_spends_an_attempt_but_is_no_error():
    policy = Retry(attempts=5, max_errors=2, max_delay=10)
    assert delay_after(policy, 4, errors=1, asked=500) == 500
    assert delay_after(policy, 5, errors=0, asked=1) is None
    assert delay_after(policy, 3, errors=2) is None


def test_no_attempt_begins_after_max_elapsed():
    policy = Retry(max_elapsed=10)
    assert (delay_after(policy, 1, elapsed=9), delay_after(policy, 1, elapsed=9.5)) == (1, None)
    assert delay_after(policy, 1, asked=11) is None


@pytest.mark.parametrize("never", [LookupError, (OSError, KeyError), [KeyError], lambda e: "sku" in str(e)])
def test_never_is_types_or_a_predicate(never):
    assert is_final(Retry(never=never), KeyError("sku"))
    assert not is_final(Retry(never=never), ValueError())


def test_some_errors_are_final_under_any_policy():
    assert all(is_final(Retry(), kind()) for kind in (Permanent, Discard, WaitTimeout, RunTimeout))
    assert not any(is_final(Retry(), kind()) for kind in (StepTimeout, HeartbeatTimeout, TimeoutError))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("attempts", 0),
        ("attempts", 1.5),
        ("attempts", True),
        ("delay", -1),
        ("delay", "1s"),
        ("delay", math.nan),
        ("factor", 0.5),
        ("max_delay", math.inf),
        ("jitter", 2),
        ("max_errors", 0),
        ("max_elapsed", 0),
        ("never", "KeyError"),
        ("never", [KeyError()]),
        ("never", int),
    ],
)
def test_a_wrong_option_is_refused_by_name(field, value):
    with pytest.raises(Invalid, match=field):
        Retry(**{field: value})


def test_retry_after_takes_a_duration():
    assert RetryAfter(timedelta(minutes=1)).delay == 60
    with pytest.raises(Invalid, match="delay"):
        RetryAfter("120")
