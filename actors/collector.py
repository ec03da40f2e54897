"""Spaces out the cycle collector's passes while a node is crowded.

Each busy run holds about 75 objects, and makes no garbage cycles. At Python's own threshold the collector
would walk over them again and again, at a cost of up to a quarter of the throughput.
"""

import asyncio
import gc

SPACED = (50_000, 1, 1)
"""New objects between two passes. Older generations get their turn sooner, or their garbage would stay."""
CALM = 1.0
"""Seconds without a crowd, after which the application has its own thresholds back."""


class Collector:
    def __init__(self) -> None:
        self._own: tuple[int, int, int] | None = None
        """The application's thresholds, while they are replaced."""
        self._calm: asyncio.TimerHandle | None = None

    def space_out(self) -> None:
        if 0 < (own := gc.get_threshold())[0] < SPACED[0]:
            self._own = own
            gc.set_threshold(*SPACED)
        if self._calm is not None:
            self._calm.cancel()
        self._calm = asyncio.get_running_loop().call_later(CALM, self.restore)

    def restore(self) -> None:
        if self._calm is not None:
            self._calm.cancel()
        if self._own is not None and gc.get_threshold() == SPACED:
            gc.set_threshold(*self._own)
        self._own = self._calm = None
