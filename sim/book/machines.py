"""Requests race a machine's chain of transitions. Busy is the mutex, and it is always given back."""

import asyncio
from typing import Any

from perdure import (
    Auto,
    Busy,
    Cancelled,
    Machine,
    MachineRun,
    On,
    RunError,
    RunTimeout,
    State,
    step,
)
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import executed, in_order, raises, story

Data = dict[str, Any]
QUORUM = 3
LAPS = 4


@step
async def pack(data: Data) -> Data:
    await asyncio.sleep(1)
    return {"packed": True}


@step
async def ship(data: Data) -> Data:
    await asyncio.sleep(1)
    return {"shipped": True}


@step
async def count(data: Data) -> Data:
    return {"votes": data["votes"] + 1}


@step
async def announce(data: Data) -> Data:
    await asyncio.sleep(1)
    return {"announced": data.get("announced", 0) + 1}


@step
async def lap(data: Data) -> Data:
    await asyncio.sleep(1)
    return {"laps": data["laps"] + 1}


order = Machine(
    "order",
    states=[
        State("new", On("go", to="packed", tasks=[pack])),
        State("packed", Auto(to="shipped", tasks=[ship])),
        State("shipped", On("close", to="closed")),
        State("closed", final=True),
    ],
)

poll = Machine(
    "poll",
    states=[
        State("draft", On("open", to="collecting", tasks=[pack, ship])),
        State("collecting", Auto(to="decided", when=lambda data: data["votes"] >= QUORUM, tasks=[announce])),
        State("decided", On("close", to="closed")),
        State("closed", final=True),
    ],
    on_update=[count],
)

track = Machine(
    "track",
    states=[
        State(
            "running", Auto(to="running", when=lambda data: data["laps"] < LAPS, tasks=[lap]), Auto(to="home")
        ),
        State("home", final=True),
    ],
)


async def vote(run: MachineRun[Any], voters: int) -> None:
    await asyncio.gather(*(run.update({f"voter {voter}": True}) for voter in range(voters)))


def entered(world: World, run: MachineRun[Any]) -> list[str]:
    return [event.data["state"] for event in world.log(run) if event.type == "state_entered"]


async def in_mid_chain(world: World, machine: Any = order) -> MachineRun[Any]:
    """An order whose first transition is done, and whose auto has a task running."""
    run = await world.nodes[0].start(machine, {})
    await world.settle()
    await run.send("go", wait=False)
    await world.until(run, "step_started", name="ship")
    assert (await run.info()).status == "busy"
    return run


async def cut_short(world: World, run: MachineRun[Any]) -> bool:
    """Whether the chain went no further, even once its task would have ended."""
    await asyncio.sleep(5)
    unchanged = (await run.data()).data == {"packed": True} and entered(world, run) == ["new", "packed"]
    return unchanged and executed(world) == ["pack", "ship"]


@race(63, order, fence=True)
async def many_sends_at_one_instant(world: World) -> None:
    """Twelve `send`s come at one instant, through two nodes; one wins, the rest get `Busy`."""
    a, b = world.nodes
    run = await a.start(order, {})
    await world.settle()
    sends = [node.call(lambda runtime: runtime.get(run.id, of=order).send("go")) for node in [a, b] * 6]
    outcomes = await asyncio.gather(*sends, return_exceptions=True)
    [winner] = [outcome for outcome in outcomes if not isinstance(outcome, Busy)]
    assert getattr(winner, "state", winner) == "shipped"
    assert story(world, run).count("transition_accepted") == 1
    assert executed(world) == ["pack", "ship"]


@race(64, poll, fence=True)
async def updates_during_transition(world: World) -> None:
    """Updates are applied beside a transition's tasks; each counts, and none clears or sets busy."""
    run = await world.nodes[0].start(poll, {"votes": 0})
    await world.settle()
    await run.send("open", wait=False)
    await vote(run, QUORUM - 1)
    assert ((info := await run.info()).status, info.state) == ("busy", "draft")
    await world.stalled()
    assert ((info := await run.info()).status, info.state) == ("waiting", "collecting")
    assert (await run.data()).data.items() >= {"votes": QUORUM - 1, "packed": True, "shipped": True}.items()


