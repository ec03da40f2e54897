"""Renders the templates. Everything that they are given is escaped, and the policy forbids inline code."""

import base64
import contextlib
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from perdure.console import timeline
from perdure.console.abridging import abridge
from perdure.console.web import paths, wire

_STATIC = files("perdure.console.web") / "static"
_STYLE = (_STATIC / "style.css").read_text("utf-8")
_SCRIPTS = "idiomorph.min.js", "times.js", "live.js", "dialog.js", "filters.js", "place.js"
_SCRIPT = "\n".join((_STATIC / name).read_text("utf-8") for name in _SCRIPTS)
_TIMED_REASON = re.compile(
    r"(sleep until |timeout at |its start, at |attempt \d+ of step .*, at )([-0-9]{10}T[:0-9]{8}\+00:00)"
)
_ONE_LINE = 80
VALUE_WIDTH = 4000
"""The most characters of one value that a page shows."""


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# Both are part of each page, so the sign-in page needs no route that is open.
POLICY = (
    f"default-src 'none'; style-src {_hash(_STYLE)}; script-src {_hash(_SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def pretty(value: object) -> str:
    value = abridge(value, VALUE_WIDTH)
    if len(line := json.dumps(value, ensure_ascii=False)) <= _ONE_LINE:
        return line
    parts, size = [], 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        parts.append(part)
        if (size := size + len(part)) > VALUE_WIDTH:
            return "".join(parts)[:VALUE_WIDTH] + "…\n\nThe command line and the API give all of it."
    return "".join(parts)


def _utc(at: datetime) -> str:
    return at.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _reason(text: str) -> tuple[str, datetime | None]:
    """A line of `waiting_on`, and the time that it ends with. A time within a user's name is only text."""
    if found := _TIMED_REASON.fullmatch(text):
        with contextlib.suppress(ValueError):
            return found[1], datetime.fromisoformat(found[2])
    return text, None


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("perdure.console.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(style=_STYLE, script=_SCRIPT)
_TEMPLATES.filters.update(
    clip=timeline.clip,
    duration=timeline.duration,
    exactly=timeline.exactly,
    gist=timeline.gist,
    number="{:,}".format,
    pretty=pretty,
    reason=_reason,
    rhythm=timeline.rhythm,
    seconds=lambda number: timedelta(seconds=number),
    segment=paths.to_segment,
    utc=_utc,
)


def compile_templates() -> None:
    """So that no request holds up the event loop for it."""
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


def render(
    request: Request,
    template: str,
    values: Mapping[str, object],
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    query = [pair for pair in request.query_params.multi_items() if pair[1]]

    def link(**changes: object) -> str:
        """This page, with some of its query changed. `None` removes a parameter, and a list repeats it."""
        kept = [pair for pair in query if pair[0] not in changes]
        return "?" + urlencode(kept + [pair for pair in changes.items() if pair[1] is not None], doseq=True)

    page = _TEMPLATES.get_template(template).render(
        values, root=paths.prefix(request), link=link, may_write=getattr(request.state, "may_write", None)
    )
    return HTMLResponse(page, status, headers)


async def render_live(
    request: Request,
    template: str,
    basis: object,
    values: Mapping[str, object],
    gather: Callable[[], Awaitable[Mapping[str, object]]] | None = None,
) -> Response:
    """Open pages ask every second. While `basis` is the same, nothing is gathered or rendered."""
    # It is short, so that `masking` does not take it for a token.
    digest = hashlib.blake2b(ascii((basis, request.state.may_write)).encode(), digest_size=8)
    etag = f'"{digest.hexdigest()}"'
    if unchanged := wire.unchanged(request, etag):
        return unchanged
    values = {**values, **(await gather() if gather else {}), "etag": etag}
    return render(request, template, values, headers={"ETag": etag})
