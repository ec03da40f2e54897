"""The queue that runs bodies keeps one run's trouble from the others."""

import asyncio

import pytest

from perdure.actors.host import Host
from perdure.actors.turn_queue import TurnQueue


class Run:
    title = "run", "workflow"

    def __init__(self, *, held=False):
        self.held, self.crashes, self.releases = held, [], []

    def crash(self, error):
        self.crashes.append(error)

    def release(self, delay=None):
        self.releases.append(delay)


def raising(error):
    def work():
        raise error

    return work


async def test_an_error_crashes_its_own_run_and_the_next_has_its_turn():
    queue, broken, healthy, error, done = TurnQueue(Host(), lambda: None), Run(), Run(), KeyError(), []
    queue.put(broken, raising(error))
    queue.put(healthy, lambda: done.append("healthy"))
    await queue.caught_up()
    assert (broken.crashes, healthy.crashes, done) == ([error], [], ["healthy"])


async def test_a_held_runs_work_waits_in_order_while_others_pass():
    queue, held, done = TurnQueue(Host(), lambda: None), Run(held=True), []
    for run, name in [(held, "first"), (held, "second"), (Run(), "other")]:
        queue.put(run, lambda name=name: done.append(name))
    await queue.caught_up()
    assert done == ["other"]
    held.held = False
    queue.release_held()
    await queue.caught_up()
    assert done == ["other", "first", "second"]


def test_ctrl_c_in_a_turn_reaches_the_program_and_hands_the_run_back_as_due_now():
    async def main():
        TurnQueue(Host(), lambda: None).put(run, raising(KeyboardInterrupt()))
        await asyncio.Event().wait()

    run = Run()
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert (run.crashes, run.releases) == ([], [0.0])
