"""Three workers and their store, and what is done to them. Faults on different targets overlap."""

import asyncio
import itertools
import signal
import time

import attrs

from tests.chaos import app
from tests.processes.locks import write_lock

WORKERS = 3


@attrs.define
class Fault:
    kind: str
    victim: int | None
    """A worker's pid, or `None` for the store."""
    began: float
    over: float = float("inf")


class Faults:
    """`cluster` is the PostgreSQL server, or `None` for SQLite, which has no server to restart."""

    def __init__(self, crew, url, cluster, random):
        self._crew, self._url, self._cluster, self._random = crew, url, cluster, random
        self._workers = [None] * WORKERS
        self._listening = set()
        """Workers that have their signal handlers. SIGUSR1 would kill one that is starting or leaving."""
        self._busy = [asyncio.Lock() for _ in range(WORKERS + 1)]
        """One for each worker, then one for the store."""
        outages = ("full disk", "locked file") if cluster is None else ("database restart", "database crash")
        self._deck, self._kinds = [], ["SIGKILL", "SIGSTOP", "SIGTERM", *outages]
        self._freezes = itertools.cycle([1.5, 1.1, 3.5, 2])
        """In leases. The longest outlasts PostgreSQL's patience with a frozen transaction."""
        self.done = []

    async def start(self):
        await asyncio.gather(*map(self._replace, range(WORKERS)))

    async def strike(self, group):
        """Returns once the next fault has begun. It runs on, and is mended, in the task group."""
        if not self._deck:  # dealt like cards, so that even five faults are of every kind
            self._deck = self._random.sample(self._kinds, len(self._kinds))
            self._kinds = ["SIGKILL"] * 4 + ["SIGSTOP", "SIGTERM"] * 2 + self._kinds[-2:]
        kind = self._deck.pop()
        slots = self._random.sample(range(WORKERS), WORKERS) if kind.startswith("SIG") else [WORKERS]
        slot = min(slots, key=lambda slot: self._busy[slot].locked())
        await self._busy[slot].acquire()
        group.create_task(self._play(kind, slot))

    async def calm(self):
        """Returns once the workers have ceased to start runs of their own."""
        self._crew.open("calm")
        for worker in self._workers:
            await worker.says("calm")

    async def stop(self):
        for worker in self._workers:
            await self._terminate(worker)

    async def _play(self, kind, slot):
        worker = self._workers[slot] if slot < WORKERS else None
        if worker is not None and not worker.alive:
            raise AssertionError(
                f"worker {worker.pid} ended by itself with status {await worker.ended()}, "
                f"after {self.done[-5:]}:\n{worker.log}"
            )
        self.done.append(fault := Fault(kind, worker and worker.pid, time.time()))
        if kind == "SIGKILL":
            await worker.kill()
        elif kind == "SIGTERM":
            await self._terminate(worker)
        elif kind == "SIGSTOP":
            await worker.freeze()
            await asyncio.sleep(app.LEASE * next(self._freezes))
            worker.send(signal.SIGCONT)
        else:
            await self._outage(kind, app.LEASE * self._random.choice([0.1, 0.3, 0.6, 1.2]))
        fault.over = time.time()
        if kind in ("SIGKILL", "SIGTERM"):
            await self._replace(slot)
        self._busy[slot].release()

    async def _outage(self, kind, seconds):
        if kind == "locked file":
            async with write_lock(self._url):
                await asyncio.sleep(seconds)
        elif kind == "full disk":
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                for worker in self._listening:
                    worker.send(number)
                await asyncio.sleep(seconds if number == signal.SIGUSR1 else 0)
        else:
            await asyncio.to_thread(self._cluster.stop, crash=kind == "database crash")
            await asyncio.sleep(seconds / 2)
            await asyncio.to_thread(self._cluster.start)

    async def _terminate(self, worker):
        self._listening.remove(worker)
        worker.send(signal.SIGTERM)
        await worker.succeeds()

    async def _replace(self, slot):
        self._workers[slot] = self._crew.spawn(app.work, self._url)
        await self._workers[slot].says("ready")
        self._listening.add(self._workers[slot])
