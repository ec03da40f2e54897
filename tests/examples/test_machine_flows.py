"""The three flows of machines come to the same end on every store, from a client, and under faults."""

import functools
import subprocess
import sys
from collections import Counter

import pytest

from examples import contract_signing, data_integrity, nested_subflows
from perdure import Runtime, sim


async def statuses(rt):
    return Counter([(info.workflow, str(info.status)) async for info in rt.runs()])


async def nothing_is_lost(rt):
    run = await data_integrity.drive(rt)
    assert await run.result() == {
        "quantity": 4,
        "counter": 4,
        "net": 100,
        "gross": 120,
        "reserved": True,
        "checks": dict.fromkeys(["address", "credit", "fraud", "stock"], "passed"),
        "nonce": 4,
        "noop": True,
    }
    history = await run.history()
    assert len({(each.version, each.ordinal) for each in history}) == len(history) == 18
    assert [each.latest for each in history] == [False] * 17 + [True]


async def outputs_come_up(rt, petitions=20):
    for number, run in enumerate(await nested_subflows.drive(rt, petitions)):
        result = await run.result()
        assert (result["counter"], result["late"]) == (8, True)
        assert result["review"] == {"supporters": 8, "signing": {"signed_by": f"clerk {number}"}}
        states = [event.data["state"] for event in await run.events() if event.type == "state_entered"]
        assert states == ["collecting", "in review", "granted"]
    assert await statuses(rt) == {
        (name, "completed"): petitions for name in ("petition", "review", "signing")
    }


async def five_runs_complete(rt):
    runs = await contract_signing.drive(rt)
    assert await statuses(rt) == {
        ("login", "completed"): 1,
        ("contract", "completed"): 1,
        ("document", "completed"): 3,
    }
    assert [(await run.result())["file"] for run in runs[2:]] == ["terms.pdf", "privacy.pdf", "tariff.pdf"]
    for run in runs:
        assert sum(each.latest for each in await run.history()) == 1
        assert "message_refused" not in {event.type for event in await run.events()}


FLOWS = {
    "data integrity": (nothing_is_lost, data_integrity.order),
    "nested subflows": (outputs_come_up, nested_subflows.petition),
    "contract signing": (five_runs_complete, contract_signing.login),
}
each_flow = pytest.mark.parametrize(("flow", "machine"), FLOWS.values(), ids=FLOWS)


@each_flow
async def test_a_flow_gives_its_numbers(store_url, flow, machine):
    async with Runtime([machine], store=store_url) as rt:
        await flow(rt)


@each_flow
async def test_a_flow_gives_the_same_numbers_to_a_client(durable_url, flow, machine):
    async with (
        Runtime([machine], store=durable_url),
        Runtime([machine], store=durable_url, worker=False) as rt,
    ):
        await flow(rt)


@each_flow
def test_a_flow_comes_to_the_same_end_under_faults(flow, machine):
    scenario = functools.partial(flow, petitions=2) if flow is outputs_come_up else flow
    assert sim.explore(scenario, [machine], seeds=8).crashes > 0


@pytest.mark.parametrize(
    ("example", "last_line"),
    [
        (data_integrity, "completed: 18 versions, counter 4"),
        (nested_subflows, "completed: 20 petitions, counters {8}"),
        (contract_signing, "completed: 5 runs"),
    ],
)
def test_an_example_runs_as_a_script(example, last_line, tmp_path):
    command = [sys.executable, "-W", "error", example.__file__, "example.db"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (done.stderr, done.stdout.splitlines()[-1:]) == ("", [last_line])
