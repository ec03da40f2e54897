"""Workflows that are hard on Django's connections."""

import asyncio
import threading
import time

from asgiref.sync import sync_to_async
from django.db import connection
from orders.models import Order

from perdure import Retry, current, step, workflow
from perdure.integrations.django import runtime

BEGAN, WROTE = threading.Event(), threading.Event()


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def drop_at_first():
    attempt = current().attempt
    return query("SELECT pg_terminate_backend(pg_backend_pid())" if attempt == 1 else f"SELECT {attempt}")


@step
async def drop_from_async() -> int:
    return await sync_to_async(drop_at_first)()


@workflow(retry=Retry(delay=0))
async def lose_connections() -> list[int]:
    steps = [step(drop_at_first), drop_from_async]
    return [await each.options(executor=where)() for where in (None, "process") for each in steps]


@step(executor="process")
def count_orders() -> int:
    return Order.objects.count()


@step(executor="process")
def count_workers() -> int:
    return len(runtime().nodes())


@workflow(retry=Retry(attempts=1))
async def roll_call() -> int:
    return await count_workers()


@workflow(retry=Retry(attempts=1))
async def census() -> int:
    return await count_orders()


@step
def count_connections() -> int:
    query("SELECT set_config('application_name', 'burst', false), pg_sleep(0.02)")
    return query("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'burst'")


@workflow(retry=Retry(attempts=1))
async def one_of_many() -> int:
    return await count_connections()


@workflow
async def burst(runs: int) -> int:
    return max(await asyncio.gather(*(one_of_many() for _ in range(runs))))


def write_late() -> None:
    BEGAN.set()
    time.sleep(0.3)
    runtime().nodes()  # which must not open the next test's runtime
    Order.objects.create(item="late")
    WROTE.set()


@step
async def write_late_from_async() -> None:
    await sync_to_async(write_late)()


@workflow(retry=Retry(attempts=1))
async def order_slowly(kind: str) -> None:
    await (write_late_from_async if kind == "async" else step(write_late))()


@workflow
async def idle() -> None:
    await asyncio.sleep(3600)
