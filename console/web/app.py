"""The application: every request passes the guard, and every error becomes an answer."""

import weakref
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure import Error, Invalid, Runtime
from perdure.console.web import api, bodies, dashboard, monitoring, openapi, pages, paths, webhooks, wire
from perdure.console.web.guard import Guard
from perdure.console.web.masking import masking
from perdure.console.web.shutdown import Shutdown
from perdure.console.web.uploads import Uploads

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": pages.POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SIGN_IN_BYTES = 4096


def create_app(
    runtime: Runtime, *, token: str, read_only_token: str | None = None, read_only: bool = False
) -> Starlette:
    """The HTTP API, webhooks and dashboard of a runtime, which the caller starts on the server's loop.

    It may be mounted under any prefix. Every route but `/healthz` and the webhooks' needs the `token`.
    `read_only_token` lets its holder only look. With `read_only` nobody can write, not even a webhook.
    Those who only look get no export, and see no token that perdure has made for a hook.

    Raises `Invalid` for a token that is not 1 to 512 ASCII characters with no spaces, and for two equal ones.
    """
    if not isinstance(runtime, Runtime):
        raise Invalid(f"create_app takes a Runtime, not a {type(runtime).__name__}")
    guard = Guard(token, read_only_token, read_only=read_only)
    app = Starlette(
        routes=[*api.routes(), openapi.ROUTE, webhooks.ROUTE, *monitoring.ROUTES, *dashboard.ROUTES],
        middleware=[Middleware(_Gate, guard)],
        exception_handlers={Error: _explain, HTTPException: _explain, ClientDisconnect: _gone},
    )
    app.router.redirect_slashes = False
    app.state.form_locks = weakref.WeakValueDictionary()
    pages.compile_templates()
    app.state.runtime, app.state.guard, app.state.shutdown = runtime, guard, Shutdown()
    app.state.health = monitoring.Health(runtime)
    # Apart, so that whoever holds one webhook's secret cannot take the memory of the token's holders.
    app.state.uploads, app.state.webhook_uploads = Uploads(), Uploads()
    return app


class _Gate:
    """Stands before the router, so that a new route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope = paths.routable(scope)
        request = Request(scope, receive)
        try:
            answer = await self._admit(request)
        except Error as error:
            answer = await _explain(request, error)
        except ClientDisconnect:
            return
        if getattr(request.state, "may_write", None) is False:
            send = masking(send, wire.runtime_of(request))
        await (answer or self._app)(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> Response | None:
        """`None` lets the request through."""
        if paths.route_path(request) == "/healthz":
            return None
        if _area(request) == "webhooks":
            self._guard.check_webhook()
            return None
        wire.check_query(request)
        if _area(request) == "metrics":
            self._guard.check_api(request)
            return None
        if _area(request) == "api":
            request.state.may_write = self._guard.check_api(request)
            return None
        query = request.query_params
        rest = urlencode([pair for pair in query.multi_items() if pair[0] not in ("token", "sign-in")])
        if "token" in query and request.method == "GET":
            return self._guard.sign_in(request, query["token"], rest)
        if "sign-in" in query and request.method == "POST":
            async with bodies.read_form(request, _SIGN_IN_BYTES) as form:
                return self._guard.sign_in(request, form.get("token", ""), rest)
        if "sign-out" in query and request.method == "POST":
            return self._guard.sign_out(request)
        request.state.may_write = self._guard.check_page(request)
        return None


def _area(request: Request) -> str:
    return paths.route_path(request).removeprefix("/").partition("/")[0]


async def _explain(request: Request, error: Exception) -> Response:
    assert isinstance(error, Error | HTTPException)
    problem, status, headers = wire.problem_of(error)
    if _area(request) in ("api", "metrics", "webhooks") or wire.wants_json(request):
        return wire.json_response(problem, status, headers)
    template = "sign_in.html" if status == 401 else "problem.html"
    return pages.render(request, template, {"problem": problem}, status, headers)


async def _gone(request: Request, error: Exception) -> Response:
    return Response(status_code=400)
