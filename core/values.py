"""Users' values to JSON and back, by their annotations. What would come back changed is refused."""

import contextlib
import dataclasses
import functools
import math
import sys
import types
import typing
from collections.abc import Mapping
from datetime import datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import attrs
import msgspec
from msgspec import Raw

from perdure.core.checks import MAX_DEPTH, MAX_VALUE_BYTES
from perdure.core.errors import Invalid

NULL = Raw(b"null")
_ATOMS = frozenset({str, int, bool, type(None)})
_TAG = "$type"
"""Names the member of a union, only where the JSON alone could be taken for another."""
_CONTENT = "$value"
"""Stands beside the tag, for a member whose JSON is no object."""


def _is_model(kind: object) -> bool:
    # A program that has not imported pydantic has no models, so perdure never imports it.
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _encode_other(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if _is_model(type(value)):
        return Raw(value.model_dump_json(by_alias=True, round_trip=True))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _decode_other(kind: Any, value: Any) -> Any:
    if _is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(value))
    if issubclass(kind, PurePath):
        return kind(value)
    if kind is object:
        return value
    raise TypeError(f"a {kind.__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
canonical = msgspec.json.Encoder(enc_hook=_encode_other, order="sorted").encode
"""One spelling for equal values, whatever the order of their keys and sets."""


class Shape:
    """How values of one annotation are stored. `where` names the value in errors."""

    def __init__(self, annotation: Any) -> None:
        self._members: dict[str, Shape] = {}
        self._class = typing.get_origin(annotation) or annotation
        self._atom = annotation if annotation in (int, str, bool, type(None)) else None
        try:
            self._decode = msgspec.json.Decoder(annotation, dec_hook=_decode_other).decode
            # Where no part is untyped, a tuple may stand for a list: the annotation said what comes back.
            self._typed = annotation is not object and "AnyType" not in repr(_type_info(annotation))
        except (TypeError, NameError) as error:
            if typing.get_origin(annotation) is typing.Annotated:
                annotation = typing.get_args(annotation)[0]
            if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
                raise Invalid(f"values of type {annotation!r} cannot be stored: {error}") from None
            # msgspec takes no union of several untagged classes, so each member is tried here.
            for member in typing.get_args(annotation):
                name = member.__name__ if isinstance(member, type) else repr(member)
                self._members[name] = shape_of(member)
            self._decode = self._decode_member
            self._typed = all(member._typed for member in self._members.values())

    def encode(self, value: Any, where: str) -> Raw:
        data = _to_json(value, where)
        if type(value) is self._atom:
            return Raw(data)
        if self._members:
            data = self._tagged(value, data, where)
        try:
            copy = self.decode(data, where)
        except Invalid:
            _compare(value, value, where, typed=True)  # NaN is written as null, which would mislead
            raise
        if type(copy) not in _ATOMS or type(copy) is not type(value):
            _compare(value, copy, where, typed=self._typed)
        return Raw(data)

    def decode(self, data: Raw | bytes, where: str) -> Any:
        try:
            return self._decode(data)
        except Exception as error:  # users' validators raise what they like
            complaint = " ".join(str(error).split())  # pydantic's has several lines
            raise Invalid(f"{where} does not fit its type: {complaint}") from None

    def _tagged(self, value: Any, data: bytes, where: str) -> bytes:
        kinds = type(value).__mro__ if isinstance(value, PurePath) else (type(value),)
        own = [name for name, member in self._members.items() if member._class in kinds]
        if len(own) != 1:
            return data
        plain = msgspec.json.decode(data)
        with contextlib.suppress(Exception):  # the decoding that follows says what is wrong
            if list(self._likeliest(data, plain)) == own:
                return data
        return _to_json({**(plain if isinstance(plain, dict) else {_CONTENT: plain}), _TAG: own[0]}, where)

    def _decode_member(self, data: Any) -> Any:
        plain = msgspec.json.decode(data)
        if isinstance(plain, dict) and (tagged := self._members.get(str(plain.pop(_TAG, "")))):
            return tagged._decode(_encode(plain[_CONTENT] if plain.keys() == {_CONTENT} else plain))
        return next(iter(self._likeliest(data, plain).values()))

    def _likeliest(self, data: Any, plain: Any) -> dict[str, Any]:
        """What each of the members that fit best makes of the JSON. Text stays text, and no field is lost."""
        fits, complaints = {}, []
        for name, member in self._members.items():
            try:
                fits[name] = member._decode(data)
            except ValueError as error:
                complaints.append(f"as {name}: {error}")
        if not fits:
            raise ValueError("; ".join(complaints))
        keys = set(plain) if isinstance(plain, dict) else set()
        ranks = {
            name: (type(fit) is not str, len(keys - set(_fields(fit) or keys))) for name, fit in fits.items()
        }
        return {name: fit for name, fit in fits.items() if ranks[name] == min(ranks.values())}


def _type_info(annotation: Any) -> object:
    return msgspec.inspect.type_info(annotation)


def shape_of(annotation: Any) -> Shape:
    try:
        return _cached_shape(annotation, typing.get_args(annotation))
    except TypeError:  # unhashable
        return Shape(annotation)


@functools.lru_cache(maxsize=1024)
def _cached_shape(annotation: Any, members: tuple[Any, ...]) -> Shape:
    """`A | B` equals `B | A`, so the members are part of the key."""
    return Shape(annotation)


PLAIN = Shape(Any)


def encode_for_receiver(value: Any, where: str) -> Raw:
    """For a sender that has no annotation: the receiver's will decide what the JSON becomes."""
    data = _to_json(value, where)
    _compare(value, value, where, typed=True)
    return Raw(data)


def encode_set_fields(value: Any, where: str) -> Raw:
    """For a payload that will be merged: an object leaves out the fields that were not set.

    Only pydantic records that, so of other objects an optional field that is `None` counts as not set.
    """
    data = encode_for_receiver(value, where)
    if _is_model(type(value)):
        return encode_for_receiver(value.model_dump(mode="json", by_alias=True, exclude_unset=True), where)
    if _fields(value) is None or not isinstance(plain := msgspec.json.decode(data), dict):
        return data
    required = _required_fields(type(value)) if None in plain.values() else ()
    return Raw(
        _encode({name: field for name, field in plain.items() if field is not None or name in required})
    )


def _required_fields(kind: type) -> frozenset[str]:
    try:
        fields = getattr(_type_info(kind), "fields", ())
    except (TypeError, NameError):  # annotations that only its receiver has to understand
        return frozenset()
    return frozenset(field.encode_name for field in fields if field.required)


def _to_json(value: Any, where: str) -> bytes:
    try:
        data = _encode(value)
    except RecursionError:
        raise Invalid(f"{where} is nested more than {MAX_DEPTH} deep, or holds itself") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise Invalid(f"{where} cannot be stored: {error}") from None
    check_size(len(data), where)
    return data


def check_size(size: int, where: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise Invalid(
            f"{where} takes {size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}; "
            "keep it elsewhere and pass a reference"
        )


class _Changed(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path = ""


def _compare(sent: Any, got: Any, where: str, *, typed: bool) -> None:
    try:
        _walk(sent, got, typed, 1)
    except _Changed as changed:
        place = f" at ${changed.path[:200]}" if changed.path else ""
        raise Invalid(f"{where}{place} {changed.reason}") from None


def _walk(sent: Any, got: Any, typed: bool, depth: int) -> None:
    """Raises `_Changed` unless `got` is `sent` again, or what an annotation made of plain JSON."""
    kind = type(sent)
    if isinstance(sent, float) and not math.isfinite(sent):
        raise _Changed(f"is {sent}, which JSON cannot hold; use None or a string")
    if kind in _ATOMS or kind is float:
        if kind is int and type(got) is float and got != sent:
            raise _Changed(f"is {sent}, which a float cannot hold exactly")
        if (type(got) in _ATOMS or type(got) is float) and got != sent:
            raise _Changed(f"would come back as {got!r:.100}, not {sent!r:.100}")
        return
    pairs = _parts(sent, got, typed)
    if pairs is None:
        return
    if depth > MAX_DEPTH:
        raise _Changed(f"is nested more than {MAX_DEPTH} deep")
    for key, left, right in pairs:
        if type(left) is not type(right) or type(left) not in _ATOMS or left != right:
            try:
                _walk(left, right, typed, depth + 1)
            except _Changed as changed:
                changed.path = (f".{key}" if isinstance(key, str) else f"[{key!r}]") + changed.path
                raise


def _parts(sent: Any, got: Any, typed: bool) -> typing.Iterable[tuple[Any, Any, Any]] | None:
    """The members of two containers side by side, or `None` for two equal scalars."""
    kind, alike = type(sent), type(sent) is type(got)
    if kind in (dict, list) and not isinstance(got, dict | list | tuple):
        got, alike = sent, True  # plain JSON that the annotation turned into an object or a set
    if sent is got and _is_model(kind):  # its own class is the best guess at its receiver's
        with contextlib.suppress(Exception):
            got = kind.model_validate_json(bytes(_encode_other(sent)))
    if isinstance(sent, Mapping) and isinstance(got, Mapping) and (alike or typed):
        if len(sent) == len(got) and all(type(key) is str for key in sent) and sent.keys() != got.keys():
            return zip(sent, sent.values(), got.values(), strict=True)  # the annotation converted the keys
        for key in sent:
            if key not in got:
                raise _Changed(f"would lose its key {key!r}; annotate it with a type that has such keys")
        if len(got) > len(sent):
            raise _Changed(f"would come back with {len(got)} keys, not {len(sent)}")
        return ((key, value, got[key]) for key, value in sent.items())
    if isinstance(sent, list | tuple) and isinstance(got, list | tuple) and (alike or typed or kind is list):
        # A named tuple fills in its defaults.
        if len(got) != len(sent) and not hasattr(got, "_fields"):
            raise _Changed(f"would come back with {len(got)} items, not {len(sent)}")
        return zip(range(len(sent)), sent, got, strict=False)
    if alike and (fields := _fields(sent)) is not None:
        theirs = _fields(got) or {}
        return ((name, value, theirs.get(name)) for name, value in fields.items())
    if alike and isinstance(sent, datetime | time | Decimal):
        if str(sent) == str(got):
            return None
    elif (alike or typed) and sent == got:
        return None
    if alike:
        raise _Changed(f"would come back as {got!r:.100}, not {sent!r:.100}")
    raise _Changed(
        f"is a {kind.__name__} and would come back as a {type(got).__name__}; "
        "annotate it with its type, or pass plain JSON"
    )


def _fields(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    if attrs.has(kind):
        return {field.name: getattr(value, field.name, None) for field in attrs.fields(kind)}
    return dict(value) if _is_model(kind) else None
