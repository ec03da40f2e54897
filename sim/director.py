"""Runs the loops one at a time under trio, in an order that the seed decides, and moves the clock.

Each loop has a trio task, and a cancel scope that a crash cancels. The tasks hand one baton around,
so trio's own order of scheduling decides nothing.
"""

import contextlib
import logging
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import sniffio
import trio
import trio.testing

from perdure.actors.asyncio_internals import set_running_loop
from perdure.actors.steps.attempt import CURRENT
from perdure.core.errors import Invalid
from perdure.sim.loop import SimLoop, earliest
from perdure.sim.trace import Moment, Violation

EPOCH = 1_893_456_000.0
"""Every simulation begins at 2030-01-01T00:00:00Z."""
_RUN_UP = 0.25
"""A jump lands this long before the next timer, so that the heartbeats that it passed over come first."""
_ROUNDS_AN_INSTANT, _CREEP = 2000, 0.01
"""Work takes no time, but a loop that polls without sleeping must still see the clock move."""
_REAL_IO = frozenset(
    {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "subprocess.Popen"}
    | {"os.system", "os.posix_spawn"}
)

_here = threading.local()
_listening = False


class Director:
    def __init__(self, seed: int, budget: int) -> None:
        self._clock = trio.testing.MockClock()
        self._clock.jump(EPOCH)
        self.now = self._active_at = EPOCH
        self.random = random.Random(f"order {seed}")
        self._stay = self.random.uniform(0.5, 0.95)
        self.moments: list[Moment] = []
        self.violations: list[Violation] = []
        self.cause: BaseException | None = None
        """The exception behind the first violation that has one."""
        self.over = False
        self.patience: Callable[[], float] = lambda: 0.0
        """How long after the last activity a poll might still find something."""
        self.lull: Callable[[bool], bool] = lambda final: False
        """Is told that nothing is ready, and whether that is final. It says if it has changed something."""
        self._budget, self._rounds, self._instant = budget, 0, 0
        self._loops: dict[SimLoop, tuple[trio.CancelScope, trio.Event]] = {}

    def direct(self, opening: Callable[[], None]) -> None:
        """Returns once the simulation is over. `opening` makes the first loop and gives it work."""

        async def main() -> None:
            async with trio.open_nursery() as self._nursery:
                opening()
                self._pass_on(None)

        try:
            trio.run(main, clock=self._clock)
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self.over = True

    def new_loop(self, name: str) -> SimLoop:
        loop, scope = SimLoop(name, self), trio.CancelScope()  # type: ignore[abstract]
        self._loops[loop] = scope, trio.Event()
        self._nursery.start_soon(self._live, loop, scope, name=name)
        return loop

    def kill(self, loop: SimLoop) -> None:
        """None of its callbacks runs again."""
        self._loops.pop(loop)[0].cancel()

    def mark_activity(self) -> None:
        """Something has happened that a poll could notice."""
        self._active_at = self.now

    def note(self, node: str, text: str) -> None:
        if not self.over:
            self.moments.append(Moment(self.now - EPOCH, node, text))

    def violate(self, rule: str, detail: str) -> None:
        if (violation := Violation(rule, detail)) not in self.violations:
            self.violations.append(violation)

    def failed(self, loop: SimLoop, message: str, error: BaseException | None) -> None:
        if not self.over:
            self.violate("error", f"on {loop.name}, {message}: {error!r}")
            self.cause = self.cause or error

    def refuse_io(self, what: str) -> NoReturn:
        attempt = CURRENT.get(None)
        message = (
            f"the scenario did real I/O ({what}), which no seed could repeat"
            if attempt is None
            else f"step {attempt.task.name!r} did real I/O ({what}), which no seed could repeat; "
            f"give it a stand-in with steps={{{attempt.task.name}: stand_in}}"
        )
        if not self.over:
            self.violate("real I/O", message)
            self.over = True
        raise Invalid(message)

    @contextlib.contextmanager
    def inside(self, loop: SimLoop | None) -> Iterator[None]:
        """Makes the thread look as it would under `asyncio.run`."""
        hooks, library = sys.get_asyncgen_hooks(), sniffio.thread_local.name
        sniffio.thread_local.name, _here.director = None, self
        set_running_loop(loop)
        sys.set_asyncgen_hooks(None if loop is None else loop.keep_generator, None)
        try:
            yield
        finally:
            sys.set_asyncgen_hooks(*hooks)
            set_running_loop(None)
            sniffio.thread_local.name, _here.director = library, None

    async def _live(self, loop: SimLoop, scope: trio.CancelScope) -> None:
        with scope:
            while loop in self._loops:
                await self._loops[loop][1].wait()
                self._loops[loop] = scope, trio.Event()
                with self.inside(loop):
                    self._pass_on(loop)

    def _pass_on(self, holder: SimLoop | None) -> None:
        """Runs the holder of the baton for as long as it is chosen, then wakes the task of the next."""
        chosen = holder or self._choose(None)
        while chosen is holder and chosen is not None:
            chosen.run_round()
            if chosen.after_round is not None:
                chosen.after_round()
            chosen = self._choose(chosen)
        if chosen is None:
            self._nursery.cancel_scope.cancel()
        else:
            self._loops[chosen][1].set()

    def _choose(self, last: SimLoop | None) -> SimLoop | None:
        self._rounds += 1
        self._instant += 1
        if self._rounds > self._budget:
            self.violate(
                "budget",
                f"it was still going after {self._budget:,} rounds of its loops, {self.now - EPOCH:g} s in; "
                "look for what never ends, or raise budget=",
            )
            self.over = True
        if self._instant > _ROUNDS_AN_INSTANT:
            self._move_to(self.now + _CREEP)
        while not self.over:
            ready = [loop for loop in self._loops if loop.ready and not loop.frozen]
            if len(ready) == 1:
                return ready[0]
            if ready:
                stays = last in ready and self.random.random() < self._stay
                return last if stays else self.random.choice(ready)
            self._advance()
        return None

    def _advance(self) -> None:
        awake = [loop for loop in self._loops if not loop.frozen]
        timer = min(earliest(loop.timers) for loop in awake)
        poll = min(earliest(loop.polls) for loop in awake)
        if min(timer, poll) > self.now:
            if self.lull(False):
                return
            if poll > self._active_at + self.patience():
                if timer == math.inf:
                    self.over = not self.lull(True) or self.over
                    return
                poll = max(poll, timer - _RUN_UP)
        self._move_to(min(timer, poll))

    def _move_to(self, when: float) -> None:
        while self.now < when:
            self._clock.jump(when - self.now)
            self.now, self._instant = self._clock.current_time(), 0
        for loop in self._loops:
            if not loop.frozen:
                loop.ring(loop.polls)
                if loop.ring(loop.timers):
                    self.mark_activity()


def listen() -> None:
    """Has simulations hear of the runtime's log and of blocking I/O. Other threads notice nothing."""
    global _listening
    if not _listening:
        _listening = True
        sys.addaudithook(_audit)
        logging.getLogger("perdure").addFilter(_overhear)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _REAL_IO and (director := getattr(_here, "director", None)) is not None:
        director.refuse_io(event)


def _overhear(record: logging.LogRecord) -> bool:
    """Faults make the runtime warn, and that is no news. An error inside one of its actors is."""
    director: Director | None = getattr(_here, "director", None)
    if director is None:
        return True
    if record.module in ("run_actor", "sweeper") and record.exc_info and not director.over:
        error = record.exc_info[1]
        director.violate("error", f"{record.getMessage()} ({type(error).__name__})")
        director.cause = director.cause or error
    return record.levelno < logging.WARNING
