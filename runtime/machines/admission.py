"""What a machine does with a request, by its kind and the mutex; and what a payload stores."""

from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Raw

from perdure.core.errors import Invalid
from perdure.core.values import NULL
from perdure.machines.parts import On


class Request(Enum):
    NORMAL = auto()
    """`send`."""
    QUEUED = auto()
    """`send` with `queue=True`, and a `Send` task."""
    BYPASS = auto()
    """Cancel, complete, and the machine's timeout."""
    UNCONDITIONAL = auto()
    """`update` and `publish`."""
    REENTRY = auto()
    """A task's result, a timer, a subflow's end, recovery, the first transition."""


class Verdict(Enum):
    TAKE_MUTEX = auto()
    REFUSE = auto()
    WAIT_ITS_TURN = auto()
    STOP_THE_CHAIN = auto()
    BESIDE_THE_CHAIN = auto()
    GO_ON = auto()


ADMISSION: dict[Request, tuple[Verdict, Verdict]] = {
    # kind                  while waiting             while busy
    Request.NORMAL:         (Verdict.TAKE_MUTEX,       Verdict.REFUSE),
    Request.QUEUED:         (Verdict.WAIT_ITS_TURN,    Verdict.WAIT_ITS_TURN),
    Request.BYPASS:         (Verdict.STOP_THE_CHAIN,   Verdict.STOP_THE_CHAIN),
    Request.UNCONDITIONAL:  (Verdict.BESIDE_THE_CHAIN, Verdict.BESIDE_THE_CHAIN),
    Request.REENTRY:        (Verdict.GO_ON,            Verdict.GO_ON),
}  # fmt: skip


def delta_of(transition: On, payload: Raw) -> tuple[Raw, Raw | None]:
    """The payload as its declared type holds it, and the delta that it stores. Raises `Invalid`."""
    where = f"the payload of transition {transition.name!r}"
    if transition.payload is None:
        if payload != NULL:
            raise Invalid(f"transition {transition.name!r} takes no payload; declare one with On(payload=…)")
        return NULL, None
    checked = transition.payload.encode(transition.payload.decode(payload, where), where)
    value = _only_set(msgspec.json.decode(checked), msgspec.json.decode(payload))
    if transition.into is not None:
        value = {transition.into: value}
    elif value is None:
        return checked, None
    elif not isinstance(value, dict):
        raise Invalid(
            f"{where} is not an object, so it cannot be merged at the root; give the transition into="
        )
    return checked, Raw(msgspec.json.encode(value))


def _only_set(declared: Any, sent: Any) -> Any:
    if not isinstance(declared, dict) or not isinstance(sent, dict):
        return declared
    return {key: _only_set(value, sent[key]) for key, value in declared.items() if key in sent}
