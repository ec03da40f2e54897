"""The checks bite: each test breaks the runtime in one way, and the simulator must catch it."""

import asyncio

import pytest
from msgspec.structs import replace

from perdure import Limit, Permanent, Plugin, Rate, Retry, RunError, current, receive, sim, step, workflow
from perdure.actors.futures import resolve
from perdure.actors.steps.running import RunningSteps
from perdure.client import reopening
from perdure.core.ledger import appends, commit, deaths, lookups, permits, rates, starts, tallies
from perdure.core.ledger import requests as q
from perdure.core.log.events import HookDisposed
from perdure.core.messages import Answer
from perdure.core.run import decide, pausing
from perdure.core.run.decision import StepTask
from perdure.core.run.turn import Turn
from perdure.runtime import Runtime
from perdure.sim import book
from perdure.sim.search import play
from perdure.workflows.lifecycle import Lifecycle
from perdure.workflows.replayer import Replayer
from perdure.workflows.set_aside import SetAsideCalls
from tests.sim import hunt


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
    @wrap(patch, decide, "_take")
    def _(open_envelope, turn, envelope):
        open_envelope(turn, envelope)
        resolve(envelope.reply, Answer())


def a_step_before_its_commit(patch):
    @wrap(patch, RunningSteps, "reserve")
    def _(reserve, self, decision):
        reserve(self, decision)
        self.carry_out(decision, whole_run=False)
        decision.start, decision.drop = [], []


def no_epoch_check(patch):
    patch.setattr(appends, "owns", lambda row, request: True)


def wake_at_not_kept(patch):
    @wrap(patch, appends, "_take_state")
    def _(take_state, tx, row, request):
        take_state(tx, row, request)
        if row.wake_at is not None and row.wake_at > tx.now:
            row.wake_at = None


def mail_applied_twice(patch):
    @wrap(patch, decide, "_read")
    def _(read, turn, mail):
        read(turn, mail)
        read(turn, mail)


def mail_dropped(patch):
    patch.setattr(decide, "_read", lambda turn, mail: None)


def a_deadline_recomputed(patch):
    @wrap(patch, decide, "_after_load")
    def _(after_load, turn):
        after_load(turn)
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


def a_release_ignores_the_epoch(patch):
    release = commit.RULES[q.Release]

    def mutant(tx, request):
        row = tx.runs.get(request.run)
        return release(tx, request if row is None else replace(request, epoch=row.epoch))

    patch.setitem(commit.RULES, q.Release, mutant)


def a_disposal_overtakes_mail(patch):
    @wrap(patch, decide, "append_of")
    def _(append_of, turn):
        if turn.decision.ending is None and any(
            isinstance(event, HookDisposed) for event in turn.decision.events
        ):
            turn.ordered = False
        return append_of(turn)


def a_cancel_is_dropped_at_continue_as_new(patch):
    @wrap(patch, Lifecycle, "ending")
    def _(ending, self):
        if self._over and self._outcome is None:
            self._stop = None
        return ending(self)


def epochs_count_from_one(patch):
    patch.setattr(starts, "first_epoch", lambda request: 1)


@pytest.mark.parametrize(
    ("mutate", "name"),
    [
        (a_release_ignores_the_epoch, "late-release-meets-a-retried-run"),
        (a_disposal_overtakes_mail, "delivery-just-before-a-disposal"),
        (a_cancel_is_dropped_at_continue_as_new, "cancel-with-the-last-signal"),
        (epochs_count_from_one, "late-release-meets-a-reused-id"),
        (epochs_count_from_one, "late-retry-meets-a-reused-id"),
    ],
)
def test_a_race_of_the_book_fails_without_its_guard(mutate, name):
    setup = book.races()[name].setup()
    assert not play(setup, 0)[0].violations
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        assert play(setup, 0)[0].violations


def test_the_search_of_generated_workflows_finds_a_reused_epoch_unaided():
    """The cases and seeds are those of `make hunt`. It stops at the first that fails only when mutated."""
    first = hunt.ROTA.index(("workflows", True)) * hunt.BATCH
    for start in range(first, 50_000, hunt.BATCH * len(hunt.ROTA)):
        for seed, setup, command in hunt.generated("workflows", range(start, start + hunt.BATCH), "on"):
            if "slow" not in command or not ("replace" in command or "renew" in command):
                continue  # the others seldom have a write that outlasts its run, and take most of the time
            with pytest.MonkeyPatch.context() as patch:
                epochs_count_from_one(patch)
                violations = play(setup, seed)[0].violations
            if violations:
                assert not play(setup, seed)[0].violations
                return
    pytest.fail("no seed found it")


@step(concurrency=Limit(1))
async def scarce() -> None:
    await asyncio.sleep(1)


@step(rate=Rate(1, 60))
async def rationed() -> None:
    pass


@workflow
async def crowd() -> None:
    await asyncio.gather(scarce(), scarce(), rationed(), rationed())


@workflow
async def scarce_then_waits() -> None:
    await scarce()
    await receive("never")


async def both_are_run(world):
    await (await world.start(crowd)).result()
    await world.start(scarce_then_waits)


def one_permit_too_many(patch):
    @wrap(patch, permits.PermitRound, "_join")
    def _(join, self, row, ask, wanted, outcome):
        join(self, row, ask, replace(wanted, size=wanted.size + 1), outcome)


def a_permit_is_kept(patch):
    @wrap(patch, appends, "write_for_entities")
    def _(before_events, tx, row, extras):
        kept = replace(extras, returned=[]) if row.workflow == "scarce_then_waits" else extras
        return before_events(tx, row, kept)


def an_ending_is_not_told(patch):
    patch.setattr(Runtime, "_observe", lambda self, *args: asyncio.sleep(0))


