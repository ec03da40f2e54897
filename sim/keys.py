"""Checks the idempotency keys that steps run under, across retries, rewinds and forks.

Two calls share a key only if the later took it over from an equal one that was set aside, and an equal call
must take it over. A call that a rewind has kept does not start again once it has a result.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from perdure.core.log import events as ev
from perdure.core.log.history import idempotency_key
from perdure.core.run.decision import StepTask
from perdure.sim.fold import Fold

_NEW_KEY = "has a new key, though an equal call was set aside"


@attrs.define(eq=False)
class Call:
    id: tuple[str, int]
    """The run's secret when the call was made, and its entity. A fork's copy of a call has the same."""
    created: ev.StepCreated
    donor: "Call | None" = None
    """The call whose key it has taken over."""
    problem: str | None = None
    """What is wrong with its key, if it ever runs."""

    def has_key(self, key: str) -> bool:
        return key == (self.created.key or idempotency_key(*self.id))


class Keys:
    """The keys of all runs."""

    def __init__(self) -> None:
        self.of_call: dict[tuple[str, int], str] = {}
        self._first_user: dict[str, tuple[str, int]] = {}

    def check(self, call: Call, task: StepTask) -> Iterator[str]:
        """The call is about to run."""
        key, donor = task.idempotency_key, call.donor
        if call.problem is not None:
            yield call.problem
        if self.of_call.setdefault(call.id, key) != key:
            yield "has changed its key"
        elif donor is None and self._first_user.setdefault(key, call.id) != call.id:
            yield "has the key of another call"
        elif donor is not None and donor.created.args != call.created.args:
            step = getattr(task.invocation, "step")  # noqa: B009 - only a body's calls have a donor
            if step.check_args and not step.signature.same(donor.created.args, call.created.args):
                yield "has the key of a call with other arguments"


class Calls:
    """The calls of steps in one log."""

    def __init__(self, keys: Keys) -> None:
        self.by_entity: dict[int, Call] = {}
        self._keys, self._secret = keys.of_call, ""
        self._aside: list[Call] = []
        self._reopened: dict[int, Call] = {}
        """Those that run again after a retry, unless a mended body has moved them."""
        self._kept: set[str | None] = set()
        self._answered: set[str | None] = set()
        """The keys that have a result, as of the last rewind or since."""

    def add(self, event: Any, fold: Fold) -> Iterator[str]:
        """Takes each event that is no copy, once the fold has."""
        if isinstance(event, ev.RunCreated | ev.RunRewound):
            self._secret = event.secret
        if isinstance(event, ev.StepCreated):
            self.by_entity[event.entity] = call = Call((self._secret, event.entity), event)
            self._inherit(call)
        elif isinstance(event, ev.RunRetried) and not fold.machine:
            yield from self._reopen(event, fold)
        elif (known := self.by_entity.get(event.entity)) is not None:
            key = self._keys.get(known.id)
            if isinstance(event, ev.StepCompleted) and not event.after_cancel:
                self._answered.add(key)
                self._reopened.pop(event.entity, None)
            elif isinstance(event, ev.StepStarted) and key in self._kept and key in self._answered:
                yield f"step {known.created.name} starts again, though a rewind has kept its result"

    def _inherit(self, call: Call) -> None:
        created = call.created
        if created.key is None:
            if not created.handler and self._has_equal_aside(created):
                call.problem = _NEW_KEY
            return
        self._keys[call.id] = created.key
        earlier = (*self._aside, *self._reopened.values())
        namesakes = [each for each in earlier if each.created.name == created.name]
        call.donor = next((each for each in namesakes if self._keys.get(each.id) == created.key), None)
        if call.donor is None:
            call.problem = "has the key of a call that was not set aside"
        elif call.donor in self._aside:
            self._aside.remove(call.donor)
        else:
            self._reopened.pop(call.donor.created.entity).problem = "has the key of a later call"

    def _has_equal_aside(self, created: ev.StepCreated) -> bool:
        return any(
            (each.created.name, each.created.args) == (created.name, created.args) for each in self._aside
        )

    def _reopen(self, event: ev.RunRetried, fold: Fold) -> Iterator[str]:
        for each in (*event.aside, *(event.unfinished or ())):
            if self._keys.setdefault(self.by_entity[each.entity].id, each.key) != each.key:
                yield f"step #{each.entity} is set aside with another key than it had"
        dropped = (each for each in fold.set_aside if isinstance(each, ev.StepCreated) and not each.handler)
        self._aside += [self.by_entity[each.entity] for each in dropped]
        if isinstance(event, ev.RunRewound):
            kept = {each.entity: each.key for each in event.aside if each.kept}
            self._aside = [each for each in self._aside if each.created.entity in kept]
            self._kept, self._reopened = set(kept.values()), {}
            self._answered = {kept[each] for each in kept.keys() & fold.completed}
            for call in self.by_entity.values():  # a step that the rewind does not keep may happen twice
                if call.problem == _NEW_KEY and not self._has_equal_aside(call.created):
                    call.problem = None
        self._reopened |= {each: self.by_entity[each] for each in fold.open if each in self.by_entity}
