"""The names inside stored documents, including those that no fixture happens to use."""

import msgspec

from perdure.core.ledger.tables import TABLES
from perdure.core.log.events import RULES


def stored_names():
    """Every field of a row or an event, by its path in the stored JSON."""

    def paths(path, kind, within=()):
        if not isinstance(kind, msgspec.inspect.StructType):
            inner = [getattr(kind, name, None) for name in ("item_type", "value_type")]
            for each in filter(None, [*inner, *getattr(kind, "types", ())]):
                yield from paths(path, each, within)
        elif kind.cls not in within:
            for place, field in enumerate(kind.fields):
                name = f"{path}.{f'{place}:{field.name}' if kind.array_like else field.encode_name}"
                yield name
                yield from paths(name, field.type, (*within, kind.cls))

    roots = {f"perdure_{table.name}": table.decode_one.__self__.type for table in TABLES}
    roots |= {event.__struct_config__.tag: event for event in RULES}
    return {path for name, root in roots.items() for path in paths(name, msgspec.inspect.type_info(root))}