@pytest.mark.parametrize(
    ("mutate", "finding"),
    [
        (one_permit_too_many, "made 2 at once, under a limit of 1"),
        (one_permit_too_many, "made 2 starts in 60 s, under a rate of 1"),
        (a_permit_is_kept, "has ended, and still has a permit"),
        (an_ending_is_not_told, "an observer never heard that crowd#1 ended"),
    ],
)
def test_limits_and_observers_are_checked_in_every_simulation(mutate, finding):
    def simulate():
        return sim.run(both_are_run, [crowd, scarce_then_waits], plugins=[Plugin("o", on_finished=repr)])

    assert not simulate().violations
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        with pytest.raises(sim.Failure, match=finding):
            simulate()


def never_retract(tx, node, *, blocked):
    pass


@pytest.mark.parametrize("name", ["cut-links-add-up-to-nothing", "freezes-add-up-to-nothing"])
def test_cuts_and_freezes_that_count_as_crashes_are_caught_blaming_a_healthy_run(name, monkeypatch):
    monkeypatch.setattr(deaths, "retract", never_retract)
    trace, _ = play(book.races()[name].setup(), 0)
    assert "blame" in [violation.rule for violation in trace.violations]


@step(concurrency=Limit(2))
async def pay(what: str) -> None:
    await asyncio.sleep(1)
    if what == "declined":
        raise Permanent("planned")


@workflow
async def purchase() -> None:
    await pay("deposit")
    await asyncio.gather(asyncio.sleep(10), pay("tax"), pay("rest"))
    try:
        await pay("declined")
    finally:
        await pay("fee")


async def pause_for_a_minute(whom, **name):
    await whom.pause(**name)
    await asyncio.sleep(60)
    await whom.resume(**name)


async def purchase_is_repaired(world):
    await world.set_limit("pay", 1)
    run = await world.start(purchase)
    await world.until(run, "step_started", count=2)
    await pause_for_a_minute(run)
    with pytest.raises(RunError):
        await run.result()
    await run.retry(force=True)
    with pytest.raises(RunError):
        await run.result()
    await run.rewind("step-1", keep=[pay])
    await world.until(run, "wait_created", count=2)
    await pause_for_a_minute(world, workflow=purchase)
    await world.stalled()
    fork = await run.fork((await run.steps())[0].id)
    await world.until(fork, "step_started", count=len(world.executions) + 1)
    await pause_for_a_minute(world, step=pay)
    await world.stalled()


def a_paused_step_starts(patch):
    patch.setattr(pausing, "hold_steps", lambda turn: None)


def a_paused_run_goes_on(patch):
    patch.setattr(Turn, "stands_still", False)


def timers_do_not_wait(patch):
    patch.setattr(Turn, "timers_wait", False)


def a_resume_does_not_make_the_run_due(patch):
    pause_run = commit.RULES[q.PauseRun]

    def mutant(tx, request):
        pause_run(tx, request)
        if not request.paused:
            tx.runs.get(request.run).wake(None)

    patch.setitem(commit.RULES, q.PauseRun, mutant)


def held_runs_are_not_woken(patch):
    async def none(tables, pause, limit):
        return []

    patch.setattr(lookups, "held_runs", none)


def a_kept_result_is_not_used(patch):
    @wrap(patch, SetAsideCalls, "take")
    def _(take, self, created, matches):
        return (call := take(self, created, matches)) and replace(call, result=None)


def a_retry_sets_no_key_aside(patch):
    patch.setattr(reopening, "_aside", lambda log, calls: [])


def two_calls_get_one_key(patch):
    patch.setattr(StepTask, "idempotency_key", property(lambda task: task.key or task.name))


def any_call_takes_a_key_over(patch):
    @wrap(patch, SetAsideCalls, "take")
    def _(take, self, created, matches):
        calls = self._by_name[created.name]
        return replace(calls.popitem()[1], result=None) if calls else None


def a_reopened_run_stays_in_the_tally(patch):
    @wrap(patch, tallies, "add_to_notes")
    def _(add_to_notes, tx, changes):
        add_to_notes(tx, {name: max(change, 0) for name, change in changes.items()})


def a_new_size_is_ignored(patch):
    patch.setattr(rates, "LIMIT_KIND", "nothing")


@pytest.mark.parametrize(
    ("mutate", "finding"),
    [
        (a_paused_step_starts, "step_started #.*, though that step is paused"),
        (a_paused_run_goes_on, "step_started #., though the run is paused"),
        (timers_do_not_wait, "wait_completed #.*, though its workflow is paused"),
        (timers_do_not_wait, "wait_completed #.*, though the run is held at the paused step pay"),
        (a_resume_does_not_make_the_run_due, "wakes never"),
        (held_runs_are_not_woken, "is left asleep, though step pay has been resumed"),
        (a_kept_result_is_not_used, "starts again, though a rewind has kept its result"),
        (a_retry_sets_no_key_aside, "has a new key, though an equal call was set aside"),
        (two_calls_get_one_key, "has the key of another call"),
        (any_call_takes_a_key_over, "has the key of a call with other arguments"),
        (a_reopened_run_stays_in_the_tally, "2 runs of purchase are failed, but the tally says 4"),
        (a_new_size_is_ignored, "made 2 at once, under a limit of 1"),
    ],
)
def test_repairs_are_checked_in_every_simulation(mutate, finding):
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        with pytest.raises(sim.Failure, match=finding):
            sim.run(purchase_is_repaired, [purchase], settings={"max_resident": 0})


def test_the_shipped_runtime_passes_those_checks():
    assert not sim.run(purchase_is_repaired, [purchase], settings={"max_resident": 0}).violations
