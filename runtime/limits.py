"""`Limit` and `Rate`: how many runs or steps may go at once, and how often. They hold across all nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.codec import digest
from perdure.core.errors import Invalid
from perdure.core.ledger.requests import Gate
from perdure.core.values import canonical


@attrs.frozen(init=False)
class Limit:
    """At most `n` at once, for each value of `key`, a function of the arguments."""

    n: int
    key: Callable[..., object] | None

    def __init__(self, n: int, *, key: Callable[..., object] | None = None) -> None:
        self.__attrs_init__(checks.whole(n, "Limit's n"), _key(key, "Limit"))


@attrs.frozen(init=False)
class Rate:
    """At most `n` starts in any stretch of `per`, for each value of `key`."""

    n: int
    per: float
    key: Callable[..., object] | None

    def __init__(self, n: int, per: Duration, *, key: Callable[..., object] | None = None) -> None:
        self.__attrs_init__(
            checks.whole(n, "Rate's n"), checks.seconds(per, "Rate's per", zero=False), _key(key, "Rate")
        )


def _key(key: Callable[..., object] | None, owner: str) -> Callable[..., object] | None:
    if key is not None and not callable(key):
        raise Invalid(f"{owner}'s key must be a function of the arguments, not {key!r}")
    return key


def check_limits(concurrency: object, rate: object, title: str) -> tuple[Limit | Rate, ...]:
    if concurrency is not None and not isinstance(concurrency, Limit):
        raise Invalid(f"concurrency of {title} must be a Limit, such as Limit(10); got {concurrency!r}")
    if rate is not None and not isinstance(rate, Rate):
        raise Invalid(f"rate of {title} must be a Rate, such as Rate(100, 60); got {rate!r}")
    return tuple(limit for limit in (concurrency, rate) if limit is not None)


def gates(
    limits: Sequence[Limit | Rate], title: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Gate]:
    found = []
    for limit in limits:
        try:
            key = "" if limit.key is None else canonical(limit.key(*args, **kwargs)).decode()
        except Exception as error:
            raise Invalid(f"the key of the {type(limit).__name__} of {title} failed: {error!r}") from error
        per = limit.per if isinstance(limit, Rate) else 0.0
        found.append(Gate(digest("rate" if per else "limit", title, key), limit.n, per))
    return found
