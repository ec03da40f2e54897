"""uvicorn, as `perdure serve` runs it."""

import contextlib
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from perdure import Invalid


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # An access log would hold the tokens of webhooks.
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """The command handles signals, since the runtime must hear of them too."""
        return contextlib.nullcontext()


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise Invalid(f"--port must be from 0 to 65535, not {port}")
    if not host:
        raise Invalid("--host must not be empty; 0.0.0.0 means every address")
    try:
        host.encode("idna")  # or the socket raises a TypeError, and stays open
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such address"
        raise Invalid(f"cannot listen on {host}:{port} ({reason}); choose another --host or --port") from None
    # Connections inherit it. Without it, a small answer can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
