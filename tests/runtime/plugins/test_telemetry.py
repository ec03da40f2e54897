"""OpenTelemetry: one trace for a run and one span for each attempt, however often it is loaded."""

import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased
from opentelemetry.trace import StatusCode, Tracer

from perdure import Retry, RunError, Runtime, current, receive, resource, step, workflow
from perdure.plugins import opentelemetry
from tests.waiting import eventually, reaches


class Collector:
    def __init__(self, sampler=ALWAYS_ON):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._tracers = TracerProvider(sampler, shutdown_on_exit=False)
        self._tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracer = self._tracers.get_tracer("application")

    def runtime(self, store):
        plugin = opentelemetry(tracer_provider=self._tracers, meter_provider=self._meters)
        return Runtime([order, parent, hangs], store=store, plugins=[plugin], resources=[self.tracer])

    def spans(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def points(self, name):
        [scope] = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric.data.data_points for metric in scope.metrics if metric.name == name)


@step(retry=Retry(2, delay=0))
async def charge() -> None:
    if current().attempt == 1:
        raise OSError("declined")


@step
def ship() -> None:
    resource(Tracer).start_span("label").end()


@workflow
async def order(wait: bool) -> None:
    await charge()
    if wait:
        await receive("packed")
    await ship()


@workflow
async def parent() -> None:
    await order(False)


@step(timeout=0.01, retry=Retry(1))
async def hang() -> None:
    await asyncio.Event().wait()


@workflow
async def hangs() -> None:
    await hang()


async def test_a_run_is_one_trace_across_a_restart_and_replay_repeats_no_span(durable_url):
    otel = Collector()
    async with otel.runtime(durable_url) as rt:
        with otel.tracer.start_as_current_span("request"):
            run = await rt.start(order.options(id="o"), True)
        await eventually(lambda: len(otel.spans("step charge")) == 2)
        await reaches(run, "waiting")
    async with otel.runtime(durable_url) as rt:
        assert not (await rt.start(order.options(id="o"), True)).created
        await rt.get("o").signal("packed")
        await eventually(lambda: otel.spans("run order"))
    [request] = otel.spans("request")
    trace = request.context.trace_id
    assert sorted(span.name for span in otel.spans() if span.context.trace_id == trace) == [
        "label", "request", "run order", "start order", "step charge", "step charge", "step ship",
    ]  # fmt: skip
    assert [
        (span.attributes["perdure.attempt"], span.status.status_code) for span in otel.spans("step charge")
    ] == [
        (1, StatusCode.ERROR),
        (2, StatusCode.UNSET),
    ]
    assert otel.spans("label")[0].parent.span_id == otel.spans("step ship")[0].context.span_id
    assert [point.value for point in otel.points("perdure.runs.started")] == [1]
    assert [(p.attributes["perdure.status"], p.count) for p in otel.points("perdure.run.duration")] == [
        ("completed", 1)
    ]
    assert {
        (point.attributes["perdure.step"], point.attributes["perdure.outcome"]): point.count
        for point in otel.points("perdure.attempt.duration")
    } == {("charge", "failed"): 1, ("charge", "completed"): 1, ("ship", "completed"): 1}


async def test_a_child_has_one_trace_of_its_own_that_names_its_parent():
    otel = Collector()
    async with otel.runtime("memory://") as rt:
        run = await rt.start(parent)
        await run.result()
    child = [span for span in otel.spans() if span.attributes.get("perdure.parent_id") == run.id]
    assert sorted(span.name for span in child) == ["run order", "step charge", "step charge", "step ship"]
    [trace] = {span.context.trace_id for span in child}
    assert trace != otel.spans("run parent")[0].context.trace_id


async def test_a_timeout_marks_the_attempt_and_the_run_as_errors():
    otel = Collector()
    async with otel.runtime("memory://") as rt:
        with pytest.raises(RunError):
            await (await rt.start(hangs)).result()
    for name in ("step hang", "run hangs"):
        [span] = otel.spans(name)
        assert span.status.status_code is StatusCode.ERROR
        assert "StepTimeout" in span.status.description


async def test_a_start_that_is_not_sampled_leaves_no_span_later():
    otel = Collector(ParentBased(ALWAYS_OFF))
    async with otel.runtime("memory://") as rt:
        await (await rt.start(order, False)).result()
    assert otel.spans() == []
    assert sum(point.count for point in otel.points("perdure.attempt.duration")) == 3
