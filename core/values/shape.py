"""`Shape`: writes a value by its annotation, and reads it back to see that it is the same."""

import contextlib
import functools
import typing
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated, Any, get_args, get_origin

import attrs
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from perdure.core.errors import Invalid
from perdure.core.values import annotations, containers, envelope, validation
from perdure.core.values.comparison import ATOMS, Comparison
from perdure.core.values.encoding import WRITE_ERRORS, encode, refusal, to_json
from perdure.core.values.notes import Note, fields_of, restore
from perdure.core.values.rewriting import CONCRETE, Rewriter, has_validation
from perdure.core.values.standin import Read, StandIn, msgspec_takes, reader, unchanged
from perdure.core.values.storable import obstacle, result_obstacle
from perdure.core.values.unions import Inferred, with_tag

_read_note = msgspec.json.Decoder(Note).decode
_STRICT = Comparison(strict=True)
_REMEDY = "pass plain data, and make the object inside a step"

SKIP_VALIDATION = ContextVar("perdure_skip_validation", default=False)
"""Set in the body of a run that 0.1 began. It passed over pydantic's rules outside models, so what such a
run has recorded need not obey them."""


class Shape:
    """How values of one annotation are stored. `where` names the value in errors.

    Raises `Invalid` for an annotation of which no value can be stored.
    """

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._atom = annotation if any(annotation is atom for atom in ATOMS) else None
        try:
            if reason := obstacle(annotation):
                raise TypeError(f"{reason}; {_REMEDY}")
            rewritten = Rewriter().rewrite(annotation)
            self._read = reader(rewritten)
            self._parts = list(annotations.everything_in(annotation))
        except (TypeError, NameError, SyntaxError, RecursionError) as error:
            raise Invalid(f"values of type {annotation!r} cannot be stored: {error}") from None
        self._write = rewritten.write if isinstance(rewritten, StandIn) else None
        self._validated = list(filter(has_validation, self._parts))
        self._read_unvalidated = reader(annotation) if self._validated and msgspec_takes(annotation) else None
        self._undefined = list(filter(annotations.is_undefined, self._parts))
        self._comparison = Comparison(
            typed=annotation is not object and not any(map(_is_untyped, self._parts)),
            abstract=any(kind in containers.ABSTRACT for kind in _classes(self._parts)),
            reload_model=_reload_model,
        )
        if any(map(validation.is_model, self._parts)):
            self._comparison = attrs.evolve(self._comparison, copy_member=self._copy_member)

    @property
    def outdated(self) -> bool:
        """Whether a name that stood for `Any` here has been defined since."""
        return bool(self._undefined) and any(map(annotations.is_now_defined, self._undefined))

    @functools.cached_property
    def refusal_as_result(self) -> str | None:
        """Why a step may not return this type: only an empty value could be stored, as of `list[socket]`."""
        reason = result_obstacle(self._annotation)
        return reason and f"values of type {self._annotation!r} cannot be stored: {reason}; {_REMEDY}"

    def encode(self, value: Any, where: str) -> Raw:
        """The stored form of the value. Raises `Invalid` if it would not come back the same."""
        if type(value) is self._atom:
            return Raw(to_json(value, where))
        try:
            return self._encode(value, where)
        except Invalid:
            stored = self._encode_by_one_library(value, where)
            if stored is None:
                raise
            return stored

    def _encode(self, value: Any, where: str) -> Raw:
        try:
            content = value if self._write is None else self._write(value)
        except WRITE_ERRORS as error:
            raise refusal(error, where) from None
        data = to_json(content, where)
        try:
            copy = self._read_json(data, where)
        except Invalid:
            _NO_ANNOTATION.notes(value, value, where)  # NaN is written as null, which would mislead
            raise
        unchanged_atom = type(copy) in ATOMS and type(copy) is type(value)
        note = None if unchanged_atom else self._comparison.notes(value, copy, where)
        if type(content) is Inferred:
            data, note = to_json(content.content, where), replace(note or Note(), tag=content.name)
        return _stored(data, note)

    def decode(self, data: Raw | bytes, where: str) -> Any:
        """The value of stored or plain JSON. Raises `Invalid` if that does not fit the annotation."""
        try:
            if envelope.is_wrapped(data):
                return self._read_with_notes(*envelope.unwrap(data))
            if self._read_unvalidated is not None and SKIP_VALIDATION.get():
                with contextlib.suppress(Exception):
                    return self._read_unvalidated(data)
            return self._read(data)
        except Exception as error:  # users' validators raise what they like
            raise _misfit(error, where) from None

    def _read_with_notes(self, data: bytes, notes: bytes) -> Any:
        note = _read_note(notes)
        if note.tag is not None and annotations.is_union(annotations.bare(self._annotation)):
            data = with_tag(data, note.tag)
        read = self._readers.get(note.reader, self._read) if note.reader else self._read
        return restore(read(data), note, self._read_member)

    def decode_accepted(self, data: Raw | bytes, where: str) -> Any:
        """As `decode`, for a value that was accepted once, perhaps by 0.1 without pydantic's rules."""
        try:
            return self.decode(data, where)
        except Invalid:
            if self._read_unvalidated is not None:
                with contextlib.suppress(Exception):
                    return self._read_unvalidated(envelope.without_notes(data))
            raise

    def reload(self, value: Any) -> tuple[Any, Comparison]:
        """What the value's JSON alone is read as, and how to compare that with the value."""
        return self._read_json(to_json(value, "it"), "it"), self._comparison

    def _read_json(self, data: Raw | bytes, where: str) -> Any:
        try:
            return self._read(data)
        except Exception as error:
            raise _misfit(error, where) from None

    def _encode_by_one_library(self, value: Any, where: str) -> Raw | None:
        """For a value that comes back exactly only if one library takes all of it, with no stand-ins."""
        for library, write in self._writers():
            with contextlib.suppress(Exception):  # the first way's complaint is the one to give
                data = to_json(write(value), where)
                copy = self._readers[library](data)
                lenient = library == "msgspec" and SKIP_VALIDATION.get()
                note = (self._comparison if lenient else _STRICT).notes(value, copy, where) or Note()
                note.reader = library
                return _stored(data, note)
        return None

    def _writers(self) -> Iterator[tuple[str, Any]]:
        # A pydantic dataclass was validated when it was made, and a second time may change it.
        only_dataclasses = all(get_origin(part) is not Annotated for part in self._validated)
        if "msgspec" in self._readers and (only_dataclasses or SKIP_VALIDATION.get()):
            yield "msgspec", unchanged
        if "pydantic" in self._readers:
            dump = functools.partial(self._adapter.dump_json, round_trip=True, warnings=False)
            yield "pydantic", lambda value: Raw(dump(value, by_alias=True))
            yield "pydantic", lambda value: Raw(dump(value, by_alias=False))
            # A default need not be valid, as in `count: int = None`.
            yield "pydantic", lambda value: Raw(dump(value, by_alias=False, exclude_unset=True))

    @functools.cached_property
    def _readers(self) -> dict[str, Read]:
        """The libraries that can read the whole annotation by themselves."""
        readers = {} if self._read_unvalidated is None else {"msgspec": self._read_unvalidated}
        # pydantic would pass over msgspec's constraints.
        limited = any(isinstance(item, msgspec.Meta) for part in self._parts for item in get_args(part))
        concerned = self._validated or any(map(validation.knows, _classes(self._parts)))
        if concerned and not limited and self._adapter is not None:
            options = validation.field_names_too()
            readers["pydantic"] = lambda data: self._adapter.validate_json(bytes(data), **options)
        return readers

    @functools.cached_property
    def _adapter(self) -> Any:
        return validation.adapter_for(self._annotation)

    @functools.cached_property
    def _members(self) -> dict[str, type]:
        """The classes that the annotation's unions name, also those inside its pydantic models."""
        unions = filter(annotations.is_union, annotations.everything_in(self._annotation, models=True))
        members = [annotations.bare(member) for union in unions for member in annotations.members(union)]
        return {kind.__qualname__: kind for kind in members if isinstance(kind, type)}

    def _read_member(self, name: str, data: str) -> Any:
        # The private reader is that of another instance of this class.
        return shape_of(self._members[name])._read(data.encode()) if name in self._members else None  # noqa: SLF001

    def _copy_member(self, value: Any) -> Any:
        name = type(value).__qualname__
        if self._members.get(name) is type(value):
            with contextlib.suppress(Exception):
                return self._read_member(name, encode(value).decode())
        return None


