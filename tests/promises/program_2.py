"""What the fixtures of format 2 hold beside `program.py`'s runs. What they use of it must never change."""

import asyncio
import contextlib
import functools
import os
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import aiosqlite
from pydantic import BaseModel

from perdure import (
    Ask,
    Limit,
    Permanent,
    Rate,
    Retry,
    WaitTimeout,
    current,
    emit,
    handle,
    heartbeat,
    new_uuid,
    receive,
    resource,
    rng,
    run_id,
    set_attributes,
    step,
    workflow,
)
from perdure.plugins import circuit_breaker
from perdure.sql import transactional
from tests.promises import program as p

LARGE = "large " * 700
WINDOW = 66
"""More starts than a rate keeps in its own row."""


class Era(p.Era):
    """`application` is the SQLite file of the transactional steps."""

    def __init__(self, past, application):
        super().__init__(past)
        self.application, self.dumped = application, asyncio.Event()


def note(what):
    resource(Era).ran.append((what, current().run_id))


async def hang_in_the_past():
    if resource(Era).past:
        note("hanging")
        await asyncio.Event().wait()


@step
async def mark(what: str) -> str:
    note(what)
    return what


# Pauses and limits


@step
async def held_step() -> str:
    return "released"


@workflow
async def calls_held_step() -> str:
    return await held_step()


@workflow
async def held_workflow() -> str:
    return await mark("released")


@workflow
async def waits() -> int:
    return await receive("go", int)


@workflow(concurrency=Limit(1, name="lane"))
async def in_lane() -> int:
    return await receive("go", int)


@step(rate=Rate(WINDOW, p.CENTURY, name="quota"))
async def metered() -> int:
    return 1


@workflow
async def spends(starts: int) -> int:
    return sum(await asyncio.gather(*(metered() for _ in range(starts))))


# Rewinds, forks and retries


@step
async def choose() -> str:
    first = ("choose", "repaired") not in resource(Era).ran and current().run_id == "repaired"
    note("choose")
    return "air" if first else "sea"


@workflow
async def routed() -> str:
    """The draws are checked against the log, so it fails if a replay derives them otherwise."""
    await p.same([str(new_uuid()), rng().random()])
    route = await choose()
    await p.same([str(new_uuid()), rng().random()])
    if route == "sea":
        await receive("go", int)
    await mark("debit")
    return route


@workflow
async def fanned() -> list[str]:
    """It is forked between two calls of one instant, so only a recorded boundary says whose draw is whose."""

    async def drawing() -> str:
        await p.same([str(new_uuid()), id := run_id()])
        return id

    given_up, calls = asyncio.ensure_future(p.same([])), asyncio.gather(drawing(), drawing())
    await asyncio.sleep(0)
    given_up.cancel()
    ids = await calls
    await receive("go", int)
    return ids


@step
async def keyed() -> bool:
    """Whether its idempotency key is still that of the attempt which failed."""
    if (progress := current().progress) is None:
        heartbeat(current().idempotency_key)
        raise Permanent("not yet")
    await hang_in_the_past()
    return progress == current().idempotency_key


@workflow
async def retried() -> bool:
    return await keyed()


# Requests

ADD = Ask("add", int, reply=int)


class Refusal(LookupError):
    def __init__(self, amount: int):
        super().__init__(amount)
        self.amount = amount


@workflow
async def asked() -> int:
    total = 0

    async def add(amount: int) -> int:
        nonlocal total
        if amount < 0:
            raise Refusal(amount)
        if amount == 10:
            await p.hang()
        total += amount
        return total

    await p.same([])
    async with handle(ADD, add):
        await receive("go", int)
    return total


# Steps


@step
async def checkpointed() -> int:
    if resource(Era).past:
        heartbeat({"done": 3})
    await hang_in_the_past()
    return current().progress["done"]


@step(wait_on_cancel=True)
async def slow_to_stop() -> None:
    try:
        await hang_in_the_past()
    finally:
        if resource(Era).past:
            note("stopping")
            await resource(Era).dumped.wait()


