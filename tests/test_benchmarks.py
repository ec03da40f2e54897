"""The benchmarks' workloads run and check their results, and the harness reports truly. Nothing is timed."""

import json
import socket
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from benchmarks import (
    asking,
    comparison,
    crowds,
    executors,
    extremes,
    machines,
    migration,
    network,
    nodes,
    on_redis,
    operating,
    scaling,
    simulator,
    standby,
    transactions,
    waiting,
    workloads,
)
from benchmarks.harness import bench as harness
from benchmarks.harness import report
from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.chart import chart
from benchmarks.harness.child import ROOT, Failed
from benchmarks.harness.findings import Finding, at_least, at_most, under
from benchmarks.harness.link import link_to, round_trips


@pytest.mark.parametrize(
    "stages",
    [
        [(scaling.fill, {"runs": 3}), (workloads.concurrent, {"runs": 3, "crowded": True})],
        [(scaling.fill, {"runs": 3}), (on_redis.list_first_pages, {})],
        [(workloads.parallel, {"steps": 3})],
        [(workloads.signal, {"pauses": [0, 0.01]})],
        [(asking.add_up, {"calls": 3, "asks": asks, "ids": asks}) for asks in (False, True)],
        [(machines.update_many, {"machines": 2, "each": 3})],
        [(machines.age, {"updates": 5}), (machines.load, {})],
        [(machines.add_keys, {"updates": 5})],
        [(waiting.park, {"runs": 5, "idle": 0.01}), (waiting.boot, {})],
        [(waiting.queue, {"runs": 20})],
        [(crowds.build, {"runs": 35, "due": False}), (crowds.hold, {"runs": 35, "woken": 35})],
        [(crowds.build, {"runs": 35, "due": True}), (crowds.drain, {"runs": 35})],
        [(executors.crunch, {"steps": 3, "processes": True, "below": 10})],
        [(crowds.build, {"runs": 35, "due": False}), (operating.cancel_all, {"runs": 35})],
        [(operating.finish, {"runs": 3}), (operating.scrape, {"runs": 3, "calls": 1})],
        [(extremes.pass_on, {"size": 10_000})],
        [(transactions.first_step, {"pauses": [0, 0.01]})],
        [(extremes.stall, {"steps": 3})],
        [(nodes.recover, {"runs": 2, "survivor": False})],
        [(nodes.share, {"nodes": 1, "runs": 2, "steps": 1})],
    ],
    ids=lambda stages: stages[0][0].__name__,
)
async def test_a_workload_passes_its_own_checks_and_gives_figures(stages, sqlite_url):
    for workload, sizes in stages:
        figures = await workload(sqlite_url, **sizes)
    assert figures


async def test_the_workload_beside_an_open_transaction_gives_figures(cluster):
    figures = await transactions.beside_open(cluster.new_store(), cluster.new_store(), seconds=0.1)
    assert figures.keys() == {"beside it", "without"}


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def test_the_migration_workload_finds_its_copies_whole_and_refuses_a_new_store(sql_url):
    await migration.build(sql_url, runs=35)
    await migration.check(sql_url, runs=35)
    with pytest.raises(Failed, match="the store's format: expected 1"):
        await migration.migrate(sql_url, runs=35)


def test_the_simulator_workload_meets_crashes():
    assert simulator.explore(None, seeds=30)["rate"] > 0


async def test_commits_are_counted(sqlite_url):
    assert (await workloads.sequential(sqlite_url, 10))["commits"] >= 1


async def test_a_remote_step_takes_three_commits_over_both_nodes(sqlite_url):
    assert 3 <= (await asking.run_remotely(sqlite_url, 10))["commits"] <= 4


async def test_a_wrong_result_fails_the_workload(sqlite_url, monkeypatch):
    async def stuck(number):
        return number

    monkeypatch.setattr(workloads, "increment", stuck)
    with pytest.raises(Failed, match="expected 3, found 0"):
        await workloads.sequential(sqlite_url, 3)


def test_a_target_is_held_against_the_ratio_of_medians():
    samples = {"a": [1, 60, 900], "b": [2]}
    targets = at_least(30), at_least(31), at_most(30), at_most(29), under(30)
    verdicts = [Finding("", "", samples, target, ("a", "b")).holds for target in targets]
    assert verdicts == [True, False, True, False, False]