def _classes(parts: list[Any]) -> list[type]:
    return [kind for kind in map(annotations.class_of, parts) if isinstance(kind, type)]


def _is_untyped(part: Any) -> bool:
    kind = annotations.class_of(part)
    bare_container = (containers.is_array(kind) or containers.is_mapping(kind)) and not get_args(part)
    return (
        part is Any
        or (isinstance(kind, type) and CONCRETE.get(kind) is Any)
        or (bare_container and part != tuple[()])
    )


def _misfit(error: Exception, where: str) -> Invalid:
    complaint = " ".join(str(error).split())  # pydantic's has several lines
    return Invalid(f"{where} does not fit its type: {complaint}")


def _stored(data: bytes, note: Note | None) -> Raw:
    return Raw(data if note is None else envelope.wrap(data, encode(note)))


def shape_of(annotation: Any) -> Shape:
    """The annotation's shape, from a cache. Raises `Invalid` if no value of it can be stored."""
    try:
        shape = _cached_shape(annotation, _order_of_members(annotation))
    except TypeError:  # unhashable
        shape = Shape(annotation)
    if shape.outdated:
        _cached_shape.cache_clear()
        annotations.forget_fields()
        return Shape(annotation)
    return shape


def _order_of_members(annotation: Any) -> Any:
    """`A | B` equals `B | A` but is read otherwise, so the order is part of the cache's key."""
    if type(annotation) is type:
        return ()
    return tuple((part, _order_of_members(part)) for part in typing.get_args(annotation))


