"""The book is whole, and its duplicates are written by nodes."""

import attrs
import pytest

from perdure.sim import book
from perdure.sim.search import play

RACES = [race for race in book.races().values() if race.row is not None]
STALE_WRITES = [race for race in RACES if 42 <= race.row <= 52]

COPIED = {
    42: "step_completed",
    43: "run_started",
    44: "step_created",
    45: "step_started",
    46: "step_retrying",
    47: "wait_created",
    48: "wait_completed",
    49: "hook_created",
    50: "hook_disposed",
    51: "step_failed step_completed",
    52: "hook_conflict attr_set hook_received",
}


def name(race):
    return race.name


def watch(race, *, fence):
    """Plays the race with this setting, whichever it asks for, and gives its trace and its world."""
    setup, worlds = race.setup(), []

    async def watched(world):
        worlds.append(world)
        await setup.scenario(world)

    trace, _ = play(attrs.evolve(setup, scenario=watched, fence=fence), 0)
    return trace, worlds[0]


def test_the_book_has_every_row():
    assert {race.row for race in RACES} == set(range(1, 66))


def test_no_two_races_share_a_summary():
    assert len({race.summary for race in RACES}) == len(RACES)


@pytest.mark.parametrize("row", COPIED)
def test_a_node_that_has_lost_its_run_commits_a_real_duplicate(row):
    copied = []
    for race in (race for race in RACES if race.row == row):
        trace, world = watch(race, fence=False)
        assert not trace.violations
        [copy] = world.duplicates
        assert copy.node in [node.name for node in world.nodes]
        assert world.refusals == [(copy.node, "behind")]
        copied.append(copy.type)
    assert copied == COPIED[row].split()


@pytest.mark.parametrize("race", STALE_WRITES, ids=name)
def test_the_fence_refuses_the_write_that_would_be_a_duplicate(race):
    _, world = watch(race, fence=True)
    assert "lost" in [reason for _, reason in world.refusals]
    assert not world.duplicates