def test_an_aim_is_judged_apart_from_what_must_hold():
    targets = at_least(2, aim=3), at_least(2, aim=4), at_most(4, aim=2), at_most(4)
    findings = [Finding("", "", {"a": [3]}, target) for target in targets]
    assert [finding.holds for finding in findings] == [True] * 4
    assert [report.aim(each) for each in findings] == ["3, reached", "4, not reached", "2, not reached", ""]


def test_the_link_holds_replies_and_counts_the_bursts_that_follow_one_on_any_connection():
    with socket.create_server(("127.0.0.1", 0)) as server, link_to(server.getsockname()[1], 0.05) as link:
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", link.port)) as client, server.accept()[0] as served:
                for _ in range(3):
                    for part in b"one", b"burst":
                        client.sendall(part)
                        assert served.recv(10) == part
                    sent = time.monotonic()
                    served.sendall(b"reply")
                    assert client.recv(10) == b"reply"
                    assert time.monotonic() - sent >= 0.049
        assert round_trips(link.counter) == 6


@pytest.mark.parametrize("limited", [False, True])
async def test_each_kind_of_work_is_seen_to_cross_the_link(cluster, limited):
    with link_to(cluster.port, 0) as link:
        trips = await network.count_trips(link.route(cluster.new_store()), link.counter, 3, limited)
    assert sorted(kind for kind in trips if trips[kind] >= 1) == ["run", "signal", "start", "step"]


async def test_starts_are_timed_only_beside_a_synchronous_standby(postgres_url):
    with pytest.raises(Failed, match="standbys"):
        await standby.start_together(postgres_url, clients=1, seconds=0.1)
    with standby.replicated(standby.DELAY) as primary:
        assert await standby.start_together(primary.new_store(), clients=2, seconds=0.1)


async def test_starts_under_a_rate_are_timed_only_with_the_window_full(tmp_path):
    filled = str(tmp_path / "filled.db")
    await extremes.fill_window(filled, 3)
    assert await extremes.start_at_rate(str(tmp_path / "full.db"), filled, 3)
    with pytest.raises(Failed, match="the window has no room"):
        await extremes.start_at_rate(str(tmp_path / "short.db"), filled, 4)


def test_the_release_side_says_when_the_history_lacks_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "ROOT", tmp_path)
    with Bench(tmp_path) as bench, pytest.raises(Failed, match="commit 9dd2c59 in this checkout's history"):
        bench.release_python()


def test_a_row_that_fails_is_reported_with_what_it_had_found(tmp_path):
    def breaks(bench):
        yield Finding("a <b> & c", "s", {"one": [3.0]}, at_most(2))
        bench.run(Job(comparison.bare_commits, commits=-1))

    with Bench(tmp_path) as bench:
        outcome = bench.measure("breaks", breaks)
    [record] = report.records([outcome])
    assert "the rows: expected (-1,), found (0,)" in record["error"]
    assert [finding["holds"] for finding in record["findings"]] == [False]
    assert {"a <b> & c", "breaks: failed"} <= set(ElementTree.fromstring(chart([outcome], "")).itertext())


def test_an_optional_side_that_fails_marks_its_row_and_leaves_the_other_side(tmp_path):
    def two_sides(bench):
        sides = {
            "broken": Job(comparison.bare_commits, optional=True, commits=-1),
            "sound": Job(comparison.bare_commits, commits=1),
        }
        yield Finding("", "", bench.compare(sides).of("rate"))

    with Bench(tmp_path, repeats=1) as bench:
        outcome = bench.measure("two sides", two_sides)
    assert "ended with status 1" in outcome.error
    assert list(outcome.findings[0].samples) == ["sound"]


def test_the_command_writes_a_table_json_and_a_chart(tmp_path):
    options = ["floor", "--scale=0.001", "--repeats=2", f"--out={tmp_path}", f"--data={tmp_path}"]
    shown = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=ROOT, text=True)
    [floor] = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert "commits/s" in shown
    assert len(floor["findings"][0]["sides"]["sqlite3"]["samples"]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chart.svg", "results.json"]
