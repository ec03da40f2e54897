"""Health checks, metrics, and the manual's alert rules."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from perdure import Runtime, Unavailable, workflow
from perdure.console.web import create_app, monitoring
from perdure.storage import MemoryStore
from tests.console import shop
from tests.console.commands import OnTerminal
from tests.console.serving import BEARER, TOKEN
from tests.waiting import reaches

ROOT = Path(__file__).parents[2]
[RULES] = re.findall(r"^```yaml\n(groups:.*?)^```", (ROOT / "docs/incidents.md").read_text(), re.S | re.M)


@workflow(name='odd "name"\\\n')
async def odd() -> None:
    pass


def client_of(rt):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(create_app(rt, token=TOKEN)), base_url="http://test"
    )


@pytest.fixture
def promtool(tmp_path):
    if shutil.which("promtool") is None:
        pytest.skip("promtool is not on the PATH; Debian and conda-forge have it in the package `prometheus`")

    def call(*words, input=""):
        done = subprocess.run(["promtool", *words], input=input, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return call


@pytest.fixture
async def metrics():
    async with Runtime([odd, *shop.definitions], store="memory://") as rt, client_of(rt) as client:
        await rt.schedule("daily", shop.doomed, cron="@daily", args=("no",))
        await reaches(await rt.trigger("daily"), "failed")
        await rt.pause(step="charge")
        await rt.pause(schedule="daily")
        assert (await client.get("/metrics")).json()["code"] == "unauthorized"
        answer = await client.get("/metrics", headers=BEARER)
    assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
    return answer.text


def test_metrics_give_the_figures_with_names_escaped(metrics):
    assert set(metrics.splitlines()) >= {
        'perdure_runs{workflow="doomed",status="failed"} 1',
        r'perdure_runs{workflow="odd \"name\"\\\n",status="failed"} 0',
        'perdure_paused{kind="step",name="charge"} 1',
        'perdure_paused{kind="schedule",name="daily"} 1',
        'perdure_schedule_last_run_failed{schedule="daily"} 1',
        'perdure_schedule_overdue{schedule="daily"} 0',
        "perdure_nodes 1",
        "perdure_healthy 1",
    }


def test_the_manual_names_every_metric_and_no_other(metrics):
    served = set(re.findall(r"^# TYPE (\w+)", metrics, re.M))
    assert set(re.findall(r"perdure_\w+", (ROOT / "docs/incidents.md").read_text())) == served


def test_promtool_accepts_the_metrics(promtool, metrics):
    promtool("check", "metrics", input=metrics)


def test_each_alert_fires_on_its_symptom_and_not_before(promtool, tmp_path):
    symptoms = {
        "PerdureDown": ('up{job="perdure"}', "1x59 0x120"),
        "PerdureWorkerUnhealthy": ("perdure_healthy", "1x59 0x120"),
        "PerdureNoWorker": ("perdure_nodes", "2x59 0x120"),
        "PerdureRunsFailing": ('perdure_runs{status="failed"}', "7x59 7+5x120"),
        "PerdureBacklog": ("perdure_oldest_due_age_seconds", "1x59 0+60x120"),
        "PerdureUnserved": ("perdure_unserved_runs", "0x59 3x120"),
        "PerdureLineNotDraining": ("perdure_in_line_runs", "0x59 9x120"),
        "PerdureLongPause": ("perdure_paused", "_x59 1x120"),
        "PerdureScheduleOverdue": ("perdure_schedule_overdue", "0x59 1x120"),
        "PerdureScheduleSkipping": ("perdure_schedule_skipping", "0x59 1x120"),
        "PerdureScheduleFailed": ("perdure_schedule_last_run_failed", "0x59 1x120"),
    }
    assert set(re.findall(r"alert: (\w+)", RULES)) == set(symptoms)
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": values} for series, values in symptoms.values()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "55m", "exp_samples": []},
                {
                    "expr": firing,
                    "eval_time": "170m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in symptoms],
                },
            ],
        }
    ]
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    promtool("check", "rules", "rules.yml")
    promtool("test", "rules", "test.yml")


class Flaky(MemoryStore):
    up, reads = True, 0

    async def read(self, query):
        self.reads += 1
        if not self.up:
            raise Unavailable("the store at a secret address is down")
        return await super().read(query)


async def test_health_needs_no_token_and_tells_nothing_else(monkeypatch):
    rt = Runtime(store=(store := Flaky()))
    async with client_of(rt) as client:

        async def health():
            answer = await client.get("/healthz")
            return answer.status_code, answer.text

        monkeypatch.setattr(monitoring, "_PROBE_EVERY", 0)
        assert await health() == (503, "unhealthy\n")
        async with rt:
            store.up = False
            assert await health() == (503, "unhealthy\n")
            assert (await client.get("/metrics", headers=BEARER)).status_code == 503
            store.up = True
            assert await health() == (200, "ok\n")
            monkeypatch.setattr(monitoring, "_PROBE_EVERY", 3600)
            reads = store.reads
            assert await health() == (200, "ok\n") and store.reads == reads
            assert (await client.get("/healthz/more")).status_code == 401


def test_a_worker_with_a_port_serves_health_and_metrics_and_nothing_else(sqlite_url, monkeypatch):
    monkeypatch.delenv("PERDURE_TOKEN", raising=False)
    words = "worker", "tests.console.shop:definitions", "--store", sqlite_url, "--port", 0
    with OnTerminal(*words, cwd=ROOT) as screen:
        shown = screen.read("token: ")
        while not (token := re.search(r"token: (\w+)\s", shown)):
            shown += screen.read("\n")
        with httpx.Client(
            base_url=re.search(r"http://[\d.:]+", shown)[0], trust_env=False, timeout=30
        ) as client:
            bearer = {"Authorization": f"Bearer {token[1]}"}
            assert client.get("/healthz").text == "ok\n"
            assert client.get("/metrics").status_code == 401
            assert "perdure_nodes 1\n" in client.get("/metrics", headers=bearer).text
            assert [client.get(path, headers=bearer).status_code for path in ("/", "/api/runs")] == [404, 404]
