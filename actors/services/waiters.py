"""Callers who wait for something of a run: its ending, an answer, a chunk, a change. One query serves all."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from perdure.actors.futures import copy_of, resolve
from perdure.actors.host import Host, Timer
from perdure.actors.polling import POLL_FASTEST, POLL_SLOWEST, SLOW_POLL
from perdure.actors.storage_actor import StorageActor
from perdure.actors.tasks import Tasks
from perdure.core.codec import Codec
from perdure.core.errors import Error, NotFound, NotStarted, Unavailable, WrongState
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.queries import WaitedState, WaitersQuery
from perdure.core.ledger.records import RunRow, birth
from perdure.core.log import packing
from perdure.core.log.events import Event
from perdure.core.log.history import first_ending
from perdure.core.messages import ANSWER, Answer

_MAX_LOOK = 1000
_SHORT_LINE = 50
_PAUSE_A_WAITER = 0.0002
_REST_FACTOR = 20
"""Polls leave the store alone for this many times as long as they took."""


class Ended(NamedTuple):
    workflow: str
    version: int
    ending: Event


class _Waiter(msgspec.Struct, eq=False):
    future: "asyncio.Future[Any]"
    receipt: str | None = None
    until: Callable[[RunRow], bool] | None = None
    patient: bool = True
    established: bool = False
    """The run is known to exist, so it waits through an outage."""
    birth: tuple[int, float] | None = None
    """Of the run that it first saw, which may since have been deleted and its id used again."""


def replaced(run: str) -> NotFound:
    return NotFound(f"run {run!r} was deleted during the wait, and another run has its id now")


class Waiters:
    def __init__(
        self, storage: StorageActor, host: Host, codec: Codec, tasks: Tasks, is_here: Callable[[str], bool]
    ) -> None:
        """`is_here` says whether this node has a run loaded, and so will tell of it without being asked."""
        self._storage, self._host, self._codec, self._tasks, self._is_here = (
            storage,
            host,
            codec,
            tasks,
            is_here,
        )
        self._loop, self._closed = asyncio.get_running_loop(), False
        self._waiters: dict[str, dict[_Waiter, None]] = {}
        self._to_check: dict[str, None] = {}
        self.watched: Counter[str] = Counter()
        """The runs of which someone waits for any change."""
        self.reading = False
        self._timer: Timer | None = None
        self._poll = POLL_FASTEST

    async def ending(self, run: str, *, patient: bool = True) -> Ended | None:
        """If it is not `patient`, it looks once and returns `None` for an unfinished run."""
        return await self._wait(run, _Waiter(self._loop.create_future(), patient=patient))  # type: ignore[no-any-return]

    async def answer(self, run: str, receipt: str) -> Answer:
        return await self._wait(run, _Waiter(self._loop.create_future(), receipt, established=True))  # type: ignore[no-any-return]

    async def until(self, run: str, test: Callable[[RunRow], bool]) -> None:
        await self._wait(run, _Waiter(self._loop.create_future(), until=test, established=True))

    async def change(self, run: str, test: Callable[[RunRow], bool]) -> None:
        """As `until`, for what the store sends no notice of, since each commit would have to send one.

        It looks after each commit of the run on this node, and else polls as if there were no notices.
        """
        self.watched[run] += 1
        try:
            await self.until(run, test)
        finally:
            self.watched[run] -= 1
            if not self.watched[run]:
                del self.watched[run]

    def ended(self, run: str, born: tuple[int, float], workflow: str, version: int, ending: Event) -> None:
        """A run on this node has ended, so those who wait for that need no read."""
        waiters = self._waiters.get(run, {})
        for waiter in [each for each in waiters if each.receipt is None and each.until is None]:
            if waiter.birth in (None, born):
                resolve(waiter.future, Ended(workflow, version, ending))
                del waiters[waiter]

    def recheck(self, run: str) -> None:
        if self._waiters.get(run) and not self._closed:
            self._to_check[run] = None
            if not self.reading:
                self.reading = True
                self._tasks.spawn(self._look())

    def recheck_all(self) -> None:
        for run in self._waiters:
            if not self._is_here(run) or run in self._to_check:
                self.recheck(run)

    def close(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        for waiters in self._waiters.values():
            for waiter in waiters:
                resolve(
                    waiter.future, NotStarted("the runtime stopped during the wait; the run itself goes on")
                )

    async def _wait(self, run: str, waiter: _Waiter) -> Any:
        if self._closed:
            raise NotStarted("the runtime has stopped; the run itself goes on")
        waiters = self._waiters.setdefault(run, {})
        waiters[waiter] = None
        if waiter.established or not waiter.patient or not self._is_here(run):
            self._poll = POLL_FASTEST
            self.recheck(run)
        else:
            waiter.established = True
        try:
            return await waiter.future
        finally:
            waiters.pop(waiter, None)
            if not waiters and self._waiters.get(run) is waiters:
                del self._waiters[run]

    async def _look(self) -> None:
        failed: list[str] = []
        started = self._host.now()
        try:
            while self._to_check:
                runs, self._to_check = list(self._to_check), {}
                for first in range(0, len(runs), _MAX_LOOK):
                    if not await self._look_at(runs[first : first + _MAX_LOOK]):
                        failed += runs[first : first + _MAX_LOOK]
                # Each answer in a long line rechecks all of it, and a look for each would be quadratic.
                line = max(len(self._waiters.get(run, ())) for run in runs)
                if line > _SHORT_LINE:
                    await asyncio.sleep(min(line * _PAUSE_A_WAITER, POLL_SLOWEST))
        finally:
            self.reading = False
        self._to_check = dict.fromkeys(run for run in failed if run in self._waiters)
        if self._timer is not None:
            self._timer.cancel()
        self._poll = min(self._poll * 1.5, POLL_SLOWEST)
        delay = (
            SLOW_POLL if self._storage.store.capabilities.notifications and not self.watched else self._poll
        )
        delay = max(delay, min((self._host.now() - started) * _REST_FACTOR, 1.0))
        self._timer = self._host.call_idle(delay, self.recheck_all) if self._waiters else None

    async def _look_at(self, runs: list[str]) -> bool:
        pairs = [(run, waiter) for run in runs for waiter in self._waiters.get(run, ())]
        if not pairs:
            return True
        endings = {run for run, waiter in pairs if waiter.receipt is None and waiter.until is None}
        try:
            found = await self._storage.read(
                WaitersQuery(runs, endings, [w.receipt for _, w in pairs if w.receipt])
            )
        except Exception as error:
            for _, waiter in pairs:
                if not isinstance(error, Unavailable):
                    resolve(waiter.future, error)
                elif not waiter.established:
                    resolve(waiter.future, copy_of(error))
            return False
        for run, waiter in pairs:
            try:
                self._judge(run, waiter, found)
            except Error as error:
                resolve(waiter.future, error)
            waiter.established = True
        return True

    def _judge(self, run: str, waiter: _Waiter, found: WaitedState) -> None:
        row, codec = found.rows.get(run), self._codec
        if row is None:
            raise NotFound(f"{no_run(run)} any more") if waiter.established else no_run(run)
        waiter.birth = waiter.birth or birth(row)
        if waiter.birth != birth(row):
            raise replaced(run)
        if waiter.until is not None:
            if waiter.until(row):
                resolve(waiter.future, None)
        elif waiter.receipt is not None:
            if waiter.receipt in found.answers:
                resolve(waiter.future, codec.unpack(found.answers[waiter.receipt], ANSWER))
            elif row.status.finished:
                raise WrongState(f"run {run!r} is {row.status}, and takes no more messages")
        elif run in found.endings:
            resolve(
                waiter.future,
                Ended(row.workflow, row.version, first_ending(packing.unpack(found.endings[run], codec))),
            )
        elif not waiter.patient:
            resolve(waiter.future, None)
