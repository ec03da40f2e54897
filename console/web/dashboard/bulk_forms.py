"""Actions on all the runs that match the list's filters, each with a count to confirm."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from perdure import Invalid, Selection, Status, WrongState
from perdure.client.bulk import BulkResult
from perdure.console.notation import parse_instant
from perdure.console.web import wire
from perdure.console.web.dashboard import forms
from perdure.console.web.dashboard.forms import Done, Form
from perdure.console.web.dashboard.list_page import Search

_REASONS_SHOWN = 20
_FINISHED = [status for status in Status if status.finished]
_UNFINISHED = [status for status in Status if not status.finished]
_STATUSES = {
    "retry": [Status.FAILED],
    "cancel": _UNFINISHED,
    "pause": _UNFINISHED,
    "resume": _UNFINISHED,
    "signal": _UNFINISHED,
    "delete": _FINISHED,
}
"""Those that each action applies to."""


async def _filters(request: Request, do: str, moment: datetime) -> dict[str, Any]:
    """Without the runs that have begun since `moment`, or for an action on finished ones, have ended."""
    search = wire.query(request, Search)
    filters = await search.filters(wire.runtime_of(request))
    if not (filters or search.status):
        raise Invalid("set a filter first, or this would take every run")
    statuses = [each for each in _STATUSES[forms.choice(do, _STATUSES)] if search.status in ("", each)]
    if not statuses:
        raise WrongState(f"{do} does not apply to runs that are {search.status}")
    bound = "finished_until" if statuses[0].finished else "until"
    return filters | {"status": statuses, bound: min(moment, filters.get(bound, moment))}


async def show(request: Request) -> Response:
    do, moment = request.query_params.get("do", ""), datetime.now(UTC)
    filters = await _filters(request, do, moment)
    given = request.query_params.multi_items()
    values = {
        "do": do,
        "moment": moment.isoformat(),
        "count": await wire.runtime_of(request).select(**filters).count(),
        "statuses": filters["status"],
        "given": [pair for pair in given if pair[1] and pair[0] not in ("do", "status", "order", "after")],
    }
    return forms.render(request, "bulk_form.html", values)


@forms.submission
async def submit(request: Request, form: Form) -> Done:
    do, confirmed = request.query_params.get("do", ""), forms.whole_field(form, "count") or 0
    moment = parse_instant(form.get("moment", ""), "the form's moment")
    selection = wire.runtime_of(request).select(**await _filters(request, do, moment))
    async with forms.lock(request, "bulk", request.url.query):
        if (count := await selection.count()) > confirmed:
            raise WrongState(f"Nothing was done: {count:,} runs match now, and you confirmed {confirmed:,}.")
        result = await _perform(selection, do, form)
    reasons = [forms.in_page_words(each) for each in list(result.reasons.values())[:_REASONS_SHOWN]]
    if result.refused > len(reasons):
        reasons.append(f"and {result.refused - len(reasons):,} more")
    return Done(f"{result.done:,} done, {result.refused:,} refused.", "/", details="\n".join(reasons))


async def _perform(selection: Selection, do: str, form: Form) -> BulkResult:
    match do:
        case "retry":
            return await selection.retry(force="force" in form)
        case "cancel":
            return await selection.cancel(form.get("reason"), force="force" in form)
        case "signal":
            payload = forms.json_field(form, "payload", "the payload")
            return await selection.signal(form.get("name", "").strip(), payload, id=form.get("once"))
        case "pause":
            return await selection.pause()
        case "resume":
            return await selection.resume()
        case _:
            return await selection.delete()
