"""Between HTTP and values: paths, queries, bodies, entity tags, and the status of each error."""

import typing
from typing import TypeVar
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from perdure import (
    Duplicate,
    Error,
    Invalid,
    NotFound,
    NotStarted,
    Runtime,
    Throttled,
    Timeout,
    Unavailable,
    Unsupported,
    WrongState,
)
from perdure.console.documents import Problem
from perdure.console.notation import parse_json
from perdure.core.checks import MAX_VALUE_BYTES, printable

S = TypeVar("S", bound=msgspec.Struct)


class TooLarge(Invalid):
    code = "too_large"


class Unauthorized(Error):
    code = "unauthorized"


class CrossSite(Error):
    code = "cross_site"


_STATUSES: dict[type, int] = {
    Invalid: 400,
    Unsupported: 400,
    Unauthorized: 401,
    CrossSite: 403,
    NotFound: 404,
    Duplicate: 409,
    WrongState: 409,
    TooLarge: 413,
    Throttled: 429,
    Unavailable: 503,
    NotStarted: 503,
    Timeout: 504,
    Error: 500,
}


def problem_of(error: Error | HTTPException) -> tuple[Problem, int, dict[str, str]]:
    """The body, status and headers that tell of an error."""
    if isinstance(error, HTTPException):
        code = error.detail.lower().replace(" ", "_")
        problem = Problem(code, f"{error.detail.lower()}; /api/openapi.json lists the routes")
        return problem, error.status_code, dict(error.headers or {})
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    return Problem(error.code, printable(str(error))), status, headers


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def runtime_of(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def routable(scope: Scope) -> Scope:
    """The scope, whose path has `/` and `%` still escaped in each segment, so that an id may hold them."""
    raw = (scope.get("raw_path") or b"").decode("utf-8", "replace")
    segments = map(unquote, raw.split("/")) if unquote(raw) == scope["path"] else scope["path"].split("/")
    path = "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)
    return {**scope, "path": path, "root_path": scope.get("root_path", "").replace("%", "%25")}


def to_segment(text: str) -> str:
    """Browsers resolve `.` and `..` however they are escaped. A NUL, which no id holds, keeps them."""
    return quote(text + "\0" * (text in (".", "..")), safe="")


def segment(request: Request, name: str) -> str:
    text = unquote(request.path_params[name])
    return text[:-1] if text in (".\0", "..\0") else text


def route_path(scope: Scope) -> str:
    """The path below wherever the application is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path


def prefix(request: Request) -> str:
    """Spelled as a browser spells it, or the browser would not send the cookie that has this path."""
    return quote(request.scope["root_path"].rstrip("/"), safe="/%:@!$&'()*+,=")


def query(request: Request, kind: type[S]) -> S:
    given = request.query_params
    lists = {each.name for each in msgspec.structs.fields(kind) if typing.get_origin(each.type) is list}
    values: dict[str, object] = {}
    for name in given:
        if name not in lists and len(given.getlist(name)) > 1:
            raise Invalid(f"the query gives {name!r} more than once")
        values[name] = given.getlist(name) if name in lists else given[name]
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"the query is wrong: {error}") from None


async def content(request: Request, limit: int = MAX_VALUE_BYTES) -> bytes:
    refusal = TooLarge(f"the body has more than {limit:,} bytes; keep it elsewhere and pass a reference")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise refusal
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise refusal
    return bytes(data)


async def body(request: Request, kind: type[S]) -> S:
    """An empty body is an empty object."""
    value = parse_json(await content(request) or b"{}", "the body")
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"the body is wrong: {error}") from None


def unchanged(request: Request, etag: str) -> Response | None:
    """The answer for a caller who has this version already."""
    held = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    return Response(status_code=304, headers={"ETag": etag}) if held & {etag, "*"} else None


async def form(request: Request, limit: int = MAX_VALUE_BYTES) -> dict[str, str]:
    return dict(parse_qsl((await content(request, limit)).decode("latin-1")))
