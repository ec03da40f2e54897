"""The HTTP API, webhooks and dashboard, as one ASGI application. It needs the extra `web`."""

from perdure.console.web.app import create_app

__all__ = ["create_app"]
