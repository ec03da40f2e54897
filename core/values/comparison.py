"""Compares a value with the copy that was read back from its JSON, and notes what the copy lacks."""

import functools
import gc
import math
from collections import UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import attrs

from perdure.core.checks import MAX_DEPTH
from perdure.core.errors import Invalid
from perdure.core.values.encoding import canonical, encode, from_numpy, is_numpy_scalar
from perdure.core.values.notes import COLLECTIONS, FACTORIES, Note, about_time, fields_of, label

ATOMS = frozenset({str, int, bool, type(None)})
_SCALARS = ATOMS | {float}
_PLAIN = _SCALARS | {list, dict}
_SEQUENCES = (list, tuple, deque, UserList)
_FEW = 8
"""So few items are compared faster one by one than in bulk."""
_BATCH = 1024

_Pairs = Iterable[tuple[Any, Any, Any]]
"""A key, index or field's name, then what was sent there and what came back."""


class Changed(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path = ""


def is_plain(value: Any, depth: int = 1) -> bool:
    """Whether it is made only of JSON's own types, within the limit on depth.

    Each level of the value is looked at by C code, which is many times faster than a loop over its items.
    """
    level = [value]
    while True:
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        if float in kinds and not all(map(math.isfinite, filter(float.__instancecheck__, level))):
            return False
        if kinds <= _SCALARS:
            return True
        if depth > MAX_DEPTH:
            return False
        # The items of the lists, the values of the dicts, and their keys unless all are strings.
        level, depth = gc.get_referents(*level), depth + 1


@attrs.frozen
class Comparison:
    """What a copy may differ in. Plain JSON may always become what the annotation says, unless `strict`."""

    typed: bool = False
    """No part of the annotation is untyped, so a tuple may stand for a list: it said what comes back."""
    abstract: bool = False
    """The annotation has a part like `Iterable`, so a list may stand for another collection."""
    in_model: bool = False
    """pydantic has converted these values already, so a tuple that is left is in an untyped field."""
    strict: bool = False
    copy_member: Callable[[Any], Any] | None = None
    """Copies a record by its own class if that is a member of a model's union, and else gives `None`."""

    reload_model: "Callable[[Any], tuple[Any, Comparison]] | None" = None
    """For a model that is compared with itself: its copy by its own class, and how to compare the two."""

    def notes(self, sent: Any, got: Any, where: str) -> Note | None:
        """What must be stored beside the JSON. Raises `Invalid` if `got` differs by more than that."""
        try:
            return self.walk(sent, got, 1)
        except Changed as changed:
            place = f" at ${changed.path[:200]}" if changed.path else ""
            raise Invalid(f"{where}{place} {changed.reason}") from None
        except TypeError as error:  # a part that only its owner's serializer can write
            raise Invalid(f"{where} cannot be stored: {error}") from None

    def walk(self, sent: Any, got: Any, depth: int) -> Note | None:
        """As `notes`, but raises `Changed`. A sender with no annotation passes its value as both."""
        kind = type(sent)
        if self.strict and kind is not type(got):
            raise _other_type(sent, got)
        if kind in _SCALARS:
            _check_scalar(sent, got)
            return None
        if kind is dict or kind is list:
            if type(got) is not kind and not isinstance(got, (Mapping, *_SEQUENCES)):
                got = sent  # plain JSON that the annotation turned into an object or a set
            if (depth == 1 or len(sent) > _FEW) and self._same_plain(sent, got, depth):
                return None
            return self._mapping(sent, got, depth) if kind is dict else self._sequence(sent, got, depth)
        if kind is tuple:
            return self._sequence(sent, got, depth)
        if (fields := fields_of(sent)) is not None:
            return self._record(sent, fields, got, depth)
        if isinstance(sent, datetime | time | Decimal) and kind is type(got):
            if sent is not got and str(sent) != str(got):
                raise _other_value(sent, got)
            return None if isinstance(sent, Decimal) else about_time(sent)
        if is_numpy_scalar(kind):
            if kind is type(got):
                got = from_numpy(got)
            return self.walk(from_numpy(sent), got, depth)
        if isinstance(sent, Mapping):
            return self._mapping(sent, got, depth)
        if isinstance(sent, set | frozenset) and isinstance(got, set | frozenset):
            return self._set(sent, got, depth)
        if isinstance(sent, (*_SEQUENCES, set, frozenset, range, MappingView)):
            return self._sequence(sent, got, depth)
        if isinstance(sent, float):
            _check_scalar(float(sent), got)
        if kind is not type(got):
            if not (self.typed and _equal(sent, got)):
                raise _other_type(sent, got)
        elif sent is not got and not _equal(sent, got):
            raise _other_value(sent, got)
        return None

    @functools.cached_property
    def _inside_model(self) -> "Comparison":
        return self if self.in_model else attrs.evolve(self, in_model=True)

    def _same_plain(self, sent: Any, got: Any, depth: int) -> bool:
        return not self.strict and is_plain(sent, depth) and (sent is got or _equal(sent, got))

    def parts(self, pairs: _Pairs, depth: int) -> dict[str, Note]:
        if depth > MAX_DEPTH:
            raise Changed(f"is nested more than {MAX_DEPTH} deep")
        notes = {}
        for key, left, right in pairs:
            if type(left) is not type(right) or type(left) not in ATOMS or left != right:
                try:
                    note = self.walk(left, right, depth + 1)
                except Changed as changed:
                    changed.path = (f".{key}" if isinstance(key, str) else f"[{key!r}]") + changed.path
                    raise
                if note is not None:
                    notes[label(key)] = note
        return notes

    def _record(self, sent: Any, fields: dict[str, Any], got: Any, depth: int) -> Note | None:
        kind, member = type(sent), None
        is_model = hasattr(sent, "__pydantic_fields_set__")
        if sent is got and is_model and self.reload_model is not None:
            got, comparison = self.reload_model(sent)
            if got is not sent:
                return comparison.walk(sent, got, depth)
        if kind is not type(got):
            copy = self.copy_member(sent) if self.copy_member and fields_of(got) is not None else None
            if copy is None:
                if self.typed and _equal(sent, got):
                    return None
                raise _other_type(sent, got)
            got, member = copy, (kind.__qualname__, encode(sent).decode())
        theirs = fields_of(got) or {}
        pairs = zip(fields, fields.values(), map(theirs.get, fields), strict=True)
        parts = (self._inside_model if is_model else self).parts(pairs, depth)
        if is_model and not sent.model_fields_set == got.model_fields_set == fields.keys():
            return Note(fields_set=sorted(sent.model_fields_set), member=member, parts=parts)
        return Note(member=member, parts=parts) if parts or member else None

    def _mapping(self, sent: Mapping[Any, Any], got: Any, depth: int) -> Note | None:
        if not isinstance(got, Mapping) or not (type(sent) is type(got) or self._converts(sent, dict)):
            raise _other_type(sent, got)
        keys = {}
        textual = all(type(key) is str for key in sent)
        if textual and len(sent) == len(got) and sent.keys() != got.keys():  # the annotation converted them
            parts = self.parts(zip(got, sent.values(), got.values(), strict=True), depth)
        else:
            copies = got if textual else {key: key for key in got}
            found = {key: key for key in sent if key in got} if textual else _find(sent, copies)
            for key in sent:
                if key not in found:
                    raise Changed(f"would lose its key {key!r}; annotate it with a type that has such keys")
            if len(got) > len(sent):
                raise Changed(f"would come back with {len(got)} keys, not {len(sent)}")
            parts = self.parts(((key, value, got[found[key]]) for key, value in sent.items()), depth)
            if not textual:
                keys = self._notes_of_equals(found, depth)
        factory = _factory_name(sent) if type(got) is defaultdict else None
        return Note(parts=parts, keys=keys, factory=factory) if parts or keys or factory is not None else None

    def _set(self, sent: Any, got: Any, depth: int) -> Note | None:
        if type(sent) is not type(got) and not (self.typed or self.abstract):
            raise _other_type(sent, got)
        if set(map(type, sent)) <= ATOMS and sent == got:
            return None
        found = _find(sent, {member: member for member in got})
        if not len(sent) == len(found) == len(got):
            raise _other_value(sent, got)
        parts = self._notes_of_equals(found, depth)
        return Note(parts=parts) if parts else None

    def _notes_of_equals(self, copies: dict[Any, Any], depth: int) -> dict[str, Note]:
        """Of keys or a set's members. A copy that equals its original may have another class."""
        notes: dict[str, Note] = {}
        for original, copy in copies.items():
            if type(original) not in ATOMS or original != copy:
                try:
                    notes |= self.parts([(original, original, copy)], depth)
                except Changed:
                    if original != copy or original is copy:
                        raise
        return notes

    def _sequence(self, sent: Any, got: Any, depth: int) -> Note | None:
        kind, collection, member = type(sent), None, None
        named = kind is not type(got) and hasattr(sent, "_fields")
        if named and self.copy_member and (copy := self.copy_member(sent)) is not None:
            got, member = copy, (kind.__qualname__, encode(sent).decode())
        ordered = isinstance(sent, _SEQUENCES) and isinstance(got, _SEQUENCES)
        converted = ordered and (kind is list or (self.typed and kind is not deque))
        restorable = type(got) is list and kind in COLLECTIONS.values()
        if restorable and (self.in_model or (self.abstract and not converted)):
            collection = kind.__name__
        elif kind is not type(got) and not converted:
            view = self.abstract and type(got) is list and isinstance(sent, range | MappingView)
            if not view:
                raise _other_type(sent, got)
        if len(got) != len(sent) and not hasattr(got, "_fields"):  # a named tuple fills in its defaults
            raise Changed(f"would come back with {len(got)} items, not {len(sent)}")
        pairs: _Pairs
        if isinstance(sent, set | frozenset):
            pairs = zip(sent, sent, got, strict=True)
        elif kind is list and type(got) is list and len(sent) > _BATCH:
            pairs = self._unplain_batches(sent, got, depth)
        else:
            pairs = zip(range(len(sent)), sent, got, strict=False)
        parts = self.parts(pairs, depth)
        maxlen = sent.maxlen if kind is deque else None
        if parts or collection or member or maxlen is not None:
            return Note(parts=parts, collection=collection, maxlen=maxlen, member=member)
        return None

    def _unplain_batches(
        self, sent: Sequence[Any], got: Sequence[Any], depth: int
    ) -> Iterator[tuple[int, Any, Any]]:
        """The items of a long list, without the stretches that are plain and came back equal."""
        for start in range(0, len(sent), _BATCH):
            left, right = sent[start : start + _BATCH], got[start : start + _BATCH]
            if not self._same_plain(left, right, depth):
                yield from zip(range(start, start + len(left)), left, right, strict=True)

    def _converts(self, sent: Any, plain: type) -> bool:
        return self.typed or self.abstract or type(sent) is plain


def _find(originals: Iterable[Any], copies: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each key or member that has a copy, with that copy."""
    found = {original: copies[original] for original in originals if original in copies}
    # In the hour that a zone repeats, a datetime equals none of another zone.
    if moments := [each for each in originals if each not in found and isinstance(each, datetime)]:
        spelled = {str(copy): copy for copy in copies if isinstance(copy, datetime)}
        found |= {moment: spelled[str(moment)] for moment in moments if str(moment) in spelled}
    return found


def _factory_name(sent: Any) -> str | None:
    if type(sent) is not defaultdict:
        return None
    if sent.default_factory is None:
        return ""
    return next((name for name, factory in FACTORIES.items() if factory is sent.default_factory), None)


def _check_scalar(sent: Any, got: Any) -> None:
    if type(sent) is float and not math.isfinite(sent):
        raise Changed(f"is {sent}, which JSON cannot hold; use None or a string")
    if is_numpy_scalar(type(got)):
        got = from_numpy(got)
    if type(sent) is int and type(got) is float and got != sent:
        raise Changed(f"is {sent}, which a float cannot hold exactly")
    if type(got) in _SCALARS and got != sent:
        raise _other_value(sent, got)


def _equal(left: Any, right: Any) -> bool:
    """`==`, also for arrays, and for classes that compare by identity."""
    try:
        if type(left) is type(right):
            if hasattr(left, "__array__") and hasattr(left, "tolist"):
                return bool(left.dtype == right.dtype and left.tolist() == right.tolist())
            kind: Any = type(left)
            if kind.__eq__ is object.__eq__ and hasattr(left, "__dict__"):
                return left is right or bool(vars(left) and vars(left) == vars(right))
        return bool(left == right)
    except Exception:  # users' classes compare as they like
        return False


def _other_value(sent: Any, got: Any) -> Changed:
    return Changed(f"would come back as {got!r:.100}, not {sent!r:.100}")


def _other_type(sent: Any, got: Any) -> Changed:
    return Changed(
        f"is a {type(sent).__name__} and would come back as a {type(got).__name__}; "
        "annotate it with its type, or pass plain JSON"
    )


_WITH_ITSELF = Comparison(typed=True)


def equal(left: Any, right: Any) -> bool:
    """Whether two values that were read from the store are the same but for their notes."""
    if type(left) is type(right) and _equal(left, right):
        return True
    try:
        return canonical(left) == canonical(right) and _same_records(left, right)
    except TypeError:  # not every set can be sorted
        return False


def _same_records(left: Any, right: Any) -> bool:
    """For two values with the same JSON: whether no record in one has another class in the other."""
    ours, theirs = fields_of(left), fields_of(right)
    if ours is not None and theirs is not None:
        return type(left) is type(right) and _same_records(ours, theirs)
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return all(_same_records(item, right.get(key)) for key, item in left.items())
    if isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        return all(map(_same_records, left, right))
    return True


def equal_with_notes(left: Any, right: Any) -> bool:
    """As `equal`, and their zones and set fields are the same too."""
    if not equal(left, right):
        return False
    try:
        return _WITH_ITSELF.walk(left, left, 1) == _WITH_ITSELF.walk(right, right, 1)
    except (Changed, TypeError):  # a parameter's default need not be storable
        return True
