"""Puts off the cycle collector for the length of one batch.

A batch makes many objects that live until the next commit. Collections in its midst would find no
garbage, yet age those objects, and so bring on full collections that cost a quarter of the throughput.
"""

import contextlib
import gc
from collections.abc import Iterator

_WORTH_IT = 16


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


_AS_IT_IS = contextlib.nullcontext()


def put_off(batch: int) -> contextlib.AbstractContextManager[None]:
    """For a block that does not await."""
    return _paused() if batch >= _WORTH_IT and gc.isenabled() else _AS_IT_IS
