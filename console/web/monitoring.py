"""What probes and monitors ask for: `/healthz`, `/metrics`, and the same figures as JSON."""

import asyncio
import contextlib
import math
import time

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from perdure import Error, Runtime
from perdure.console import documents as out
from perdure.console.documents import document
from perdure.console.web import metrics, wire
from perdure.console.web.guard import Guard
from perdure.console.web.operations import operation
from perdure.tooling.lending import why_idle

_PROBE_EVERY, _PROBE_PATIENCE = 1.0, 5.0


@operation("GET", "/stats", {200: out.Stats})
async def get_stats(runtime: Runtime) -> out.Stats:
    """Each workflow's counts and queues, and what is paused."""
    return await out.stats(runtime)


@operation("GET", "/nodes", {200: list[out.Node]})
async def list_nodes(runtime: Runtime) -> list[out.Node]:
    """List the live workers."""
    return [document(out.Node, each) for each in await runtime.nodes()]


class Health:
    """A worker polls its store anyway. A client's is probed, at most once a second: anyone may ask."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._lock = runtime, asyncio.Lock()
        self._answered, self._probed_at = True, -math.inf

    async def is_good(self) -> bool:
        async with self._lock:
            if why_idle(self._runtime) and time.monotonic() - self._probed_at >= _PROBE_EVERY:
                self._answered = False
                with contextlib.suppress(Error, TimeoutError):
                    async with asyncio.timeout(_PROBE_PATIENCE):
                        await self._runtime.nodes()
                    self._answered = True
                self._probed_at = time.monotonic()
        return self._answered and self._runtime.healthy


async def _healthz(request: Request) -> Response:
    if await request.app.state.health.is_good():
        return PlainTextResponse("ok\n")
    return PlainTextResponse("unhealthy\n", 503)


async def _metrics(request: Request) -> Response:
    request.app.state.guard.check_api(request)
    return Response(await metrics.exposition(wire.runtime_of(request)), media_type=metrics.MEDIA_TYPE)


ROUTES = [Route("/healthz", _healthz), Route("/metrics", _metrics)]


def worker_app(runtime: Runtime, token: str) -> Starlette:
    """Just those two routes, for `perdure worker --port`."""
    app = Starlette(routes=ROUTES, exception_handlers={Error: _explain})
    app.state.runtime, app.state.health = runtime, Health(runtime)
    app.state.guard = Guard(token, None, read_only=True)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    assert isinstance(error, Error)
    return wire.json_response(*wire.problem_of(error))
