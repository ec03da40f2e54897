"""How often a node asks the store, for its waiting callers and for the outbox. No pause takes real time."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure.actors.host import Host
from perdure.actors.polling import POLL_FASTEST, POLL_SLOWEST
from perdure.actors.services.outbox import Outbox
from perdure.actors.services.waiters import Waiters
from perdure.actors.tasks import Tasks
from perdure.core.codec import Codec
from perdure.core.ledger.queries import WaitedState
from perdure.core.ledger.records import OutboxRow
from perdure.core.ledger.starts import new_row
from tests.storage.rig import create


class Clock(Host):
    """Notes each sleep, and skips it."""

    def __init__(self):
        super().__init__()
        self.pauses, self._now = [], 100.0

    def now(self):
        return self._now

    async def sleep(self, seconds):
        self.pauses.append(seconds)
        self._now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(asyncio, "sleep", (clock := Clock()).sleep)
    return clock


class Storage:
    store = SimpleNamespace(capabilities=SimpleNamespace(notifications=True))

    def __init__(self, read, write=None):
        self._read, self._write, self.reads = read, write, 0

    async def read(self, query):
        self.reads += 1
        return self._read()

    async def write(self, request):
        return self._write()


@pytest.mark.parametrize(("line", "pauses"), [(50, []), (100, [0.02]), (1000, [POLL_SLOWEST])])
async def test_one_read_serves_a_line_of_waiters_and_a_pause_follows_that_grows_with_it(clock, line, pauses):
    storage = Storage(lambda: WaitedState({"r": new_row(create("r"), 1, 0.0)}, {}, {}))
    waiters = Waiters(storage, clock, Codec(), Tasks(), lambda run: False)
    await asyncio.gather(*(waiters.until("r", lambda row: True) for _ in range(line)))
    waiters.close()
    assert (storage.reads, clock.pauses) == (1, pytest.approx(pauses))


async def poll_for(entry, storage, clock):
    polls = []
    tasks = SimpleNamespace(spawn=lambda work: polls.append(asyncio.create_task(work)) or polls[-1])
    outbox = Outbox(storage, clock, tasks)
    outbox.expect(entry)
    await asyncio.gather(*polls)
    return outbox


async def test_an_entry_that_never_commits_is_looked_for_ever_more_slowly_for_ten_seconds(clock):
    outbox = await poll_for(OutboxRow("key", "r"), Storage(lambda: False), clock)
    assert clock.pauses == sorted(clock.pauses)
    assert (clock.pauses[0], clock.pauses[-1]) == (POLL_FASTEST, 0.015)
    assert (sum(clock.pauses), outbox.expected) == (pytest.approx(10, abs=0.02), {})


async def test_the_polls_end_once_the_entry_has_committed_and_is_applied(clock):
    def drain():
        return [stored.pop()]

    stored = [entry := OutboxRow("key", "r")]
    outbox = await poll_for(entry, Storage(lambda: bool(stored) and len(clock.pauses) == 3, drain), clock)
    assert (stored, outbox.expected, len(clock.pauses)) == ([], {}, 3)
