"""A run's status."""

from enum import StrEnum


class Status(StrEnum):
    """Where a run stands. Each is also the string of its name in lower case."""

    PENDING = "pending"
    """Not begun."""
    BUSY = "busy"
    """Work is in flight."""
    WAITING = "waiting"
    """At rest, until a timer or a message."""
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DISCARDED = "discarded"

    @property
    def finished(self) -> bool:
        """Whether the run has ended, in any of the four ways."""
        return self in _FINISHED


_FINISHED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED, Status.DISCARDED})
