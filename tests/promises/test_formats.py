"""A released format never changes. A change is a new format, with a migration and fixtures."""

import hashlib

import msgspec
import pytest

from perdure.core.ledger.records import FORMAT
from perdure.core.ledger.tables import TABLES
from perdure.core.log.events import SCHEDULING_RULES
from perdure.storage import store_for
from perdure.storage.postgres import apply_function
from perdure.storage.postgres import migrations as postgres
from perdure.storage.redis import layout
from perdure.storage.sqlite import migrations as sqlite
from perdure.tooling.store_copy import copy_store
from tests.promises.dumps import dump_redis, restore_redis
from tests.promises.fields import stored_names
from tests.promises.record import STORED
from tests.promises.record_patterns import RECORDED

RELEASED = {
    1: {"SQLite's step": "649e78a3612b4fca", "PostgreSQL's step": "e5b2e6628c413268"},
    2: {
        "SQLite's step": "850ebfb742bffbc1",
        "PostgreSQL's step": "a7b93fe9948adf67",
        "perdure_apply": "aff85a7c5a948d14",
        "Redis's tables": "1a76b88389a0b922",
    },
}
"""Digests, by format. A new format adds an entry, and none is ever edited."""


def digests(format):
    """A store keeps the `perdure_apply` of its last migration, so a change alone would never reach it."""
    texts = {
        "SQLite's step": sqlite.MIGRATIONS[format - 1],
        "PostgreSQL's step": postgres.MIGRATIONS[format - 1],
    }
    if format == FORMAT:
        tables = [(table.name, table.key, table.columns, layout.INDEXES[table]) for table in TABLES]
        texts["Redis's tables"] = msgspec.json.encode(sorted(tables)).decode()
        texts["perdure_apply"] = apply_function.definition("perdure")
    return {part: hashlib.sha256(text.encode()).hexdigest()[:16] for part, text in texts.items()}


def test_the_stores_have_one_format_and_it_has_fixtures():
    assert FORMAT == len(sqlite.MIGRATIONS) == len(postgres.MIGRATIONS) == layout.FORMAT == max(RELEASED)
    fixtures = {path.name for path in (STORED / str(FORMAT)).iterdir()}
    assert fixtures >= {"sqlite.sql", "sealed.sql", "postgres.sql", "redis.jsonl", "fields.txt"}
    assert list(RECORDED.glob(f"rules-{SCHEDULING_RULES}-*"))


@pytest.mark.parametrize("format", RELEASED)
def test_what_a_format_installs_is_as_it_was_released(format):
    today = digests(format)
    assert today == {part: RELEASED[format][part] for part in today}, "undo that, and add a format"


def test_no_stored_field_or_event_is_renamed_or_removed():
    released = {name for file in STORED.glob("*/fields.txt") for name in file.read_text().split()}
    assert released and not released - stored_names()


async def test_rows_lie_in_redis_as_they_did_in_the_release(shared_redis):
    released = (STORED / str(FORMAT) / "redis.jsonl").read_text(encoding="utf-8")
    source, target = restore_redis(released, shared_redis.new_store()), shared_redis.new_store()
    await copy_store(store_for(source), store_for(target), lambda *progress: None)
    assert dump_redis(target).splitlines() == released.splitlines()
