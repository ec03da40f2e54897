"""Keeps the tokens of hooks from those who may only read, since a webhook's token is all that it asks for.

A workflow hands its token on, so any argument, attribute, error or chunk of any run may hold one, and a token
that is not in use comes back with a retry. So whatever looks like a token is masked, in all that a reader is
sent. The ids of runs look the same, and are shown if the store has such a run.
"""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice
from urllib.parse import unquote

from starlette.types import Message, Send

from perdure import Error, Runtime
from perdure.core.checks import MAX_NAME
from perdure.tooling.inspection import statuses_of

_TOKEN = re.compile("[0-9a-f]{20,}")
"""A token has 32 digits, but a page may cut one short. What is left of a shorter piece cannot be guessed."""
_NUMBER = re.compile("[0-9]+(e[0-9]+)?")
_MOST_IDS = 5000


def masked(text: str, shown: frozenset[str] = frozenset()) -> str:
    """The length is kept. So are numbers, and four digits that may end an escape, or JSON would break."""

    def mask(found: re.Match[str]) -> str:
        digits = found[0]
        return digits if digits in shown or _NUMBER.fullmatch(digits) else digits[:4].ljust(len(digits), "*")

    return _TOKEN.sub(mask, text)


def masking(send: Send, runtime: Runtime) -> Send:
    """Each message is masked by itself, so a response that comes in parts must not split a value."""

    async def send_masked(message: Message) -> None:
        if _TOKEN.search(text := message.get("body", b"").decode()):
            ids: list[str] = []
            with contextlib.suppress(Error):  # without the store, ids are masked too
                ids += await statuses_of(runtime, set(islice(_possible_ids(text), _MOST_IDS)))
            message = {**message, "body": masked(text, frozenset(_TOKEN.findall(" ".join(ids)))).encode()}
        await send(message)

    return send_masked


def _possible_ids(text: str) -> Iterator[str]:
    """An id that looks like a token stands alone, is a whole JSON string, or is in a link to its run."""
    for piece in filter(_TOKEN.search, text.split('"')):
        linked = [unquote(each) for each in re.findall("/runs/([^/?#]+)", piece)]
        for id in (*_TOKEN.findall(piece), piece, *linked):
            if len(id) <= MAX_NAME and id.isprintable():
                yield id
