"""The HTTP API, webhooks and dashboard, as one ASGI application. It needs the extra `web`."""

from perdure.core import checks

try:
    from perdure.console.web.app import create_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(checks.missing_extra(__name__, "web"), name=error.name) from error

__all__ = ["create_app"]
