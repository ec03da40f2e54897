"""A run's versioned document, as callers see it."""

import asyncio
from dataclasses import dataclass

import pytest

from perdure import (
    Auto,
    Duplicate,
    Invalid,
    Machine,
    NotFound,
    On,
    RunError,
    Runtime,
    State,
    receive,
    update_data,
    workflow,
)
from perdure.core.ledger.queries import Load, Versions
from tests.runtime.machines.props import DONE, count, data, mark, stored, versions

IDLE = Machine("idle", [State("a")])


@dataclass
class Range:
    low: int
    high: int

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low is above high")


RANGED = Machine("ranged", [State("a")], schema=Range)


async def test_a_delta_is_a_merge_patch(site):
    run = await site.start(IDLE, {"keep": 1, "drop": 2, "list": [1, 2], "nest": {"a": 1, "b": 2}})
    await run.update({"drop": None, "list": [3], "nest": {"b": None, "c": 3}})
    assert await data(run) == {"keep": 1, "list": [3], "nest": {"a": 1, "c": 3}}


async def test_nothing_is_written_when_the_merged_document_is_the_latest(site):
    run = await site.start(IDLE, {"a": 1, "list": [{"x": 1, "y": 2}]})
    for delta in ({}, {"a": 1}, {"absent": None}, {"list": [{"y": 2, "x": 1}]}):
        await run.update(delta, bump="major")
    assert await versions(run) == ["1.0.0#1"]
    await run.update({"a": True})
    await run.update({"a": 1})
    assert [repr(each.data["a"]) for each in await run.history()] == ["1", "True", "1"]


async def test_bumps_and_ordinals(site):
    run = await site.start(IDLE)
    with pytest.raises(NotFound, match="no data yet"):
        await run.data()
    for number, bump in enumerate(["none", "minor", "none", "none", "minor", "patch", "major"]):
        await run.update({"n": number}, bump=bump)
    assert await versions(run) == [
        "1.0.0#1",
        "1.1.0#1",
        "1.1.0#2",
        "1.1.0#3",
        "1.2.0#1",
        "1.2.1#1",
        "2.0.0#1",
    ]
    history = await run.history()
    assert [each.latest for each in history] == [False] * 6 + [True]
    assert len({each.etag for each in history}) == 7
    assert (await run.data(), await run.history(last=2)) == (history[-1], history[-2:])
    assert await run.data("1.1") == history[3]


async def test_a_payload_keeps_the_version_and_a_task_s_output_is_a_patch(site):
    run = await site.start(Machine("m", [State("a", On("go", payload=dict, tasks=[count]))]), {})
    await run.send("go", {"x": 1})
    assert await versions(run) == ["1.0.0#1", "1.0.0#2", "1.0.1#1"]


async def test_an_older_line_never_becomes_the_latest(store_url):
    async with Runtime([IDLE], store=store_url) as rt:
        run = await rt.start(IDLE, {"first": True, "padding": "x" * 5000})
        await run.update({"before": 1})
        await run.publish("0.9.0", {"old": None})
        await run.update({"after": 1})
        assert (await data(run)).keys() == {"first", "padding", "before", "after"}
        assert (await run.data("0")).data == {"old": None}
        for version in ("1.1.0", "1.0.1", "1.2.0", "1.0.2"):
            await run.publish(version, {"is": version})
        assert ((await run.data()).version, await data(run)) == ("1.2.0", {"is": "1.2.0"})
        await run.update({"x": 1}, bump="patch")
        assert ((await run.data()).version, await data(run)) == ("1.2.1", {"is": "1.2.0", "x": 1})
        assert [each.version for each in await run.history() if each.latest] == ["1.2.1"]


@pytest.mark.parametrize("version", ["1.0.0", "1.0.1", "2.0.0"])
async def test_an_existing_version_cannot_be_published(site, version):
    run = await site.start(IDLE, {}, max_resident=0 if version == "1.0.1" else 10)
    await run.publish("2.0.0", {"n": 2})
    await run.publish("1.0.1", {"n": 1})
    before = await stored(run)
    with pytest.raises(Duplicate, match=version):
        await run.publish(version, {"n": 3})
    assert await stored(run) == before


async def test_a_version_that_was_made_in_the_same_instant_cannot_be_published(site):
    run = await site.start(Machine("m", [State("a", On("go", payload=dict, bump="minor"))]), {})
    calls = (
        run.send("go", {"n": 1}),
        run.publish("3.0.0", {}),
        run.publish("1.1.0", {}),
        run.publish("3.0.0", {}),
    )
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in outcomes[2:]] == [Duplicate, Duplicate]
    assert await versions(run) == ["1.0.0#1", "1.1.0#1", "3.0.0#1"]


async def test_a_published_document_can_open_a_gate(local):
    run = await local.start(Machine("m", [State("a", Auto(to="done", when=lambda data: "go" in data)), DONE]))
    await run.publish("1.0.0", {"go": 1})
    assert await run.result(timeout=0) == {"go": 1}


