"""The commands that stay up until they are told to stop: `worker` and `serve`."""

import asyncio
import contextlib
import gc
import os
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from perdure import Invalid, Runtime
from perdure.console import terminal
from perdure.console.loading import load_client, load_worker
from perdure.console.options import AppOption, StoreOption
from perdure.core import checks
from perdure.execution.forking import keep_from_children
from perdure.tooling.lending import prepare_to_write

_DEFAULT_THRESHOLDS = gc.get_threshold()
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], Parameter(help="The least to log; `info` by default.")
]
Host = Annotated[str, Parameter(help="The address to listen on; 127.0.0.1 by default.")]
Token = Annotated[
    str | None,
    Parameter(env_var="PERDURE_TOKEN", help="What callers must show. Without it, one is made and printed."),
]
ReadOnlyToken = Annotated[
    str | None,
    Parameter(env_var="PERDURE_READ_ONLY_TOKEN", help="A second token, for those who should only look."),
]


def worker(
    target: str,
    /,
    *,
    store: StoreOption = None,
    log_level: LogLevel = "info",
    port: int | None = None,
    host: Host = "127.0.0.1",
    token: Token = None,
) -> None:
    """Run workflows and machines until SIGTERM or Ctrl-C.

    Args:
        target: `MODULE:NAME` of a Runtime, or of a list of workflows and machines.
        port: Serve /healthz and /metrics there; 0 takes any that is free.
    """
    runtime = load_worker(target, store)
    terminal.log_to_stderr(log_level)
    _tune_collector()
    ready = f"worker ready: {target}, process {os.getpid()}"

    async def work(stop: asyncio.Event) -> None:
        terminal.say(ready)
        await stop.wait()

    if port is None:
        return asyncio.run(_while_open(runtime, work))
    try:
        from perdure.console.web.monitoring import worker_app
    except ModuleNotFoundError:
        raise Invalid(checks.missing_extra("--port", "web")) from None
    secret = secrets.token_hex(16) if token is None else token

    async def announce(address: str) -> None:
        terminal.say(ready)
        terminal.say(f"serving {address}healthz and {address}metrics")
        if token is None:
            terminal.say(f"token: {secret}")

    _serve(runtime, worker_app(runtime, secret), host, port, announce)


def _tune_collector() -> None:
    """The library leaves the garbage collector alone, but this command owns its process.

    Runs in flight are many objects that live a while and form no cycles, so collecting often gains nothing.
    """
    if gc.get_threshold() == _DEFAULT_THRESHOLDS:  # else the application has chosen its own
        gc.set_threshold(20_000, *_DEFAULT_THRESHOLDS[1:])


def serve(
    target: str | None = None,
    /,
    *,
    host: Host = "127.0.0.1",
    port: int = 8420,
    token: Token = None,
    read_only_token: ReadOnlyToken = None,
    read_only: bool = False,
    store: StoreOption = None,
    app: AppOption = None,
    log_level: LogLevel = "info",
) -> None:
    """Serve the dashboard, the HTTP API and webhooks.

    Args:
        target: `MODULE:NAME`, to be a worker as well.
        port: 8420 by default; 0 takes any that is free.
        read_only: Refuse every request that writes, webhooks too.
    """
    try:
        from perdure.console.web import create_app
    except ModuleNotFoundError:
        raise Invalid(checks.missing_extra("serve", "web")) from None
    runtime = load_worker(target, store) if target else load_client(store, app, create=not read_only)
    terminal.log_to_stderr(log_level)
    secret = secrets.token_hex(16) if token is None else token

    async def announce(address: str) -> None:
        if not target and not read_only:
            await prepare_to_write(runtime, may_found=True)
        terminal.say(f"dashboard: {address}" + (f"?token={secret}" if token is None else ""))
        if token is None:
            terminal.say(f"token: {secret}")

    served = create_app(runtime, token=secret, read_only_token=read_only_token, read_only=read_only)
    _serve(runtime, served, host, port, announce)


def _serve(
    runtime: Runtime, app: Any, host: str, port: int, announce: Callable[[str], Awaitable[None]]
) -> None:
    """Serves the ASGI `app` while the runtime is open. `announce` is given the address just before."""
    try:
        from perdure.console.web.server import Server, listen
    except ModuleNotFoundError:
        raise Invalid(checks.missing_extra("serving HTTP", "web")) from None
    server = Server(app)

    async def main(listener: socket.socket) -> None:
        serving: asyncio.Task[None] | None = None

        async def work(stop: asyncio.Event) -> None:
            nonlocal serving
            await announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
            serving = asyncio.create_task(server.serve([listener]))
            serving.add_done_callback(lambda _: stop.set())
            await stop.wait()
            server.should_exit = True

        await _while_open(runtime, work)
        # The runtime stops first, since that ends the streams and waits that hold connections open.
        if serving is not None:
            await serving

    with listen(host, port) as listener:
        asyncio.run(main(listener))


async def _while_open(runtime: Runtime, work: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """`work` is given the signal to stop. If that comes while the store is being opened, it never runs."""
    stop = _stop_signal()
    async with contextlib.AsyncExitStack() as stack:
        opening = asyncio.create_task(stack.enter_async_context(runtime))
        asyncio.create_task(stop.wait()).add_done_callback(lambda _: opening.cancel())
        await asyncio.wait([opening])
        if not opening.cancelled():
            opening.result()
            await work(stop)


def _stop_signal() -> asyncio.Event:
    """Is set by SIGTERM or Ctrl-C. Ctrl-C after that ends the process at once, which loses nothing."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # Wrappers such as `timeout` send it twice, to the process and to its group.
        signal.signal(signal.SIGTERM, ignore)
        loop.call_soon_threadsafe(stop.set)

    def ignore(*_: object) -> None:
        """Unlike `SIG_IGN`, a function is not passed on to the programs that steps run."""

    keep_from_children(handle, ignore)
    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    return stop
