"""What a run has open, as folded from its log or read from a machine's snapshot."""

import msgspec
import pytest
from msgspec import Raw

from perdure.core.log import events as ev
from perdure.core.log.effects import Effects, Open, fold

CREATED = ev.StepCreated("work", Raw(b"{}"), entity=1)


def effects_of(*events):
    effects = Effects()
    for event in events:
        effects.absorb(event)
    return effects


@pytest.mark.parametrize(
    ("fields", "ends_it"),
    [
        ({"attempt": 2}, True),
        ({"attempt": 1, "crashes": 1}, True),
        ({"attempt": 1, "execution": 1}, True),
        ({"attempt": 1, "execution": 2}, False),
        ({"attempt": 1}, False),
    ],
)
def test_only_a_later_attempt_a_crash_or_its_own_return_ends_a_running_execution(fields, ends_it):
    started = ev.StepStarted(1, remote=True, entity=1)
    effects = effects_of(CREATED, started, ev.StepRetrying(due=5.0, entity=1, **fields))
    assert effects.open.steps[1].running is not ends_it
    assert effects.timers.due == ({1: 5.0} if ends_it else {})


def test_a_step_of_which_a_stored_snapshot_has_only_the_name_is_new_and_needs_no_permit():
    restored = Effects(msgspec.json.decode(b'{"steps": {"1": {"name": "work"}}}', type=Open))
    assert (restored.open, list(restored.ready)) == (effects_of(CREATED).open, [1])


def test_a_fold_passes_over_what_follows_an_entitys_end():
    wait = ev.WaitCreated(5.0, True, entity=2)
    still_open, ended = fold(
        [CREATED, wait, ev.StepCompleted(entity=1), ev.StepStarted(1, entity=1), CREATED]
    )
    assert (still_open, ended) == (Open(waits={2: wait}), [1, 2])
