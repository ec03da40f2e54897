"""The runtime of a command that runs nothing. Borrowing an application's leaves no trace in the store."""

import contextlib
import json
import sys
from typing import Any

from perdure import Invalid, Runtime
from perdure.console.loading import import_target, load_runtime
from perdure.encrypted import announce_key, check_keys
from perdure.storage import store_for


def import_app(app: str) -> None:
    """What it prints must not get into a command's JSON."""
    with contextlib.redirect_stdout(sys.stderr):
        import_target(app)


def client(store: str | None, app: str | None, *, create: bool) -> Runtime:
    """To be opened with `async with`, and given to `prepare_to_write` before it steers a run."""
    if app:
        import_app(app)
        runtime = load_runtime(app, store, create=create)
    else:
        runtime = Runtime(store=store_for(store, create=create))

    async def prepare(node: Any) -> None:
        try:
            await check_keys(node)
        except Invalid as error:
            raise Invalid(f"{error}, to a Runtime that you name with --app MODULE:NAME") from None

    # The code at hand may not be deployed. Were it announced, starts by name would take its versions.
    runtime._worker, runtime._prepare = False, prepare  # type: ignore[method-assign]
    return runtime


async def prepare_to_write(runtime: Runtime, *, may_found: bool = False) -> None:
    """Refuses a key that is new to the store, since every process that lacks it would be locked out.

    With `may_found`, a store that has no runs takes any key.
    """
    node = runtime._running()
    if not node.codec.key_ids:
        return
    key = node.codec.key_ids[0]
    known = key in json.loads(bytes((await check_keys(node)).value))
    if not known and (not may_found or [info async for info in runtime.runs(limit=1)]):
        raise Invalid(
            f"--app encrypts with key {key}, which no worker has written to this store with; "
            "check that the store and the app belong together, or deploy the key to a worker first"
        )
    await announce_key(node)
