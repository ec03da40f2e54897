"""The web application on a loopback port of its own, for tests that need a real connection."""

import asyncio
import contextlib

from perdure.console.web.server import Server, listen

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@contextlib.asynccontextmanager
async def served(app):
    """Yields its URL."""
    server = Server(app)
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