@race(64, poll, fence=True)
async def gate_opens_as_chain_ends(world: World) -> None:
    """The update that opens a gate is stored while the chain's last commit is in flight; it advances once."""
    a, _ = world.nodes
    run = await a.start(poll, {"votes": QUORUM - 1})
    await world.settle()
    resting, stored = a.hold(before="machine_rested"), world.hold(after="update")
    await run.send("open", wait=False)
    await resting
    voting = asyncio.create_task(vote(run, 1))
    await stored
    stored.release()
    assert entered(world, run) == ["draft"]
    resting.release()
    await voting
    await world.stalled()
    assert entered(world, run) == ["draft", "collecting", "decided"]
    assert (await run.data()).data.items() >= {"votes": QUORUM, "announced": 1}.items()


@race(64, poll, fence=True)
async def updates_open_gate_together(world: World) -> None:
    """More updates than a gate needs come at one instant; all count, and it advances once."""
    run = await world.nodes[0].start(poll, {"votes": 0})
    await world.settle()
    await run.send("open")
    await vote(run, 2 * QUORUM)
    assert "step_completed announce" not in story(world, run)  # the later ones met the open gate's chain
    await world.stalled()
    assert entered(world, run) == ["draft", "collecting", "decided"]
    assert (await run.data()).data.items() >= {"votes": 2 * QUORUM, "announced": 1}.items()


@race(65, order, fence=True)
async def cancel_in_mid_chain(world: World) -> None:
    """A cancel comes in the middle of a chain, which stops there."""
    run = await in_mid_chain(world)
    await run.cancel()
    assert await raises(Cancelled, run.result())
    assert await cut_short(world, run)


@race(65, order, fence=True)
async def complete_in_mid_chain(world: World) -> None:
    """A `complete` comes in the middle of a chain, and the run ends with the data that it had."""
    run = await in_mid_chain(world)
    await run.complete()
    assert await run.result() == {"packed": True}
    assert await cut_short(world, run)


@race(65, order, fence=True)
async def timeout_in_mid_chain(world: World) -> None:
    """The machine's time runs out in the middle of a chain, which stops there."""
    run = await in_mid_chain(world, order.options(timeout=1.5))
    [error] = await asyncio.gather(run.result(), return_exceptions=True)
    assert isinstance(error, RunError)
    assert isinstance(error.__cause__, RunTimeout)
    assert await cut_short(world, run)


@race(65, poll, fence=True)
async def crash_between_two_tasks(world: World) -> None:
    """The owner dies between two tasks of a transition; another goes on with the second, and rests."""
    a, _ = world.nodes
    run = await a.start(poll, {"votes": 0})
    await world.settle()
    between = a.hold(after="step_completed", name="pack")
    await run.send("open", wait=False)
    await between
    a.crash()
    await world.stalled()
    assert [(each.step, each.node) for each in world.executions] == [("pack", "a"), ("ship", "b")]
    assert in_order(world, run, "step_completed pack", "step_completed ship")
    assert ((info := await run.info()).status, info.state) == ("waiting", "collecting")


@race(65, track, fence=True)
async def loop_of_autos_across_crashes(world: World) -> None:
    """The owner dies after each lap of an auto that re-enters its state; no lap is lost or run again."""
    laps = [world.hold(after="step_completed") for _ in range(LAPS)]
    run = await world.start(track, {"laps": 0})
    for finished in laps:
        owner = await finished
        assert owner is not None
        await owner.restart()
    assert await run.result() == {"laps": LAPS}
    assert executed(world) == ["lap"] * LAPS
    assert entered(world, run) == ["running"] * (LAPS + 1) + ["home"]
