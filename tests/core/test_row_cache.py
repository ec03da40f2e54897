"""The rows that a node keeps of its recent commits."""

import pytest
from msgspec import Raw

from perdure.core.ledger import tables as t
from perdure.core.ledger.transaction import RowCache

MEGABYTE = 1024 * 1024


def record(size=1, columns=()):
    return columns, Raw(b"1" * size)


def keep(cache, *handles, size=MEGABYTE):
    cache.keep({t.GATES: dict.fromkeys(handles, record(size))})


def kept(cache, handles):
    return "".join(handle for handle in handles if cache.get((t.GATES, handle)) is not None)


def test_a_row_outlasts_its_own_generation_and_goes_with_the_next():
    cache = RowCache()
    for handle in "abcdefg":
        keep(cache, handle)
    assert kept(cache, "abcdefg") == "abcdefg"
    keep(cache, "h")
    assert kept(cache, "abcdefgh") == "efgh"


def test_a_row_that_is_written_again_and_again_counts_once():
    cache = RowCache()
    for handle in "a" + "b" * 20:
        keep(cache, handle)
    assert kept(cache, "ab") == "ab"


def test_a_commit_that_is_larger_than_both_generations_is_not_kept():
    cache = RowCache()
    keep(cache, *"abcdefghi")
    assert kept(cache, "abcdefghi") == ""


@pytest.mark.parametrize("others", ["", "bcd"], ids=["newer", "older"])
@pytest.mark.parametrize("latest", [record(), None], ids=["changed", "deleted"])
def test_a_commit_replaces_what_either_generation_holds(others, latest):
    cache = RowCache()
    keep(cache, "a", *others)
    cache.keep({t.GATES: {"a": latest}})
    assert cache.get((t.GATES, "a")) is latest


def test_mail_and_runs_with_no_owner_are_not_kept():
    def run(owner):
        return record(columns=tuple(owner if column == "owner" else "" for column in t.RUNS.columns))

    cache = RowCache()
    cache.keep({t.RUNS: {"owned": run("n"), "released": run("n")}, t.MAIL: {(1, 1): record()}})
    cache.keep({t.RUNS: {"released": run(None)}})
    assert cache.get((t.RUNS, "owned")) == run("n")
    assert (cache.get((t.RUNS, "released")), cache.get((t.MAIL, (1, 1)))) == (None, None)
