"""A node's background tasks, kept so that none outlives it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any


class Tasks:
    """Each starts in an empty context, so no caller's values leak into it."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[None], None] = {}

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        return self.adopt(asyncio.get_running_loop().create_task(work, context=contextvars.Context()))

    def adopt(self, task: "asyncio.Task[None]") -> "asyncio.Task[None]":
        self._running[task] = None
        task.add_done_callback(self._running.pop)
        return task

    async def cancel(self, patience: float) -> None:
        for task in self._running:
            if not task.cancelling():
                task.cancel()
        if self._running:
            await asyncio.wait(list(self._running), timeout=patience)
