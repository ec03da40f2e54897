"""The Flask app mails one link for an address, and opens the account when it is confirmed."""

import queue
from datetime import timedelta

import pytest

from examples import signups
from perdure import BlockingRuntime
from perdure.testing import VirtualRuntime

FORM = {"address": "reader@example.com"}


@pytest.fixture
def rt(store_url):
    with BlockingRuntime([signups.signup], store=store_url) as rt:
        yield rt


def test_a_signup_is_mailed_once_and_confirmed_once(rt, monkeypatch):
    outbox = queue.Queue()
    monkeypatch.setattr(signups, "print", lambda line, flush: outbox.put(line), raising=False)
    client = signups.make_app(rt).test_client()
    first, second = (client.post("/signups", data=FORM) for _ in range(2))
    assert (first.status_code, second.status_code, second.json) == (202, 200, first.json)

    link = outbox.get(timeout=30).split()[-1]
    assert client.post(link).json == {"status": "confirmed"}
    assert client.get(f"/signups/{first.json['id']}").json == {"status": "confirmed"}
    assert client.post(link).status_code == 404
    assert list(outbox.queue) == ["To 'reader@example.com': Welcome"]


def test_bad_requests_get_their_status(rt):
    client = signups.make_app(rt).test_client()
    for form in ({}, {"address": "reader"}, {"address": "@" * 600}):
        assert client.post("/signups", data=form).status_code == 400
    assert client.get("/signups/unknown").status_code == 404
    assert list(rt.runs()) == []


async def test_a_silent_reader_is_reminded_once_and_lapses():
    sent = []
    async with VirtualRuntime(
        [signups.signup], steps={signups.mail: lambda _, text: sent.append(text)}
    ) as rt:
        run = await rt.start(signups.signup, FORM["address"])
        await rt.advance(timedelta(days=2))
        assert await run.result(timeout=0) == "lapsed"
    assert [text.partition(" confirm")[0] for text in sent] == ["Please", "Last call:"]
