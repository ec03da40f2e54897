"""Each test runs twice: its calls come from the worker itself, and from a client with no definitions."""

import contextlib

import pytest

from perdure import Runtime
from perdure.testing import VirtualRuntime


class Site:
    def __init__(self, stack, remote):
        self._stack, self._remote = stack, remote

    async def open(self, *definitions, **options):
        self.worker = self.caller = await self._stack.enter_async_context(
            VirtualRuntime(definitions, **options)
        )
        if self._remote:
            self.caller = await self._stack.enter_async_context(Runtime(store=self.worker._memory.sibling()))
        self.settle, self.advance = self.worker.settle, self.worker.advance

    async def start(self, machine, data=None, **options):
        """A handle on a new run that has gone as far as it can by itself."""
        if not hasattr(self, "worker"):
            await self.open(machine, **options)
        run = await self.worker.start(machine, data)
        await self.pause()
        return self.caller.get(run.id)

    async def pause(self):
        """Like `settle`, for when a task is held."""
        await self.advance(0, patience=0)

    async def children(self, run):
        infos = [info async for info in self.caller.runs() if info.parent == run.id]
        return [self.caller.get(info.id) for info in reversed(infos)]


@pytest.fixture(params=["worker", "client"])
async def site(request):
    async with contextlib.AsyncExitStack() as stack:
        yield Site(stack, request.param == "client")


@pytest.fixture
async def local():
    """For behaviour that does not depend on who calls."""
    async with contextlib.AsyncExitStack() as stack:
        yield Site(stack, False)
