"""What all of the dashboard's forms share: reading their fields, locking, and telling the outcome."""

import asyncio
import functools
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure import Invalid, WrongState
from perdure.console.web import bodies, pages, paths, wire

Form: TypeAlias = dict[str, str]

_ON_THE_PAGE = {
    "use retry(force=True), or --force on the command line": "tick Force",
    "with queue=True": "tick Queue",
}
"""Refusals name arguments, which are checkboxes here."""


class Done(Struct):
    message: str
    page: str
    """Where its effect can be seen, below the prefix."""
    visit: bool = False
    """Whether to go there from the page that the form was opened on."""
    details: str = ""
    """What must be read before the form is closed."""


def run_path(id: str) -> str:
    return f"/runs/{paths.to_segment(id)}"


def render(request: Request, template: str, values: Mapping[str, object]) -> Response:
    """`once` becomes the id of the message or the run, so a form that is sent twice has one effect."""
    return pages.render(request, template, {"once": secrets.token_hex(12), **values})


def submission(act: Callable[[Request, Form], Awaitable[Done]]) -> Callable[[Request], Awaitable[Response]]:
    @functools.wraps(act)
    async def endpoint(request: Request) -> Response:
        async with bodies.read_form(request) as form:
            try:
                done = await act(request, form)
            except WrongState as refusal:
                raise type(refusal)(in_page_words(str(refusal))) from None
        done.page = paths.prefix(request) + done.page
        if wire.wants_json(request):
            return wire.json_response(done)
        if done.details:
            return pages.render(request, "done.html", {"done": done})
        return RedirectResponse(done.page, 303)

    return endpoint


def in_page_words(message: str) -> str:
    for argument, checkbox in _ON_THE_PAGE.items():
        message = message.replace(argument, checkbox)
    return message


def lock(request: Request, *subject: str) -> asyncio.Lock:
    """Held from the check of what the operator saw until the action is durable."""
    held: asyncio.Lock = request.app.state.form_locks.setdefault(subject, asyncio.Lock())
    return held


def json_field(form: Form, name: str, title: str) -> Any:
    return bodies.parse_limited(form.get(name, "").strip().encode() or b"null", title)


def whole_field(form: Form, name: str) -> int | None:
    if not (text := form.get(name, "").strip()):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise Invalid(f"{name} must be a whole number, not {text!r}")
    return int(text)


def choice(given: str, known: Mapping[str, object]) -> str:
    if given not in known:
        raise Invalid(f"the action must be one of {', '.join(known)}; got {given!r}")
    return given
