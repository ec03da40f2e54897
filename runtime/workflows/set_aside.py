"""The calls of steps that a retry or a rewind has set aside, and what they mean for the calls that follow.

A later call that equals one of them takes over its idempotency key, and for a kept step its result too.
A later call of the same step with other arguments might repeat an effect, and may be refused.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import islice

from msgspec import Raw

from perdure.core.errors import Invalid, WrongState
from perdure.core.log import events as ev
from perdure.core.signature import Signature

_COMPARED = 100
"""Arguments that are not found byte for byte are compared with this many, so that the work stays linear."""


class SetAsideCalls:
    def __init__(self, retries: Sequence[ev.RunRetried]) -> None:
        self._unfinished = {each.entity: each.key for event in retries for each in event.unfinished or ()}
        """The keys of the steps that were open at a retry, until their creation is met."""
        self._by_name: defaultdict[str, OrderedDict[str, ev.SetAsideCall]] = defaultdict(OrderedDict)
        """For each step, its calls by their keys."""
        self._by_arguments: defaultdict[tuple[str, bytes], deque[str]] = defaultdict(deque)
        self._dropped: list[ev.SetAsideCall] = []
        self._keyless: dict[int, str] = {}
        """The names of the unfinished steps that have taken over no key."""

    def note_created(self, created: ev.StepCreated) -> str | None:
        """Returns the step's key if the body may have dropped its call."""
        if created.key is not None:
            self._by_name[created.name].pop(created.key, None)
        elif created.entity in self._unfinished:
            self._keyless[created.entity] = created.name
        return self._unfinished.pop(created.entity, None)

    def add_dropped(self, created: ev.StepCreated, key: str) -> ev.SetAsideCall:
        self._dropped.append(call := ev.SetAsideCall(created, key))
        self._add(call)
        return call

    def reopened(self, event: ev.Reopened) -> None:
        """The event lists all that are set aside but the dropped ones, which only a replay finds."""
        self._dropped = [call for call in self._dropped if call.key in self._by_name[call.created.name]]
        unfinished = {each.entity for each in event.retried.unfinished or ()}
        if isinstance(event.retried, ev.RunRewound):  # the calls that took their place may be set aside now
            self._dropped = [call for call in self._dropped if call.created.entity in unfinished]
        for call in self._dropped:
            call.guarded = not event.retried.forced and (call.guarded or call.created.entity in unfinished)
        self._by_name.clear()
        self._by_arguments.clear()
        for call in self._dropped + event.calls:
            self._add(call)

    def overlooked(self, event: ev.Reopened) -> list[int]:
        """The unfinished steps that took over no key, though calls of their name had been set aside."""
        oldest: dict[str | None, int] = {}
        for call in sorted(event.calls, key=lambda call: call.created.entity):
            oldest.setdefault(call.created.name, call.created.entity)
        entities = (each.entity for each in event.retried.unfinished or ())
        return [entity for entity in entities if oldest.get(self._keyless.get(entity), entity) < entity]

    def _add(self, call: ev.SetAsideCall) -> None:
        self._by_name[call.created.name][call.key] = call
        self._by_arguments[call.created.name, bytes(call.created.args)].append(call.key)

    def take(self, created: ev.StepCreated, matches: Callable[[ev.Event], bool]) -> ev.SetAsideCall | None:
        """The first that equals a new call."""
        if not (calls := self._by_name.get(created.name)):
            return None
        keys = self._by_arguments.get((created.name, bytes(created.args)))
        while keys:
            if (call := calls.pop(keys.popleft(), None)) is not None:
                return call
        key = next((key for key, call in islice(calls.items(), _COMPARED) if matches(call.created)), None)
        return None if key is None else calls.pop(key)

    def check(self, created: ev.StepCreated, describe: Callable[[ev.Event], str]) -> None:
        """For a new call that equals none of these. Raises `WrongState` if it may not be made."""
        for call in self._by_name.get(created.name, {}).values():
            if call.kept:
                why = "a rewind has kept that so that it happens once. Mend the call and retry"
                remedy = "or rewind again without keeping the step"
            elif call.begun and call.guarded:
                why = "that had begun, so the new call might repeat its effect"
                remedy = (
                    "and was not made. If it is safe, use retry(force=True), or --force on the command line"
                )
            else:
                continue
            raise WrongState(
                f"the body calls {describe(created)} in place of {describe(call.created)}; {why}, {remedy}"
            )


def check_kept_result(result: Raw, signature: Signature) -> None:
    """Raises `WrongState` if the step has changed so that the body could not be given the result."""
    try:
        signature.result.decode_accepted(result, signature.result_title)
    except Invalid as error:
        raise WrongState(
            f"a rewind has kept a result that its step no longer accepts: {error}. "
            "Mend the step's type and retry, or rewind again without keeping the step"
        ) from None