async def test_a_prefix_gives_its_highest_version(store_url):
    async with Runtime([IDLE], store=store_url) as rt:
        run = await rt.start(IDLE)
        for version in ("1.2.9", "1.2.10", "1.20.0", "1.3.0", "2.0.0"):
            await run.publish(version, {})
        found = [(await run.data(prefix)).version for prefix in ("1", "1.2", "1.2.9", "latest")]
        assert found == ["1.20.0", "1.2.10", "1.2.9", "2.0.0"]
        with pytest.raises(NotFound, match=r"version 1\.4"):
            await run.data("1.4")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: run.update({"low": "x"}), r"machine 'ranged'.*\$\.low"),
        (lambda run: run.update({"low": 9}, wait=False), "low is above high"),
        (lambda run: run.update({"high": None}), "missing required field `high`"),
        (lambda run: run.update([1]), "the delta must be a JSON object"),
        (lambda run: run.update(None), "the delta must be a JSON object"),
        (lambda run: run.update({"a": {1: 2}}), r"the delta at \$\.a"),
        (lambda run: run.update({"a": [float("inf")]}), r"the delta at \$\.a\[0\]"),
        (lambda run: run.update({}, bump="big"), "bump must be"),
        (lambda run: run.publish("2.0.0", {"low": 1}), "missing required field `high`"),
        (lambda run: run.publish("2.0", {}), "version must look like '1.2.3'"),
        (lambda run: run.data("v1"), "version must look like"),
    ],
)
async def test_a_wrong_delta_is_invalid_names_the_place_and_stores_nothing(site, call, cause):
    run = await site.start(RANGED, Range(1, 2))
    before = await stored(run)
    with pytest.raises(Invalid, match=cause):
        await call(run)
    assert await stored(run) == before


async def test_a_delta_is_judged_after_those_ahead_of_it(site):
    run = await site.start(Machine("m", [State("a")], schema=Range, on_update=[mark("slow")]), Range(1, 5))
    deltas = {"high": 9}, {"low": 8}, {"low": 1}, {"high": 2}, {"low": 4}
    outcomes = await asyncio.gather(*map(run.update, deltas), return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None)] * 4 + [Invalid]
    assert await data(run) == {"low": 1, "high": 2}


async def test_a_first_document_is_checked_at_the_start_or_else_fails_the_run(site):
    await site.open(RANGED)
    with pytest.raises(Invalid, match="low is above high"):
        await site.worker.start(RANGED, {"low": 2, "high": 1})
    with pytest.raises((Invalid, RunError), match="low is above high"):
        await (await site.caller.start("ranged", {"low": 2, "high": 1})).result()


async def test_a_document_cannot_grow_past_the_limit(local):
    run = await local.start(IDLE, {"a": "x" * 9_000_000})
    with pytest.raises(Invalid, match="the run's data takes"):
        await run.update({"b": "x" * 9_000_000}, wait=False)


@workflow
async def importing() -> None:
    for done in range(3):
        update_data({"done": done, "of": 3})
        await receive("next")


@pytest.mark.parametrize("max_resident", [0, 10])
async def test_a_workflow_s_progress_is_stored_once_however_often_it_is_replayed(site, max_resident):
    await site.open(importing, max_resident=max_resident)
    run = await site.caller.start("importing")
    for done in range(3):
        await site.settle()
        assert await data(run) == {"done": done, "of": 3}
        await run.signal("next")
    await run.result()
    assert await versions(run) == ["1.0.0#1", "1.0.1#1", "1.0.2#1"]


async def test_a_workflow_s_wrong_delta_is_invalid_in_its_body(local):
    @workflow
    async def wrong() -> str:
        try:
            update_data([1])
        except Invalid as error:
            return str(error)

    await local.open(wrong)
    assert "must be a JSON object" in await (await local.worker.start(wrong)).result()


async def test_loading_and_reading_take_no_more_rows_after_many_updates(local):
    run = await local.start(IDLE, {"padding": "x" * 2000})
    await asyncio.gather(*(run.update({"n": number}) for number in range(1000)))
    tables = local.worker._memory.tables
    loaded = tables.read(Load([run.id]))[run.id]
    assert loaded.log == []
    assert max(len(loaded.data), len(tables.read(Versions(run.id, ())).data)) <= 10
    assert len(loaded.row.snapshot) < 1000


async def test_the_store_grows_with_the_deltas_and_every_version_reads_whole(local):
    run = await local.start(IDLE)
    await asyncio.gather(*(run.update({f"key{number:05}": number % 10}) for number in range(1000)))
    assert [len(each.data) for each in await run.history()] == list(range(1, 1001))
    rows = local.worker._memory.tables.read(Versions(run.id, None)).data
    # Stored whole, a version would take 6,500 bytes on average.
    assert sum(len(row.value) for row in rows) < 1000 * 320
