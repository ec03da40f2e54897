"""The JSON API: its routes, and the operations that list, see and steer runs."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from perdure import MachineRun, Runtime, Status
from perdure.console import asking, excerpts, starting, timeouts
from perdure.console import documents as out
from perdure.console.documents import document
from perdure.console.web import inputs, monitoring, paths, repair, streams, wire
from perdure.console.web.operations import OPERATIONS, Operation, operation
from perdure.tooling import exports

__all__ = ["OPERATIONS", "monitoring", "repair", "routes"]
"""A module declares its operations as it is imported."""

Run = MachineRun[Any]

_EVENT_PAGE_BYTES = 8 * 1024 * 1024


class RunPage(Struct):
    """Newest first. `next` is the `after` of the next page, or null on the last."""

    runs: list[out.Run]
    next: str | None


class EventPage(Struct):
    """Oldest first. `next` is the `after` of the next page, or null on the last."""

    events: list[out.Event]
    next: int | None


def routes() -> list[Route]:
    """One route a path, so that a refused method is told all that are allowed."""
    by_path: dict[str, dict[str, Operation]] = defaultdict(dict)
    for each in OPERATIONS:
        by_path[each.path][each.method] = each

    def route(path: str, methods: Mapping[str, Operation]) -> Route:
        async def endpoint(request: Request) -> Response:
            return await methods[request.method.replace("HEAD", "GET")].respond(request)

        return Route(path, endpoint, methods=list(methods))

    return [route(*each) for each in by_path.items()]


@operation("GET", "/runs", {200: RunPage})
async def list_runs(runtime: Runtime, query: inputs.Listing) -> RunPage:
    """List runs."""
    listing = runtime.runs(**query.arguments(), order=query.order, limit=query.limit + 1, after=query.after)
    runs = [document(out.Run, info) async for info in listing]
    return RunPage(runs[: query.limit], runs[-2].id if len(runs) > query.limit else None)


@operation("POST", "/runs", {201: out.Started, 200: out.Started})
async def start_run(request: Request, runtime: Runtime, body: inputs.Start) -> Response:
    """Start a run. 200 if its id or key names one that exists."""
    definition = (await runtime.definition(body.workflow)).options(
        id=body.id,
        key=body.key,
        labels=body.labels,
        delay=body.delay,
        at=body.at,
        priority=body.priority,
        timeout=body.timeout,
    )
    run = await starting.start(runtime, definition, body.args, body.kwargs)
    location = f"{paths.prefix(request)}/api/runs/{paths.to_segment(run.id)}"
    return wire.json_response(out.Started(run.id, run.created), 200 + run.created, {"Location": location})


@operation("GET", "/counts", {200: dict[Status, int]})
async def count_runs(runtime: Runtime, query: inputs.Filter) -> dict[Status, int]:
    """Count runs by status."""
    return await runtime.counts(**query.arguments())


@operation("GET", "/runs/{id}", {200: out.Run})
async def get_run(run: Run) -> out.Run:
    """A run's summary, with what it is waiting on."""
    return document(out.Run, await run.info())


@operation("GET", "/runs/{id}/watch", {200: streams.EventStream, 204: None})
async def watch_run(request: Request, run: Run) -> Response:
    """Server-sent events: a Run now and after each change of its status, state or data, then `end`."""
    return await streams.respond_with_changes(request, run)


@operation("DELETE", "/runs/{id}", {200: out.Accepted})
async def delete_run(run: Run) -> out.Accepted:
    """Remove a finished run."""
    await run.delete()
    return out.Accepted(run.id)


@operation("GET", "/runs/{id}/events", {200: EventPage})
async def list_events(run: Run, query: inputs.Excerpt) -> EventPage:
    """A run's log. A page of large events ends before `limit`, so follow `next`."""
    page: list[out.Event] = []
    room, more = _EVENT_PAGE_BYTES, False
    wanted = range(query.after + 1, query.after + query.limit + 2)
    async with contextlib.aclosing(excerpts.read(run, wanted)) as events:
        async for event, size in events:
            if more := len(page) == query.limit or (bool(page) and size > room):
                break
            page.append(event)
            room -= size
    excerpts.mark_rejected(page, excerpts.rejections(page))
    return EventPage(page, page[-1].position if more else None)


@operation("GET", "/runs/{id}/result", {200: out.Outcome, 202: out.Outcome})
async def get_result(request: Request, run: Run, query: inputs.Waiting) -> out.Outcome | Response:
    """How a run ended. 202 while it has not."""
    outcome = await out.outcome(run, 0)
    if outcome is None and query.timeout:
        async with request.app.state.shutdown.interrupts(request.scope):
            outcome = await out.outcome(run, query.timeout)
    while outcome is None:
        if not (status := (await run.info()).status).finished:
            return wire.json_response(out.Outcome(status), 202)
        outcome = await out.outcome(run, 0)
    return outcome


