"""`opentelemetry`: a trace for each run, a span for each attempt, and metrics. Replay makes none of them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from perdure.actors.attempt import CURRENT
from perdure.context import StepContext
from perdure.core import checks
from perdure.core.codec import digest
from perdure.core.status import Status
from perdure.handles import Run
from perdure.plugin import Plugin, Start
from perdure.views import RunInfo

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

_LABEL = "traceparent"


def opentelemetry(
    *, tracer_provider: "TracerProvider | None" = None, meter_provider: "MeterProvider | None" = None
) -> Plugin:
    """Reports to the given providers, or else to the global ones. It needs the extra `otel`."""
    telemetry = _Telemetry(tracer_provider, meter_provider)
    return Plugin(
        "opentelemetry",
        around_start=telemetry.around_start,
        around_step=telemetry.around_step,
        on_finished=telemetry.on_finished,
    )


class _Telemetry:
    def __init__(self, tracers: "TracerProvider | None", meters: "MeterProvider | None") -> None:
        try:
            from opentelemetry import metrics, trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError as error:
            raise ImportError(checks.missing_extra("opentelemetry()", "otel")) from error
        self._tracer = trace.get_tracer("perdure", tracer_provider=tracers)
        self._propagator = TraceContextTextMapPropagator()
        self._error = trace.StatusCode.ERROR
        meter = metrics.get_meter("perdure", meter_provider=meters)
        self._started = meter.create_counter("perdure.runs.started", "{run}", "Runs made by `start`")
        self._runs = meter.create_histogram("perdure.run.duration", "s", "From a run's creation to its end")
        self._attempts = meter.create_histogram("perdure.attempt.duration", "s", "One attempt at a step")

    async def around_start(self, start: Start, proceed: Callable[[Start], Awaitable[Run[Any]]]) -> Run[Any]:
        what = {"perdure.workflow": start.workflow}
        with self._tracer.start_as_current_span(f"start {start.workflow}", attributes=what) as span:
            carrier: dict[str, str] = {}
            self._propagator.inject(carrier)
            if _LABEL in carrier and len(start.labels) < checks.MAX_TAGS:
                start = start.with_labels({_LABEL: carrier[_LABEL]})
            run = await proceed(start)
            span.set_attributes({"perdure.run_id": run.id, "perdure.created": run.created})
        if run.created:
            self._started.add(1, what)
        return run

    async def around_step(self, context: StepContext, proceed: Callable[[], Awaitable[Any]]) -> Any:
        attempt = CURRENT.get()
        clock = attempt.actor.node.host.now
        what = {"perdure.workflow": context.workflow, "perdure.step": context.step}
        began, outcome = clock(), "failed"
        with self._tracer.start_as_current_span(
            f"step {context.step}",
            self._trace_of(context.run_id, context.labels),
            attributes={
                **what,
                **_identity(context.run_id, context.parent),
                "perdure.attempt": context.attempt,
            },
        ) as span:
            try:
                result = await proceed()
                outcome = "completed"
                return result
            except asyncio.CancelledError:
                if attempt.error is None:
                    outcome = "cancelled"
                else:  # it timed out
                    span.record_exception(attempt.error)
                    span.set_status(self._error, f"{type(attempt.error).__name__}: {attempt.error}")
                raise
            finally:
                self._attempts.record(max(0.0, clock() - began), {**what, "perdure.outcome": outcome})

    async def on_finished(self, info: RunInfo) -> None:
        began, ended = info.created_at.timestamp(), (info.finished_at or info.updated_at).timestamp()
        what = {"perdure.workflow": info.workflow, "perdure.status": info.status.value}
        span = self._tracer.start_span(
            f"run {info.workflow}",
            self._trace_of(info.id, info.labels),
            attributes={**what, **_identity(info.id, info.parent)},
            start_time=int(began * 1e9),
        )
        if info.status is Status.FAILED:
            span.set_status(self._error, info.error)
        span.end(int(ended * 1e9))
        self._runs.record(max(0.0, ended - began), what)

    def _trace_of(self, run: str, labels: Mapping[str, str]) -> "Context":
        """A child or a scheduled run has no label, so every node derives the same trace from its id."""
        parent = labels.get(_LABEL) or f"00-{digest('trace', run)}-{digest('span', run)[:16]}-01"
        return self._propagator.extract({_LABEL: parent})


def _identity(run: str, parent: str | None) -> dict[str, str]:
    return {"perdure.run_id": run} | ({} if parent is None else {"perdure.parent_id": parent})
