"""The two servers start as their README says, and a link that one process mailed works in the next."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.waiting import eventually

ROOT = Path(__file__).parents[2]


def printed(process, pattern):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if match := re.search(pattern, line):
            return match[0]
    raise AssertionError("".join(seen))


@contextlib.contextmanager
def server(command, store):
    assert f"`{command}`" in (ROOT / "examples/README.md").read_text(encoding="utf-8")
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *command.split(), "--port", "0"],
        cwd=ROOT,
        env=os.environ | {"PERDURE_STORE": store},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            url = printed(process, r"http://127\.0\.0\.1:\d+")
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


async def test_the_shop_ships_an_order_that_waited_through_a_kill(sqlite_url):
    command = "uvicorn examples.shop:app"
    with server(command, sqlite_url) as (process, client):
        client.put("/orders/17", json={"item": "piano", "cents": 90000, "card": "good", "address": "here"})
        link = printed(process, r"/approvals/\S+")
    with server(command, sqlite_url) as (process, client):
        client.post(link, json={"approved": True}).raise_for_status()
        await eventually(lambda: client.get("/orders/17").json()["status"] == "completed")
        assert client.get("/orders/17").json()["detail"] == "shipped as parcel-17"


async def test_a_signup_is_confirmed_after_a_kill_and_the_server_stops_cleanly(sqlite_url):
    command = "flask --app examples.signups run"
    with server(command, sqlite_url) as (process, client):
        id = client.post("/signups", data={"address": "reader@example.com"}).json()["id"]
        link = printed(process, r"/confirmations/\S+")
    with server(command, sqlite_url) as (process, client):
        client.post(link).raise_for_status()
        await eventually(lambda: client.get(f"/signups/{id}").json() == {"status": "confirmed"})
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stdout.read()
        assert process.wait() == 0
