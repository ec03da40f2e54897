"""The process that `perdure demo` kills: an ordinary worker, but for a plugin that lets the demo pace it.

It prints a line as each step begins, and lets one go on for each line that it reads. So the demo counts
executions apart from the log, and its kill lands part-way however fast the machine is.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from perdure import Plugin, Runtime, StepContext
from perdure.console.demo_workflow import manifest

STEPS_AT_ONCE = 4


async def work(store: str) -> None:
    """Ends with its standard input, so it never outlives the demo."""
    allowed = asyncio.Semaphore(0)

    async def paced(context: StepContext, call: Callable[[], Awaitable[Any]]) -> Any:
        print(context.idempotency_key, flush=True)
        await allowed.acquire()
        return await call()

    plugins = [Plugin("paced", around_step=paced)]
    async with Runtime([manifest], store=store, plugins=plugins, max_steps=STEPS_AT_ONCE, shutdown_grace=0):
        while await asyncio.to_thread(sys.stdin.readline):
            allowed.release()


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
