"""Temporal's side: ordinary activities, and its development server on a synced SQLite file in WAL mode."""

import asyncio
import contextlib
import shutil
import statistics
import time
import uuid
from collections.abc import AsyncIterator
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowHandle
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.harness.child import Figures, expect, speed

QUEUE = "bench"


@activity.defn
async def increment(number: int) -> int:
    return number + 1


async def incremented(number: int) -> int:
    return await workflow.execute_activity(increment, number, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, number: int, steps: int) -> int:
        for _ in range(steps):
            number = await incremented(number)
        return number


@workflow.defn
class Fan:
    @workflow.run
    async def run(self, steps: int) -> list[int]:
        return await asyncio.gather(*(incremented(number) for number in range(steps)))


@workflow.defn
class Echo:
    number: int | None = None

    @workflow.signal
    def go(self, number: int) -> None:
        self.number = number

    @workflow.run
    async def run(self) -> int | None:
        await workflow.wait_condition(lambda: self.number is not None)
        return self.number


@contextlib.asynccontextmanager
async def warmed(store: str) -> AsyncIterator[Client]:
    server = await WorkflowEnvironment.start_local(
        dev_server_existing_path=shutil.which("temporal"),
        dev_server_database_filename=store,
        dev_server_extra_args=["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"],
    )
    async with (
        server,
        Worker(
            server.client,
            task_queue=QUEUE,
            workflows=[Chain, Fan, Echo],
            activities=[increment],
            workflow_runner=UnsandboxedWorkflowRunner(),  # the faster one
        ),
    ):
        await chained(server.client, 0, 3)
        yield server.client


async def start(client: Client, definition: type, *args: int) -> WorkflowHandle:
    return await client.start_workflow(definition.run, args=args, id=uuid.uuid4().hex, task_queue=QUEUE)


async def chained(client: Client, number: int, steps: int) -> None:
    handle = await start(client, Chain, number, steps)
    expect(await handle.result(), number + steps, "a chain's result")


async def concurrent(store: str, runs: int) -> Figures:
    async with warmed(store) as client:
        began = time.perf_counter()
        await asyncio.gather(*(chained(client, number, 3) for number in range(runs)))
        return speed(runs * 3, began)


async def parallel(store: str, steps: int) -> Figures:
    async with warmed(store) as client:
        began = time.perf_counter()
        handle = await start(client, Fan, steps)
        expect(await handle.result(), list(range(1, steps + 1)), "the fan's result")
        return speed(steps, began)


async def sequential(store: str, steps: int) -> Figures:
    async with warmed(store) as client:
        began = time.perf_counter()
        await chained(client, 0, steps)
        return speed(steps, began)


async def signal(store: str, pauses: list[float]) -> Figures:
    waits = []
    async with warmed(store) as client:
        for number, pause in enumerate(pauses):
            handle = await start(client, Echo)
            result = asyncio.create_task(handle.result())
            await asyncio.sleep(pause)
            began = time.perf_counter()
            await handle.signal(Echo.go, number)
            expect(await result, number, "the signalled run's result")
            waits.append(time.perf_counter() - began)
    return {"ms": statistics.median(waits) * 1000}
