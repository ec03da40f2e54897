"""A workload's own process: `python -m benchmarks.harness.child MODULE:FUNCTION JSON`.

The peers run under it too, so it imports only the standard library.
"""

import asyncio
import json
import pkgutil
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MARK = "figures: "

Figures = dict[str, float]
Workload = Callable[..., Awaitable[Figures] | Figures]


class Failed(Exception):
    """A workload gave a wrong result, or did not finish."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise Failed(f"{what}: expected {wanted!r:.100}, found {found!r:.100}")


def speed(steps: int, began: float) -> Figures:
    seconds = time.perf_counter() - began
    return {"rate": steps / seconds, "ms": seconds / steps * 1000}


def command(
    workload: Workload | str, arguments: dict[str, object], python: str = sys.executable
) -> list[str]:
    name = workload if isinstance(workload, str) else f"{workload.__module__}:{workload.__name__}"
    return [python, "-m", "benchmarks.harness.child", name, json.dumps(arguments)]


if __name__ == "__main__":
    figures = pkgutil.resolve_name(sys.argv[1])(**json.loads(sys.argv[2]))
    if asyncio.iscoroutine(figures):
        figures = asyncio.run(figures)
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)
