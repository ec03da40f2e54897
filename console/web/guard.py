"""Who may come in: a caller with a token, or a browser that has shown one and is on one of our pages.

Who may only read is refused by the request's method, so no route that writes has to ask.
"""

import hmac
import re
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure import Invalid
from perdure.console.web import paths, wire

COOKIE = "perdure-"
"""How the name of every sign-in cookie begins."""
_READING_METHODS = "GET", "HEAD"


class Guard:
    def __init__(self, token: str, read_only_token: str | None, *, read_only: bool) -> None:
        self.read_only = read_only
        self._tokens = {_checked(token, "token"): not read_only}
        """Each with whether it may write."""
        if read_only_token is not None:
            if _checked(read_only_token, "the read-only token") == token:
                raise Invalid("the read-only token must differ from the token")
            self._tokens[read_only_token] = False
        self._passes = {_pass(each): writes for each, writes in self._tokens.items()}
        # One name, so that a sign-in replaces the last. It tells a reader nothing about the other token.
        self._cookie = COOKIE + _pass(read_only_token or token)[:8]

    def has_token(self, request: Request) -> bool:
        return self._bearer(request) is not None

    def _bearer(self, request: Request) -> bool | None:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        return _look_up(credentials.strip(), self._tokens) if scheme.lower() == "bearer" else None

    def check_api(self, request: Request) -> bool:
        """Returns whether the caller may write. No site can make a browser send the header."""
        if (writes := self._bearer(request)) is None:
            raise wire.Unauthorized("the token is missing or wrong; send `Authorization: Bearer TOKEN`")
        self._check_method(request, writes)
        return writes

    def check_page(self, request: Request) -> bool:
        """Returns whether the caller may write."""
        if (writes := self._bearer(request)) is None:
            if (writes := _look_up(request.cookies.get(self._cookie, ""), self._passes)) is None:
                raise wire.Unauthorized("Enter the token that the server was started with.")
            _check_origin(request)
        self._check_method(request, writes)
        return writes

    def check_webhook(self) -> None:
        """A webhook writes whatever its method is."""
        if self.read_only:
            raise wire.ReadOnly("this server is read-only, so it takes no webhooks")

    def _check_method(self, request: Request, writes: bool) -> None:
        if not writes and request.method not in _READING_METHODS:
            what = "server" if self.read_only else "token"
            raise wire.ReadOnly(f"this {what} is read-only, so nothing was changed")

    def sign_in(self, request: Request, token: str, query: str) -> Response:
        """Sets the cookie, and sends the browser to the same page without the token in its address."""
        if _look_up(token := token.strip(), self._tokens) is None:
            raise wire.Unauthorized("That is not the token.")
        if paths.route_path(request) in ("", "/"):
            # A proxy gives "/ops" and "/ops/" the same path, and from the first "./" would lead to "/".
            page = f"{paths.prefix(request)}/"
        else:  # relative, so that it can lead to no other site
            page = "./" + paths.to_segment(unquote(request.scope["path"].rpartition("/")[2]))
        response = RedirectResponse(page + (f"?{query}" if query else ""), 303)
        response.set_cookie(
            self._cookie,
            _pass(token),
            path=paths.prefix(request) or "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )
        return response

    def sign_out(self, request: Request) -> Response:
        _check_origin(request)
        response = RedirectResponse(f"{paths.prefix(request)}/", 303)
        response.delete_cookie(self._cookie, path=paths.prefix(request) or "/")
        return response


def _checked(token: str, what: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,512}", token):
        raise Invalid(f"{what} must be 1 to 512 ASCII characters with no spaces; try secrets.token_hex()")
    return token


def _pass(token: str) -> str:
    """Cookies go to every port of a host, so this one is not the token, and does not open the API."""
    return hmac.new(token.encode(), b"dashboard", "sha256").hexdigest()


def _look_up(given: str, secrets: dict[str, bool]) -> bool | None:
    return next((writes for secret, writes in secrets.items() if _same(given, secret)), None)


def _check_origin(request: Request) -> None:
    if request.method not in _READING_METHODS and not _from_own_page(request):
        raise wire.CrossSite("this request did not come from the dashboard's own pages, so it was ignored")


def _same(given: str, secret: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, secret)


def _from_own_page(request: Request) -> bool:
    """Pages cannot forge these headers. Browsers send the first only over HTTPS and to loopback."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    # A proxy that rewrites `Host` gives the browser's in `X-Forwarded-Host`, first in the list.
    hosts = request.headers.get("host"), request.headers.get("x-forwarded-host", "").partition(",")[0]
    origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts if host]
    return request.headers.get("origin") in origins
