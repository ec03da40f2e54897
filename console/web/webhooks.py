"""The one route that is open without the token: the secret in its path is the permission."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from perdure import Unavailable, WebRequest
from perdure.console.web import wire
from perdure.console.web.guard import COOKIE

MAX_BODY_BYTES = 10 * 1024 * 1024
"""A body is stored as base64, and must then fit in one value with its headers."""
METHODS = "GET", "POST", "PUT", "PATCH", "DELETE"


async def _receive(request: Request) -> Response:
    body = await wire.content(request, MAX_BODY_BYTES)
    payload = WebRequest(request.method, _headers(request), dict(request.query_params), body)
    try:
        # A `WebRequest` is looked up among the tokens of webhooks alone, so it never reaches a plain hook.
        await wire.runtime_of(request).deliver(
            wire.segment(request, "token"), payload, id=request.headers.get("idempotency-key") or None
        )
    except Unavailable as error:  # its message has the store's address, and anyone may be asking
        raise Unavailable("the store was not reached; send the request again") from error
    return Response(status_code=202)


def _headers(request: Request) -> dict[str, str]:
    """Without the console's own credentials, which would otherwise end up in the run's log."""
    headers = {name: ", ".join(request.headers.getlist(name)) for name in request.headers}
    if request.app.state.guard.has_token(request):
        del headers["authorization"]
    cookies = [each.strip() for each in headers.pop("cookie", "").split(";")]
    if others := [each for each in cookies if each and not each.startswith(COOKIE)]:
        headers["cookie"] = "; ".join(others)
    return headers


ROUTE = Route("/webhooks/{token}", _receive, methods=METHODS)
# Starlette adds HEAD to GET, and a link checker's would then be taken for the request.
ROUTE.methods = set(METHODS)
