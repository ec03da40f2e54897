"""Starts a run from plain JSON, which is first checked against the schema that a worker has registered."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from uuid import UUID

from perdure import Invalid, Run, Runtime
from perdure.console.timeline import clip
from perdure.core.call_note import without_note
from perdure.core.values import canonical, shape_of
from perdure.definitions.registry import Remote
from perdure.definitions.schemas import Schema, schema_of
from perdure.definitions.startable import Startable, spec_of

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

_MOST_PARTS_EXPLAINED = 2000
_READ_AS = "readAs"
_KINDS: dict[str, Any] = {"integer": int} | {
    schema_of(kind)["format"]: kind for kind in (date, datetime, time, timedelta, Decimal, UUID)
}
"""The types that JSON Schema is too lax about: it takes 5.0 for an integer, and knows no calendar."""
_SCHEMAS = [(name, schema_of(each)) for name, kind in _KINDS.items() for each in (kind, kind | None)]


async def start(
    runtime: Runtime, definition: Startable, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Run[Any]:
    """Raises `Invalid` for a wrong argument. A definition that the runtime has itself checks its own."""
    spec = spec_of(definition)
    if isinstance(spec, Remote) and (schema := spec.start_schema()):
        check(schema, without_note(spec.encode(args, kwargs)), spec.title)
    run: Run[Any] = await runtime.start(definition, *args, **kwargs)  # type: ignore[call-overload]
    return run


def check(schema: Schema, arguments: dict[str, Any], title: str) -> None:
    import jsonschema_rs  # it is slow to load, and most commands do without it

    for name, value in arguments.items():
        expected = _with_readers(schema.get("properties", {}).get(name, {}))
        validator = jsonschema_rs.validator_for(
            expected, keywords={_READ_AS: _Reader}, validate_formats=False, offline=True, mask="it"
        )
        if validator.is_valid(value):
            continue
        where = f"argument {name!r} of {title}"
        # To explain a union it lists every fault in every member, which would hold up the event loop.
        if b'"anyOf"' in canonical(expected) and canonical(value).count(b",") > _MOST_PARTS_EXPLAINED:
            raise Invalid(f"{where} does not fit its type")
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            cause = _likeliest(error)
            path = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in cause.instance_path)
            where += f" at ${clip(path, 200)}" if path else ""
            raise Invalid(f"{where} does not fit its type: {_complaint(cause, expected)}") from None


def _with_readers(schema: Any) -> Any:
    """Adds the keyword `readAs` wherever the schema is that of one of `_KINDS`, or of it or `None`."""
    if isinstance(schema, list):
        return [_with_readers(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    marked = {key: _with_readers(value) for key, value in schema.items()}
    for name, own in _SCHEMAS:
        if own.items() <= schema.items():
            marked[_READ_AS] = name
    return marked


class _Reader:
    """The keyword `readAs`, which reads a value as a worker would."""

    def __init__(self, parent_schema: Schema, name: str, schema_path: object) -> None:
        self._shape = shape_of(_KINDS[name] | None)

    def validate(self, instance: Any) -> None:
        if type(instance) is not int:
            self._shape.decode(canonical(instance), "it")


def _likeliest(error: "ValidationError") -> "ValidationError":
    """For a union, the complaint of the member that the value comes closest to."""
    members = getattr(error.kind, "context", None)
    if not members:
        return error
    # The last member of some unions is for values that name their type. Such a value would have passed.
    firsts = [_likeliest(errors[0]) for errors in members]
    real = [each for each in firsts if getattr(each.kind, "property", None) != "$type"]
    return max(real, key=lambda each: (len(each.instance_path), each.schema_path[-1] != "type"))


def _complaint(error: "ValidationError", schema: Any) -> str:
    *path, keyword = error.schema_path
    for part in path:
        schema = schema[int(part) if isinstance(schema, list) else str(part)]
    given = clip(canonical(error.instance).decode(), 100)
    if keyword == "pattern":
        return f"{given} is not a valid {schema['format']}"
    if keyword == _READ_AS:
        return f"{given} is not a valid {schema[_READ_AS]}"
    if keyword == "type":
        declared = schema["type"] if isinstance(schema["type"], str) else schema["type"][0]
        return f"expected {declared}, got {given}"
    return clip(given + error.message[2:] if error.message.startswith("it ") else error.message, 500)
