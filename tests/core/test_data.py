"""JSON Merge Patch, version numbers, and the chain of stored changes."""

import contextlib
import copy
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from perdure.core.data import Document, bumped, merge, parse_version
from perdure.core.errors import Invalid

RFC_7386_APPENDIX_A = [
    ({"a": "b"}, {"a": "c"}, {"a": "c"}),
    ({"a": "b"}, {"b": "c"}, {"a": "b", "b": "c"}),
    ({"a": "b"}, {"a": None}, {}),
    ({"a": "b", "b": "c"}, {"a": None}, {"b": "c"}),
    ({"a": ["b"]}, {"a": "c"}, {"a": "c"}),
    ({"a": "c"}, {"a": ["b"]}, {"a": ["b"]}),
    ({"a": {"b": "c"}}, {"a": {"b": "d", "c": None}}, {"a": {"b": "d"}}),
    ({"a": [{"b": "c"}]}, {"a": [1]}, {"a": [1]}),
    (["a", "b"], ["c", "d"], ["c", "d"]),
    ({"a": "b"}, ["c"], ["c"]),
    ({"a": "foo"}, None, None),
    ({"a": "foo"}, "bar", "bar"),
    ({"e": None}, {"a": 1}, {"e": None, "a": 1}),
    ([1, 2], {"a": "b", "c": None}, {"a": "b"}),
    ({}, {"a": {"bb": {"ccc": None}}}, {"a": {"bb": {}}}),
]

KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
OBJECTS = st.dictionaries(KEYS, VALUES)


def spelled(value):
    """Unlike `==`, it tells true from 1."""
    return json.dumps(value, sort_keys=True)


def raw(value):
    return Raw(json.dumps(value).encode())


@pytest.mark.parametrize(("target", "patch", "merged"), RFC_7386_APPENDIX_A)
def test_the_examples_of_the_rfc(target, patch, merged):
    assert merge(target, patch) == merged


@given(VALUES | OBJECTS, VALUES | OBJECTS)
def test_merging_agrees_with_sqlite_and_leaves_its_target_alone(target, patch):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        (expected,) = database.execute(
            "SELECT json_patch(?, ?)", (spelled(target), spelled(patch))
        ).fetchone()
    before = copy.deepcopy(target)
    merged = merge(target, patch)
    assert spelled(merged) == spelled(json.loads(expected))
    assert spelled(target) == spelled(before)
    assert (merged is target) == (spelled(merged) == spelled(target))


@given(st.lists(OBJECTS, max_size=12))
def test_loading_the_stored_changes_gives_the_document_again(deltas):
    written, loaded = Document(), Document()
    for delta in [{"padding": "x" * 1000}, *deltas]:
        written.update(raw(delta), "patch")
        for change in written.changes:
            loaded.load(change.value, written.version, whole=change.whole, aside=False)
        written.changes = []
        assert (spelled(loaded.value), loaded.weight) == (spelled(written.value), written.weight)


def test_a_refused_delta_leaves_the_document_as_it_was():
    def refuse(data):
        raise Invalid("no")

    document = Document({"a": {"b": 1}}, (1, 0, 0))
    with pytest.raises(Invalid):
        document.update(raw({"a": {"b": 2}}), "major", refuse)
    assert (document.value, document.version, document.changes) == ({"a": {"b": 1}}, (1, 0, 0), [])


@pytest.mark.parametrize(
    ("bump", "version"),
    [("none", (1, 2, 3)), ("patch", (1, 2, 4)), ("minor", (1, 3, 0)), ("major", (2, 0, 0))],
)
def test_a_bump_applies_to_the_latest_and_the_first_is_one(bump, version):
    assert (bumped((1, 2, 3), bump), bumped(None, bump)) == (version, (1, 0, 0))


@pytest.mark.parametrize("text", ["", "v1", "1.", "1.2.3.4", "-1", "1.2.3\n", "\u0661", "1" * 10, 1])
def test_a_misspelled_version_is_invalid(text):
    with pytest.raises(Invalid, match="version must look like"):
        parse_version(text)
