"""What a type checker tells a user."""

import re
import subprocess
import sys

PROGRAM = """
from typing import Any, assert_type
from datetime import timedelta
from perdure import Hook, Runtime, Signal, receive, resource, spawn, step, workflow

PACKED = Signal("packed", bool)

@step(timeout=timedelta(seconds=30))
async def charge(cents: int) -> str:
    assert_type(resource(bytearray), bytearray)
    return "receipt"

@step
def ship(address: str) -> float:
    return 1.5

@workflow(version=2)
async def checkout(cents: int, *, gift: bool = False) -> list[str]:
    assert_type(await charge.options(timeout=1)(cents), str)
    assert_type(await ship("home"), float)
    assert_type(await receive(PACKED), bool)
    assert_type(await receive("count", int, timeout=3), int)
    assert_type(await checkout(1), list[str])
    assert_type(await spawn(checkout, 1), str)
    async with Hook(int) as hook:
        assert_type(await hook.receive(), int)
    async with Hook() as bare, Hook(int | str) as either:
        assert_type(await bare.receive(), Any)
        await either.receive()
    await charge("ten")  # wrong
    await spawn(checkout, "ten")  # wrong
    ship("home")  # wrong
    return []

async def main(rt: Runtime) -> None:
    run = await rt.start(checkout.options(id="a"), 10, gift=True)
    assert_type(await run.result(), list[str])
    assert_type(await rt.get("a", of=checkout).result(), list[str])
    assert_type(await (await rt.find(checkout, "key")).result(), list[str])
    await rt.start("checkout", "anything")
    await run.signal(PACKED, True)
    await run.signal(PACKED, "yes")  # wrong
    await rt.start(checkout, "ten")  # wrong
    await rt.start(checkout)  # wrong
    await rt.start(checkout, 10, wrapped=True)  # wrong
    await rt.start(charge, 10)  # wrong
"""


def test_mypy_knows_the_types_of_results_and_refuses_wrong_arguments(tmp_path, request):
    (tmp_path / "shop.py").write_text(PROGRAM)
    cache = request.config.rootpath / ".mypy_cache"
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "shop.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    refused = {int(line) for line in re.findall(r"^shop\.py:(\d+): error", report, re.M)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert refused == wrong, report
