"""Finds the application that a command names as `MODULE:NAME`."""

import importlib
import os
import sys

from perdure import BlockingRuntime, Invalid, Runtime
from perdure.startable import Startable
from perdure.storage import Store, store_for


def load_runtime(target: str, store: str | None, *, create: bool = True) -> Runtime:
    """The `Runtime` at `MODULE:NAME`, or one for the definitions there. `store` replaces its own.

    Without `create`, opening a store that does not exist raises `NotFound`.
    """
    found = import_target(target)
    if isinstance(found, BlockingRuntime):
        found = found._behind
    if isinstance(found, Runtime):
        if found._entered:
            raise Invalid(
                f"{target} is open already, since its module opens it; "
                "name a Runtime that is not, in a module that opens none"
            )
        if store is not None:
            found._store = store_for(store, create=create)
        elif not create and not isinstance(found._location, Store):
            found._store = store_for(found._location, create=False)
        return found
    definitions = [found] if isinstance(found, Startable) else found
    if not isinstance(definitions, list | tuple) or not definitions:
        what = "empty" if isinstance(definitions, list | tuple) else f"a {type(found).__name__}"
        raise Invalid(f"{target} is {what}; name a Runtime, or a list of workflows and machines")
    return Runtime(definitions, store=store_for(store, create=create))


def import_target(target: str) -> object:
    module, _, name = target.strip().rpartition(":")
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not name.isidentifier() or not all(module.split(".")):
        raise Invalid(f"expected MODULE:NAME, such as shop:runtime; got {target!r}")
    # An installed command has its own folder on the path, and not the current one.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports, which its traceback shows best
        raise Invalid(f"there is no module {module!r}; run this from the folder that holds it") from None
    try:
        return getattr(loaded, name)
    except AttributeError:
        raise Invalid(f"module {module!r} has no {name!r}; name its Runtime or list of definitions") from None
