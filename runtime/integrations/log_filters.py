"""Filters for `logging`: one names each record's run and step, and one drops what a replay logs again."""

import logging

from perdure.actors.steps.attempt import CURRENT
from perdure.workflows.replayer import current_replayer

_FIELDS = "run_id", "workflow", "step", "attempt"


class ContextFilter(logging.Filter):
    """Puts `run_id`, `workflow`, `step` and `attempt` on every record, and drops none. Add it to a handler.

    In a body `step` and `attempt` are `None`, and outside a run all four are. A field that the record
    has already, from `extra=` or from an earlier filter, is kept.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Adds the fields, and returns true."""
        for name, value in zip(_FIELDS, _whereabouts(), strict=True):
            vars(record).setdefault(name, value)
        return True


def _whereabouts() -> tuple[str | None, str | None, str | None, int | None]:
    if (replayer := current_replayer()) is not None:
        return replayer.run, replayer.workflow.name, None, None
    if (attempt := CURRENT.get(None)) is not None:
        return attempt.task.run.id, attempt.task.run.workflow, attempt.task.name, attempt.task.attempt
    return None, None, None, None


class ReplayFilter(logging.Filter):
    """Drops what a workflow's body logs during replay. Add it to a handler, or to the body's logger."""

    def filter(self, record: logging.LogRecord) -> bool:
        """False for a record that a body logs while it is replayed."""
        replayer = current_replayer()
        return replayer is None or not replayer.replaying
