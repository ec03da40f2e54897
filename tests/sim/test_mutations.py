"""The checks bite: each test breaks the runtime in one way, and the simulator must catch it."""

import asyncio

import pytest

from perdure import Retry, current, receive, sim, step, workflow
from perdure.actors import intake
from perdure.actors.behaviour import Answer
from perdure.actors.run_actor import RunActor
from perdure.actors.steps import Steps
from perdure.core.ledger import appends
from perdure.workflows.replayer import Replayer


@step(retry=Retry(delay=1))
async def shaky() -> int:
    await asyncio.sleep(1)
    if current().attempt == 1:
        raise ConnectionError
    return 1


@workflow
async def errand() -> int:
    total = await shaky()
    await asyncio.sleep(60)
    return total + await receive("more", int)


async def errand_is_run(world):
    run = await world.start(errand)
    await asyncio.sleep(100)
    await run.signal("more", 2)
    assert await run.result() == 3


async def old_owner_writes_first(world):
    a, b = world.nodes
    run = await a.start(errand)
    await world.until(run, "wait_created")
    await world.settle()
    a.freeze()
    late = b.hold(before="wait_completed")
    await late
    a.thaw()
    await world.settle()
    late.release()
    await run.signal("more", 2)
    assert await run.result() == 3


def wrap(patch, owner, name):
    """Replaces the function with the decorated one, which is given the original first."""

    def install(mutant):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: mutant(original, *args, **kwargs))

    return install


def no_duplicate_skip(patch):
    patch.setattr(Replayer, "_is_copy", lambda self, event: False)


def skip_before_offer(patch):
    @wrap(patch, Replayer, "_offer")
    def _(offer, self, event):
        return not (event.entity and self._is_copy(event)) and offer(self, event)


def a_skip_moves_the_clock(patch):
    @wrap(patch, Replayer, "_is_copy")
    def _(is_copy, self, event):
        self._advance_clock(event)
        return is_copy(self, event)


def an_answer_before_its_commit(patch):
    @wrap(patch, intake, "_open")
    def _(open_envelope, turn, envelope):
        open_envelope(turn, envelope)
        envelope.settle(Answer())


def a_step_before_its_commit(patch):
    @wrap(patch, Steps, "start")
    def _(start, self, turn):
        start(self, turn)
        while turn.prepared:
            self.launch(turn.prepared.pop())


def no_epoch_check(patch):
    patch.setattr(appends, "owns", lambda row, request: True)


def wake_at_not_kept(patch):
    @wrap(patch, appends, "_take_state")
    def _(take_state, tx, row, request):
        take_state(tx, row, request)
        if row.wake_at is not None and row.wake_at > tx.now:
            row.wake_at = None


def mail_applied_twice(patch):
    @wrap(patch, intake, "_read")
    def _(read, turn, mail):
        read(turn, mail)
        read(turn, mail)


def mail_dropped(patch):
    patch.setattr(intake, "_read", lambda turn, mail: None)


def a_deadline_recomputed(patch):
    @wrap(patch, RunActor, "_first_turn")
    def _(first_turn, self, turn, row):
        first_turn(self, turn, row)
        for entity, wait in turn.effects.open.waits.items():
            turn.effects.timers.set(entity, turn.now + wait.due - wait.at)


FREEZES = {"fence": False, "faults": sim.Faults.only("freeze")}
NO_FAULTS = {"faults": sim.Faults.only()}
MUTANTS = [
    (no_duplicate_skip, errand_is_run, FREEZES, "cannot be replayed"),
    (skip_before_offer, errand_is_run, NO_FAULTS, "skipped step_started #1, which is no copy"),
    (a_skip_moves_the_clock, errand_is_run, FREEZES, "yet its clock moved"),
    (an_answer_before_its_commit, errand_is_run, NO_FAULTS, "answered before its commit"),
    (a_step_before_its_commit, errand_is_run, NO_FAULTS, "without a committed start"),
    (no_epoch_check, old_owner_writes_first, NO_FAULTS, "which it did not own"),
    (wake_at_not_kept, errand_is_run, NO_FAULTS, "but wakes never"),
    (mail_applied_twice, errand_is_run, NO_FAULTS, "is a copy, despite the fence"),
    (mail_dropped, errand_is_run, NO_FAULTS, "awaits signal more"),
    (a_deadline_recomputed, errand_is_run, {"faults": sim.Faults.only("unload")}, "but wakes in"),
]


@pytest.mark.parametrize(
    ("mutate", "scenario", "options", "finding"), MUTANTS, ids=[row[0].__name__ for row in MUTANTS]
)
def test_a_broken_runtime_is_caught_where_the_shipped_one_passes(mutate, scenario, options, finding):
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        with pytest.raises(sim.Failure, match=finding) as caught:
            sim.explore(scenario, [errand], seeds=200, budget=20_000, **options)
    same_faults = {**options, "faults": sim.Faults(plan=caught.value.faults)}
    assert not sim.run(scenario, [errand], seed=caught.value.seed, **same_faults).violations
