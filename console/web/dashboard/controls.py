"""The page of schedules, and the forms that steer a schedule, a workflow, a step or a limit by its name."""

from typing import Any, Literal
from urllib.parse import urlencode

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from perdure import NotFound, Runtime, Schedule, WrongState
from perdure.console.notation import parse_instant
from perdure.console.spelling import unless_known
from perdure.console.web import pages, wire
from perdure.console.web.dashboard import forms
from perdure.console.web.dashboard.forms import Done, Form
from perdure.tooling import inspection


class _Query(Struct):
    do: Literal["pause", "resume", "trigger", "backfill", "resize"]
    kind: Literal["schedule", "workflow", "step", "limit"]
    name: str = ""
    """Without it, the form asks for one."""

    def __post_init__(self) -> None:
        only_for = {"trigger": "schedule", "backfill": "schedule", "resize": "limit"}.get(self.do)
        if self.kind != (only_for or self.kind) or (self.kind == "limit" and not only_for):
            raise ValueError(f"{self.do} does not apply to a {self.kind}")


async def show_schedules(request: Request) -> Response:
    values = {"schedules": await wire.runtime_of(request).schedules()}
    return await pages.render_live(request, "schedules.html", values, values)


async def show(request: Request) -> Response:
    query = wire.query(request, _Query)
    schedule = await _schedule(wire.runtime_of(request), query.name) if query.kind == "schedule" else None
    return forms.render(request, "control_form.html", {"query": query, "schedule": schedule})


async def _schedule(runtime: Runtime, name: str) -> Schedule:
    for each in await runtime.schedules():
        if each.name == name:
            return each
    raise NotFound(f"there is no schedule {name!r}")


@forms.submission
async def submit(request: Request, form: Form) -> Done:
    runtime, query = wire.runtime_of(request), wire.query(request, _Query)
    name = query.name or form.get("name", "").strip()
    page = "/schedules" if query.kind == "schedule" else "/overview"
    match query.do:
        case "pause" | "resume":
            subject: dict[str, Any] = {query.kind: name}
            await (runtime.pause if query.do == "pause" else runtime.resume)(**subject)
            done = Done(f"The {query.kind} {name!r} is {query.do}d.", page)
            if (query.do, query.kind) == ("pause", "step"):
                called = await inspection.recent_steps(runtime)
                done.details = unless_known(name, called, "No run has called it lately.", " Did you mean")
            return done
        case "resize":
            size = forms.whole_field(form, "size")
            lines, more = await inspection.lines(runtime)
            await runtime.set_limit(name, size)
            done = Done(f"The size of {name!r} is {'as in the code' if size is None else size}.", page)
            if not (query.name or more):
                in_use = [each.name for each in lines if each.size]
                done.details = unless_known(name, in_use, "No run is using it now.", " Did you mean")
            return done
        case "trigger":
            async with forms.lock(request, "schedule", name):
                if ((await _schedule(runtime, name)).last_run or "") != form.get("last_run", ""):
                    raise WrongState("Nothing was done: it has started a run since this form was opened.")
                return Done("Started.", forms.run_path((await runtime.trigger(name)).id), visit=True)
        case "backfill":
            start, end = (parse_instant(form.get(each, ""), f"the {each}") for each in ("start", "end"))
            started = await runtime.backfill(name, start, end)
            runs = "/?" + urlencode({"label": f"schedule={name}"})
            return Done(f"Started {len(started):,} run{'s' * (len(started) != 1)}.", runs)
