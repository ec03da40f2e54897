"""A run's document, as rebuilt from a chain of its stored versions."""

import msgspec
import pytest
from msgspec import Raw

from perdure.core.codec import Codec
from perdure.core.ledger.records import Boxed, DataRow
from perdure.core.run.replay import document_of, documents

CODEC = Codec()


def row(number, version, value, *, base, aside=False):
    return DataRow(
        1, number, version, 1, 0.0, base, CODEC.pack(Boxed(Raw(msgspec.json.encode(value)))), aside
    )


CHAIN = [
    row(1, (2, 0, 0), {"a": 1}, base=1),
    row(2, (1, 5, 0), {"old": 1}, base=2, aside=True),
    row(3, (2, 0, 1), {"b": 2}, base=1),
]
WHOLE = [{"a": 1}, {"old": 1}, {"a": 1, "b": 2}]


def test_no_delta_builds_on_a_version_that_was_published_on_an_older_line():
    assert [value for _, value in documents(CHAIN, CODEC)] == WHOLE


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_chain_gives_its_last_version_even_if_that_is_on_an_older_line(length):
    document = document_of(CHAIN[:length], CODEC)
    assert (document.version, document.value) == (CHAIN[length - 1].version, WHOLE[length - 1])
