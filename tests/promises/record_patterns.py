"""Stores unfinished runs of every pattern: `python -m tests.promises.record_patterns NAME`.

Run it with a release's perdure on the path, on the oldest Python that the release supports, once for each
version of the scheduling rules. Each pattern gets a run that is stopped after no step, one after one step,
and so on. Fixtures that exist are never rewritten.
"""

import asyncio
import itertools
import logging
import sys
import tempfile
from pathlib import Path

from perdure import Runtime
from tests.promises import patterns as p
from tests.promises.record import Nameless, dump_sqlite, hide_frames, waits_on

RECORDED = Path(__file__).parent / "recorded"
SETTLE = 1.5
"""Seconds in which every run gets as far as it can."""


async def start(rt, name, steps):
    id, timeout = f"{name}@{steps}", 0.2 if name == "run_timeout" else None
    run = await rt.start(p.patterned.options(id=id, labels={"run": id}, timeout=timeout), name, id)
    if name.startswith("cancel"):
        await waits_on(run, "step endless")
        await run.cancel("no longer wanted")
    return run


async def record(path):
    steps = p.Steps(recording=True)
    live = Runtime(p.DEFINITIONS, store=path, resources=[steps], shutdown_grace=0)
    live._new_host = Nameless
    async with live as rt:
        names = [name for name in p.PATTERNS if name != "late_timeout"]
        for count in itertools.count():
            for name in names:
                await start(rt, name, count)
            await asyncio.sleep(SETTLE)
            if not (names := [name for name in names if f"{name}@{count}" in steps.stopped]):
                break
        await waits_on(await start(rt, "late_timeout", 0), "step endless")
        return dump_sqlite(path)


async def main(name):
    logging.disable(logging.ERROR)
    hide_frames()
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        script = await record(Path(folder, "patterns.db"))
    with (RECORDED / f"{name}.sql").open("x", encoding="utf-8") as file:
        file.write(script)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
