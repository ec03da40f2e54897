"""What the callers who wait for a run are told, when it ends here and when the store fails."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure.actors.host import Host
from perdure.actors.services.waiters import Ended, Waiters
from perdure.actors.tasks import Tasks
from perdure.core.codec import Codec
from perdure.core.errors import Unavailable
from perdure.core.log import events as ev
from perdure.core.values import NULL


@pytest.fixture
async def waiters_with():
    """Gives waiters whose every read raises the error. Only the run "here" is loaded."""
    made = []

    def make(error):
        async def read(query):
            raise error

        store = SimpleNamespace(capabilities=SimpleNamespace(notifications=True))
        storage = SimpleNamespace(store=store, read=read)
        made.append(Waiters(storage, Host(), Codec(), Tasks(), lambda run: run == "here"))
        return made[-1]

    yield make
    for waiters in made:
        waiters.close()


async def at_rest():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_an_ending_on_this_node_reaches_those_who_wait_for_it_even_in_an_outage(waiters_with):
    waiters, ending = waiters_with(Unavailable("down")), ev.RunCompleted(NULL)
    result = asyncio.create_task(waiters.ending("here"))
    other = asyncio.create_task(waiters.until("here", lambda row: False))
    await at_rest()
    waiters.ended("here", (1, 0.0), "flow", 1, ending)
    await at_rest()
    assert (result.result(), other.done()) == (Ended("flow", 1, ending), False)
    other.cancel()


@pytest.mark.parametrize(("error", "waits_on"), [(Unavailable("down"), True), (RuntimeError("bug"), False)])
async def test_a_failed_read_is_raised_except_an_outage_for_a_run_known_to_exist(
    waiters_with, error, waits_on
):
    waiters = waiters_with(error)
    unknown = asyncio.create_task(waiters.ending("r"))
    known = asyncio.create_task(waiters.until("r", lambda row: True))
    await at_rest()
    assert type(unknown.exception()) is type(error)
    assert not known.done() if waits_on else known.exception() is error
    known.cancel()