@operation("GET", "/runs/{id}/data", {200: out.DataVersion, 304: None})
async def get_data(request: Request, run: Run, query: inputs.Version) -> Response:
    """A run's document, with an ETag. 304 if `If-None-Match` has it."""
    found = await run.data(query.version)
    etag = f'"{found.etag}"'
    return wire.unchanged(request, etag) or wire.json_response(
        document(out.DataVersion, found), headers={"ETag": etag, "Cache-Control": "private, no-cache"}
    )


@operation("GET", "/runs/{id}/history", {200: list[out.DataVersion]})
async def list_versions(run: Run, query: inputs.Recent) -> Response:
    """The last versions of a run's document, oldest first."""
    versions = await run.history(last=query.last)
    return wire.json_array_response([document(out.DataVersion, each) for each in versions])


@operation("GET", "/runs/{id}/streams/{name}", {200: streams.EventStream, 204: None})
async def read_stream(request: Request, run: Run, query: inputs.Resume) -> Response:
    """A stream as server-sent events: a message for each Chunk, then `end`. 204 if nothing is left."""
    return await streams.respond_with_chunks(request, run, paths.segment(request, "name"), query.start)


@operation("GET", "/runs/{id}/export", {200: dict[str, Any]})
async def export_run(request: Request, run: Run) -> Response:
    """A run as one file, for `perdure replay`. It holds the run's values and its secret, unencrypted."""
    if not request.state.may_write:
        raise wire.ReadOnly("an export has the secret behind the run's tokens, so read-only access gets none")
    return StreamingResponse(await exports.export(run), media_type="application/json")


@operation("POST", "/runs/{id}/signal", {202: out.Accepted})
async def signal_run(run: Run, body: inputs.Signal) -> out.Accepted:
    """Send a signal to a workflow's run."""
    await run.signal(body.name, body.payload, id=body.id)
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/ask", {200: asking.Answered})
async def ask_run(request: Request, run: Run, body: inputs.Ask) -> asking.Answered:
    """Send a request to a workflow's run, and get its handler's reply."""
    async with request.app.state.shutdown.interrupts(request.scope):
        return await asking.answer(run, body.name, body.payload, body.id, body.timeout)


@operation("POST", "/runs/{id}/send", {200: out.Run})
async def send_transition(run: Run, body: inputs.Send) -> out.Run:
    """Ask a machine to take a transition."""
    sending = run.send(body.name, body.payload, wait=body.wait, queue=body.queue, id=body.id)
    return document(out.Run, await timeouts.answer(run, sending))


@operation("POST", "/runs/{id}/update", {200: out.Accepted})
async def update_data(run: Run, body: inputs.Update) -> out.Accepted:
    """Merge a delta into a machine's document."""
    await timeouts.answer(run, run.update(body.delta, bump=body.bump, wait=body.wait, id=body.id))
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/publish", {200: out.Accepted})
async def publish_data(run: Run, body: inputs.Publish) -> out.Accepted:
    """Store a version of a machine's document."""
    await timeouts.answer(run, run.publish(body.version, body.document))
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/complete", {202: out.Accepted})
async def complete_run(run: Run) -> out.Accepted:
    """End a machine as completed. It has no effect on a finished one."""
    await run.complete()
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/fail", {202: out.Accepted})
async def fail_run(run: Run, body: inputs.Fail) -> out.Accepted:
    """Fail a run, after its clean-up. It has no effect on a finished one."""
    await run.fail(body.reason)
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/cancel", {202: out.Accepted})
async def cancel_run(run: Run, body: inputs.Cancel) -> out.Accepted:
    """Cancel a run. It has no effect on a finished one."""
    await run.cancel(body.reason, force=body.force)
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/retry", {202: out.Accepted})
async def retry_run(run: Run, body: inputs.Retry) -> out.Accepted:
    """Reopen a failed run."""
    await run.retry(force=body.force)
    return out.Accepted(run.id)


@operation("POST", "/runs/{id}/wake", {202: out.Accepted})
async def wake_run(run: Run) -> out.Accepted:
    """End a run's current sleeps."""
    await run.wake()
    return out.Accepted(run.id)


@operation("POST", "/deliver", {202: out.Accepted})
async def deliver(runtime: Runtime, body: inputs.Delivery) -> out.Accepted:
    """Deliver a payload to the hook that holds a token."""
    return out.Accepted((await runtime.deliver(body.token, body.payload, id=body.id)).id)


@operation("GET", "/schedules", {200: list[out.Schedule]})
async def list_schedules(runtime: Runtime) -> list[out.Schedule]:
    """List the schedules."""
    return [out.schedule(each) for each in await runtime.schedules()]
