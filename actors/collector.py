"""Spaces out the cycle collector's passes while a node is crowded.

Each busy run holds about 75 objects, and makes no garbage cycles. At Python's own threshold the collector
would walk over them again and again, at a cost of up to a quarter of the throughput.
"""

import asyncio
import gc

YOUNG = 50_000
"""New objects between two passes. It also bounds the garbage that can gather meanwhile."""
CALM = 1.0
"""Seconds without a crowd, after which the application has its own threshold back."""


class Collector:
    def __init__(self) -> None:
        self._own: int | None = None
        """The application's threshold, while this one has replaced it."""
        self._calm: asyncio.TimerHandle | None = None

    def space_out(self) -> None:
        if 0 < (young := gc.get_threshold()[0]) < YOUNG:
            self._own = young
            gc.set_threshold(YOUNG)
        if self._calm is not None:
            self._calm.cancel()
        self._calm = asyncio.get_running_loop().call_later(CALM, self.restore)

    def restore(self) -> None:
        if self._calm is not None:
            self._calm.cancel()
        if self._own is not None and gc.get_threshold()[0] == YOUNG:
            gc.set_threshold(self._own)
        self._own = self._calm = None
