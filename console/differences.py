"""What changed from one version of a run's document to the next."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from perdure import DataVersion
from perdure.console.timeline import clip

_WIDTH = 200


class Change(NamedTuple):
    """`old` and `new` are JSON, or `None` where the key is absent."""

    path: str
    old: str | None
    new: str | None


def differences(versions: Iterable[DataVersion]) -> Iterator[list[Change]]:
    """For each version, its changes from the one before. The first is compared with an empty document."""
    before: Mapping[str, Any] = {}
    for version in versions:
        yield list(_changes(before, version.data, ""))
        before = version.data


def summary(changes: Iterable[Change]) -> str:
    parts = (f"-{path}" if new is None else f"{path}={new}" for path, _, new in changes)
    return clip(" ".join(parts), _WIDTH)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> Iterator[Change]:
    for key in {**old, **new}:
        if key in old and key in new:
            if old[key] is new[key]:  # versions share what did not change
                continue
            if isinstance(old[key], dict) and isinstance(new[key], dict):
                yield from _changes(old[key], new[key], f"{prefix}{key}.")
                continue
        # Compared as JSON, since Python holds True == 1.
        was, now = (json.dumps(side[key], ensure_ascii=False) if key in side else None for side in (old, new))
        if was != now:
            yield Change(clip(prefix + key, _WIDTH), was and clip(was, _WIDTH), now and clip(now, _WIDTH))
