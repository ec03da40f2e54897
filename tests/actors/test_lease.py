"""What a node says of a stall that has cost it its lease."""

import pytest

from perdure.actors.services.lease import _Stall


@pytest.mark.parametrize(
    ("steps", "named"), [("", "none"), ("abcdefghijkl", "'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j'")]
)
def test_a_stall_names_at_most_ten_of_the_steps_that_were_running(steps, named):
    assert f"The steps that were running: {named}. " in str(_Stall(3.0, True, list(steps)))


@pytest.mark.parametrize("blocked", [False, True])
def test_a_stall_suggests_a_freeze_only_if_the_process_did_not_run(blocked):
    assert ("frozen" in str(_Stall(3.0, blocked, []))) is not blocked
