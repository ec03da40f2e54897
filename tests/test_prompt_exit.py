"""Leaving a runtime waits for work, and for nothing else."""

import asyncio

from perdure import Runtime, step, workflow


@step
async def one() -> int:
    return 1


@workflow
async def short() -> int:
    return await one()


async def test_leaving_right_after_a_result_does_not_wait_out_the_grace(store_url):
    async with asyncio.timeout(30), Runtime([short], store=store_url, shutdown_grace=3600) as rt:
        assert await (await rt.start(short)).result() == 1