@step
async def swallows() -> str:
    with contextlib.suppress(asyncio.CancelledError):
        await hang_in_the_past()
    return "swallowed"


@step(executor="remote", concurrency=Limit(1), rate=Rate(10, p.CENTURY))
async def claimed() -> int:
    await emit("claimed")
    return await checkpointed()


@step(executor="remote")
async def unserved() -> str:
    return "served"


@step(executor="remote")
async def reported() -> str:
    note("reported")
    set_attributes({"stage": "reported"})
    await emit("reported")
    return "reported"


@step(executor="remote")
async def bereaved() -> str:
    await hang_in_the_past()
    return "resumed"


@step
async def kills() -> str:
    if resource(Era).past:
        os._exit(0)
    return "survived"


@step(retry=Retry(attempts=1))
async def tripped() -> None:
    raise Refusal(7)


@workflow
async def fatal() -> str:
    return await kills()


@workflow
async def reporting() -> str:
    return await reported()


@contextlib.asynccontextmanager
async def begin():
    """In the past, the run "committed" never hears of its commit."""
    async with aiosqlite.connect(resource(Era).application) as connection:
        await connection.execute("BEGIN")
        yield connection
        await connection.commit()
    if ("debit", "committed") in resource(Era).ran and current().run_id == "committed":
        await hang_in_the_past()


@step
@transactional(begin)
async def debit(connection, refuse: bool) -> int:
    note("debit")
    await connection.execute("INSERT INTO ledger VALUES (?)", [current().run_id])
    if refuse and resource(Era).past:
        raise Permanent("no funds")
    return 250


@step
async def large() -> str:
    return LARGE


@step
async def measure(text: str) -> int:
    await hang_in_the_past()
    return len(text) if text == LARGE else -1


@workflow
async def calling(what: str) -> object:
    match what:
        case "progress":
            return await checkpointed()
        case "cancelling":
            try:
                await slow_to_stop()
            finally:
                await mark("undo")
        case "swallowed":
            task = asyncio.create_task(swallows())
            await receive("cancel")
            task.cancel()
            return [await task, await receive("go", int)]
        case "claimed":
            return await claimed()
        case "recalled":
            await slow_to_stop.options(executor="remote")()
        case "unserved":
            return await unserved()
        case "bereaved":
            return await bereaved()
        case "committed" | "buried":
            return await debit(what == "buried")
        case "shared":
            return await measure(await large())
        case "caught":
            try:
                await tripped()
            except Refusal as refusal:
                return refusal.amount + await receive("go", int)
        case "tripped":
            await tripped()
        case "instant":
            with contextlib.suppress(WaitTimeout):
                return await receive("go", int, timeout=datetime(2200, 1, 1, tzinfo=UTC))
    return None


# Values


class Change(BaseModel):
    room: str | None = None
    starts: datetime | None = None


def by_keyword(function):
    @functools.wraps(function)
    async def wrapper(*args, suffix="", **kwargs):
        return await function(*args, **kwargs) + suffix

    return wrapper


@step
@by_keyword
async def describe(change: Change, recent: Sequence[int]) -> str:
    await hang_in_the_past()
    return f"{change.model_fields_set} {change.starts.tzinfo} {change.starts.fold} {recent}"


@workflow
async def noted(change: Change, recent: Sequence[int]) -> str:
    return await describe(change, recent=recent, suffix="!")


NOTED = Change(starts=datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))), deque([1], 2)

PLUGINS = [circuit_breaker(tripped, failures=1, cooldown=p.CENTURY)]
SERVED = [
    *p.DEFINITIONS,
    *(calls_held_step, held_workflow, waits, in_lane, spends, routed, retried, asked, calling, noted),
    *(fanned, claimed, reported, slow_to_stop.options(executor="remote")),
]
"""The worker that was up at the dump had only these."""
DEFINITIONS = [*SERVED, fatal, reporting, unserved, bereaved]
