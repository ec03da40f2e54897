"""Which of a log's events are copies."""

import pytest

from perdure.core.log import events as ev
from perdure.core.log import history


def test_a_second_start_and_all_that_follows_an_entitys_end_are_copies():
    log = [ev.RunStarted(), ev.RunStarted(), *(ev.StepCompleted(entity=each) for each in (1, 2, 1))]
    assert history.copies(log) == [False, True, False, False, True]


@pytest.mark.parametrize(("setback", "is_copy"), [(2, False), (3, True)])
def test_a_retry_lets_an_entity_end_again_if_its_end_was_not_before_the_setback(setback, is_copy):
    retried = ev.RunRetried(ev.Setback(setback, 1), first=2)
    log = [ev.RunStarted(), ev.StepCancelled(entity=1), retried, ev.StepCompleted(entity=1)]
    assert history.copies(log)[-1] is is_copy
    assert history.copies(log[1:], first=2)[-1] is is_copy
