"""The limits on what users pass, and the checks that name the field at fault."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TypeAlias

from perdure.core.errors import Invalid

Duration: TypeAlias = float | timedelta

MAX_VALUE_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100
MAX_NAME = 512
MAX_TAGS = 64
MAX_EVENTS = 1_000_000
WARN_EVENTS = 50_000
MAX_SECONDS = 1000 * 365 * 86400.0
"""Keeps every deadline within the years that a `datetime` can show."""
_FIRST_INSTANT, _LAST_INSTANT = 1.0, 253402214400.0
"""1970 and the last day of 9999, since `datetime.min` and `datetime.max` do not come back from a float."""


def seconds(value: object, field: str, *, zero: bool = True) -> float:
    """A duration in seconds. `zero` says whether it may be empty."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid(f"{field} must be seconds or a timedelta, not {value!r}")
    if not 0 <= value <= MAX_SECONDS or (value == 0 and not zero):
        least = "zero or more" if zero else "above zero"
        raise Invalid(f"{field} must be {least}, and at most 1,000 years; got {value!r}")
    return float(value)


def time_limit(value: object, field: str) -> float | None:
    """A timeout in seconds, where `None` means no limit."""
    return None if value is None else seconds(value, field, zero=False)


def instant(value: object, field: str) -> float:
    """An aware datetime as seconds since the epoch."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise Invalid(
            f"{field} must be a datetime with a time zone, such as datetime.now(UTC); got {value!r}"
        )
    return min(max(value.timestamp(), _FIRST_INSTANT), _LAST_INSTANT)


def whole(value: object, field: str, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise Invalid(f"{field} must be an integer from {least} to {2**31 - 1}, not {value!r}")
    return value


def number(value: object, field: str, *, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise Invalid(f"{field} must be a number from {least} to {most}, not {value!r}")
    return float(value)


def text(value: object, field: str, *, empty: bool = False) -> str:
    """An id, key, name, token, label or attribute: short text that every store can hold."""
    if not isinstance(value, str):
        raise Invalid(f"{field} must be a string, not {type(value).__name__}")
    if not value and not empty:
        raise Invalid(f"{field} must not be empty")
    if len(value) > MAX_NAME:
        raise Invalid(f"{field} has {len(value):,} characters; the limit is {MAX_NAME}")
    if "\0" in value or (not value.isascii() and printable(value) != value):
        raise Invalid(f"{field} must not hold a NUL character or a lone surrogate: {value!r}")
    return value if type(value) is str else str.__str__(value)


def tags(value: object, field: str) -> dict[str, str]:
    """Labels or attributes."""
    if not isinstance(value, Mapping):
        raise Invalid(f"{field} must be a mapping of strings, not {type(value).__name__}")
    if len(value) > MAX_TAGS:
        raise Invalid(f"there are {len(value)} {field}; the limit is {MAX_TAGS}")
    return {text(k, f"a name in {field}"): text(v, f"{field}[{k!r}]", empty=True) for k, v in value.items()}


def patch_tags(current: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**current, **changes}.items() if value is not None}


def attribute_changes(current: Mapping[str, str], changes: object) -> dict[str, str | None]:
    """What `set_attributes` was given, checked against the attributes that the run has."""
    if not isinstance(changes, Mapping):
        raise Invalid(f"attributes must be a mapping of strings, not {type(changes).__name__}")
    after = tags(patch_tags(current, changes), "attributes")
    return {text(name, "a name in attributes"): after.get(name) for name in changes}


def printable(value: str) -> str:
    """The text with lone surrogates, which UTF-8 cannot carry, spelled out."""
    return value.encode("utf-8", "backslashreplace").decode()


def missing_extra(what: str, extra: str) -> str:
    """The message for a feature whose optional packages are not installed."""
    return (
        f'{what} needs the extra `{extra}`: pip install ".[{extra}]" in a clone of perdure, '
        f'or pip install "perdure[{extra}] @ git+<its URL>"'
    )
