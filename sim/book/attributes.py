"""A payload races a write of attributes, and the run's row says what its log says."""

import asyncio
from typing import Any

from perdure import Hook, Run, receive, set_attributes, step, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.payloads import start_and_deliver
from perdure.sim.book.props import fast, in_order, replayed


async def tag_payload(hook: Hook[str]) -> None:
    set_attributes({"last": await hook.receive(), "heard": "yes"})


async def tag_result() -> None:
    set_attributes({"last": await fast()})


@step
async def report() -> None:
    set_attributes({"last": "begun"})
    await asyncio.sleep(1)
    set_attributes({"last": "done"})


@workflow
async def tagged_by_body() -> None:
    async with Hook(str, token="parcel") as hook:
        await asyncio.gather(tag_payload(hook), tag_result())
        await receive("finish")


@workflow
async def tagged_by_step() -> None:
    async with Hook(str, token="parcel") as hook:
        await asyncio.gather(tag_payload(hook), report())
        await receive("finish")


def written(world: World, run: Run[Any]) -> list[str]:
    return [event.data["changes"]["last"] for event in world.log(run) if event.type == "attr_set"]


@race(19, tagged_by_body)
async def attribute_before_sibling_result(world: World) -> None:
    """A payload sets an attribute before a sibling step's result sets it again."""
    run = await start_and_deliver(world, tagged_by_body, after="step_started")
    await replayed(world, run)
    assert in_order(world, run, "hook_received", "attr_set", "step_completed fast")
    assert written(world, run) == ["payload", "fast"]
    assert (await run.info()).attributes == {"last": "fast", "heard": "yes"}


@race(20, tagged_by_body)
async def attribute_after_sibling_result(world: World) -> None:
    """A payload lands after a sibling step's result, while that one's attribute is on its way."""
    run = await start_and_deliver(world, tagged_by_body, before="attr_set")
    await replayed(world, run)
    assert in_order(world, run, "step_completed fast", "hook_received")
    assert written(world, run) == ["fast", "payload"]
    assert (await run.info()).attributes == {"last": "payload", "heard": "yes"}


@race(21, tagged_by_step)
async def attribute_while_step_writes(world: World) -> None:
    """A payload sets an attribute between two writes of it by a running step."""
    run = await start_and_deliver(world, tagged_by_step, before="attr_set")
    await replayed(world, run)
    assert in_order(world, run, "attr_set", "hook_received", "step_completed report")
    assert written(world, run) == ["begun", "payload", "done"]
    assert (await run.info()).attributes == {"last": "done", "heard": "yes"}
