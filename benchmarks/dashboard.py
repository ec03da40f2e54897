"""How long the dashboard's pages take over a large store: from the request to the last byte, on loopback."""

import asyncio
import time
from collections.abc import Iterator

import httpx

from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures, expect
from benchmarks.harness.findings import Finding, row, under
from benchmarks.workloads import batches, chain, echo
from perdure import Runtime
from perdure.console.web import create_app
from tests.console.serving import BEARER, TOKEN, served

EVENTS_A_STEP = 3


async def fill(store: str, runs: int, events: int) -> Figures:
    """One long run, and labelled runs that end at once. Every tenth is left waiting instead."""
    async with Runtime([chain, echo], store=store, max_resident=1000) as rt:

        async def add(number: int) -> None:
            labels = {"customer": str(number)}
            if number % 10:
                await (await rt.start(chain.options(id=f"run-{number}", labels=labels), 0, 0)).result()
            else:
                await rt.start(echo.options(id=f"run-{number}", labels=labels))

        long = await rt.start(chain.options(id="long"), 0, events // EVENTS_A_STEP)
        for batch in batches(runs - 1):
            await asyncio.gather(*map(add, batch))
        await long.result()
    return {}


async def browse(store: str, runs: int, events: int) -> Figures:
    """Each page is asked for once, of a new server, so its templates are compiled in that time too."""
    async with (
        Runtime(store=store) as rt,
        served(create_app(rt, token=TOKEN)) as url,
        httpx.AsyncClient(base_url=url, headers=BEARER, trust_env=False) as client,
    ):

        async def fetch(path: str, words: str) -> float:
            began = time.perf_counter()
            page = await client.get(path)
            seconds = time.perf_counter() - began
            expect((page.status_code, words in page.text), (200, True), f"{path}, showing {words}")
            return seconds * 1000

        figures = {
            "list": await fetch("/", f"<b>{runs:,}</b>"),
            "status": await fetch("/?status=failed", "No run matches"),
            "label": await fetch("/?label=customer=1", ">run-1</a>"),
            "run": await fetch("/runs/long", "run_completed"),
            "middle": await fetch(f"/runs/long?upto={events // 2}", f'id="event-{events // 2}"'),
        }
        (ending,) = await rt.get("long").events(last=1)
        expect(ending.position >= events, True, "that the log is long enough")
    return figures


@row("dashboard")
def dashboard(bench: Bench) -> Iterator[Finding]:
    runs, events, store = bench.size(100_000, least=3), bench.size(50_000), bench.sqlite()
    bench.run(Job(fill, store=store, runs=runs, events=events))
    samples = bench.compare({"perdure": Job(browse, store=store, runs=runs, events=events)})
    titles = {
        "list": f"the list of {runs:,} runs",
        "status": f"the list of {runs:,} runs, by a status that none has",
        "label": f"the list of {runs:,} runs, by a label that one has",
        "run": f"the page of a run of {events:,} events",
        "middle": f"the page of a run of {events:,} events, at its middle",
    }
    for figure, title in titles.items():
        yield Finding(title, "ms", samples.of(figure), under(300))
