"""What a node holds back while it tries the runs that may have killed a process."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure.actors.services.quarantine import Quarantine
from perdure.actors.tasks import Tasks
from perdure.core.blame import BODY, Death, Trial
from perdure.core.log.effects import OpenStep
from perdure.core.run.decision import Decision


class Node:
    """Stores a trial only when it is told to."""

    def __init__(self):
        self.announced, self._stored = [], None
        self.quarantine = Quarantine(Tasks(), self._read_deaths, self._announce, lambda: True, lambda: None)

    async def _read_deaths(self, names):
        return dict.fromkeys(names, Death(lasted=10.0)), 0.0

    def _announce(self, trial, stored):
        self.announced.append(trial)
        self._stored = stored

    async def admit(self, run):
        self.quarantine.admit(run, ["first death", "second death"])
        await asyncio.sleep(0)

    def store(self):
        self._stored()
        return self.announced[-1]

    def may_turn(self, runs):
        return "".join(filter(self.quarantine.may_turn, runs))

    def may_start(self, run, entities):
        restriction = self.quarantine.restriction(run)
        return [entity for entity in entities if restriction.allows(entity, was_in_flight=True)]

    async def try_steps(self, run, entities):
        """Takes the run past its body's trial, to the first of those of its steps in flight."""
        await self.admit(run)
        self.store()
        assert self.quarantine.may_turn(run)
        steps = {entity: OpenStep("work", crashes=1) for entity in entities}
        self.quarantine.decided(run, Decision(0.0, held=entities), steps, lambda: None)
        self.quarantine.rested(run, entities)
        return self.store()

    def step_returned(self, run, entity):
        self.quarantine.step_returned(SimpleNamespace(run=SimpleNamespace(id=run), entity=entity))


@pytest.fixture
def node():
    return Node()


async def test_one_death_makes_no_suspect(node):
    node.quarantine.admit("m", ["first death"])
    assert (node.quarantine.active, node.quarantine.restriction("m")) == (False, None)


async def test_a_suspect_turns_only_once_its_trial_is_stored_and_then_no_other_run_does(node):
    await node.admit("m")
    assert node.may_turn("amz") == ""
    assert node.store() == Trial((("m", BODY),), alone=True)
    assert node.may_turn("amz") == "m"
    assert node.may_start("a", [1]) == []


async def test_all_go_on_once_the_end_of_the_last_trial_is_stored(node):
    await node.admit("m")
    node.store()
    assert node.may_turn("m")
    node.quarantine.rested("m", ())
    assert node.may_turn("amz") == ""
    assert node.store() is None
    assert (node.may_turn("amz"), node.quarantine.active) == ("amz", False)


async def test_after_a_step_that_was_tried_alone_has_returned_its_body_is_tried_again(node):
    assert (await node.try_steps("m", [1, 2])).suspects == (("m", 1),)
    assert node.may_start("m", [1, 2]) == [1]
    node.step_returned("m", 1)
    assert node.may_turn("m") == ""
    assert node.store().suspects == (("m", BODY),)


async def test_a_groups_trial_goes_on_when_one_of_its_steps_returns(node):
    trial = await node.try_steps("m", range(1, 9))
    node.step_returned("m", 1)
    assert node.announced[-1] is trial
    assert (node.may_start("m", range(1, 9)), node.may_turn("amz")) == ([1, 2], "amz")


async def test_a_node_that_stops_names_the_runs_whose_body_it_has_not_tried(node):
    await node.try_steps("tried", [1])
    await node.admit("waiting")
    assert node.quarantine.stop() == ["waiting"]