@functools.lru_cache(maxsize=1024)
def _cached_shape(annotation: Any, order: Any) -> Shape:
    return Shape(annotation)


def _reload_model(model: Any) -> tuple[Any, Comparison]:
    """A model's own class is the best guess at its receiver's. If that cannot read it, nothing is known."""
    try:
        return shape_of(type(model)).reload(model)
    except Invalid:
        return model, _NO_ANNOTATION


_NO_ANNOTATION = Comparison(typed=True, reload_model=_reload_model)
PLAIN = Shape(Any)


def encode_for_receiver(value: Any, where: str) -> Raw:
    """For a sender that has no annotation: the receiver's will decide what the JSON becomes."""
    return _stored(*_without_annotation(value, where))


def _without_annotation(value: Any, where: str) -> tuple[bytes, Note | None]:
    try:
        return to_json(value, where), _NO_ANNOTATION.notes(value, value, where)
    except Invalid:
        if not validation.is_model(type(value)):
            raise
        # Its own shape has other ways to write it, such as by its fields' names.
        stored = shape_of(type(value)).encode(value, where)
        if not envelope.is_wrapped(stored):
            raise
        data, notes = envelope.unwrap(stored)
        return data, _read_note(notes)


def encode_set_fields(value: Any, where: str) -> Raw:
    """For a payload that will be merged: an object leaves out the fields that were not set.

    Only pydantic records that, so of other objects an optional field that is `None` counts as not set.
    """
    data, note = _without_annotation(value, where)
    if validation.is_model(type(value)):
        by_alias = note is None or note.reader is None
        data = to_json(value.model_dump(mode="json", by_alias=by_alias, exclude_unset=True), where)
        if note is not None:  # the JSON now shows which fields were set
            note = Note(parts=note.parts, reader=note.reader) if note.parts or note.reader else None
    elif fields_of(value) is not None and isinstance(plain := msgspec.json.decode(data), dict):
        required = _required_keys(type(value)) if None in plain.values() else ()
        data = encode({key: field for key, field in plain.items() if field is not None or key in required})
    return _stored(data, note)


def _required_keys(kind: Any) -> frozenset[str]:
    fields = annotations.fields(kind)
    keys = getattr(kind, "__struct_encode_fields__", [field.name for field in fields])
    return frozenset(key for key, field in zip(keys, fields, strict=True) if field.required)
