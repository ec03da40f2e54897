"""The actions on one run. A form carries the state that its operator saw, and is refused once overtaken."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from perdure import (
    Cancelled,
    Invalid,
    MachineRun,
    NotFound,
    RunInfo,
    Runtime,
    Timeout,
    WebRequest,
    WrongState,
)
from perdure.console import excerpts, timeouts
from perdure.console.documents import Event
from perdure.console.web import inputs, pages, paths, wire
from perdure.console.web.dashboard import forms
from perdure.console.web.dashboard.forms import Done, Form
from perdure.console.web.dashboard.run_page import awaited
from perdure.core.failures import record_of
from perdure.core.values import encode_for_receiver, without_notes
from perdure.tooling.inspection import Progress, has_message, progress_of, statuses_of
from perdure.tooling.log_index import index_of

_PATIENCE = 10.0
"""Seconds for which a form waits to hear what a worker has made of it."""
_MOST_CHECKED = 5000
"""A run that has had more events since its form was opened counts as changed."""


class _Query(Struct):
    do: str
    name: str = ""
    hook: inputs.Position = 0
    """The position at which it was made. Its token is a secret, and stays out of addresses."""
    step: str = ""


class _Submitted(NamedTuple):
    runtime: Runtime
    run: MachineRun[Any]
    info: RunInfo
    progress: Progress
    form: Form
    repeated: bool = False
    """This very form has been sent before and took effect, though its answer may have been lost."""

    @property
    def seen(self) -> tuple[str, int, int, int]:
        """The run's birth, generation, events and messages when the form was opened."""
        try:
            birth, generation, events, messages = self.form.get("seen", _seen(self.progress)).split()
            return birth, int(generation), int(events), int(messages)
        except ValueError:
            raise Invalid("the form is damaged; open it again") from None

    @property
    def name(self) -> str:
        return self.form.get("name", "").strip()

    @property
    def payload(self) -> Any:
        return forms.json_field(self.form, "payload", "the payload")

    @property
    def hook(self) -> int:
        return forms.whole_field(self.form, "hook") or 0

    @property
    def once(self) -> str:
        return self.form.setdefault("once", secrets.token_hex(12))

    def done(self, message: str, details: str = "") -> Done:
        return Done(message, forms.run_path(self.run.id), details=details)


async def show(request: Request) -> Response:
    run, query = wire.runtime_of(request).get(paths.segment(request, "id")), wire.query(request, _Query)
    forms.choice(query.do, _ACTIONS)
    progress = await progress_of(run)  # first, so that the form never claims more than its operator is shown
    info = await run.info()
    values: dict[str, object] = {"info": info, "query": query, "seen": _seen(progress)}
    if query.do == "deliver":
        values["hook"] = await _hook(run, query.hook)
    elif query.do in ("rewind", "fork"):
        index = await index_of(run)
        values |= _preview(index.calls_from(query.step, run.id))
        values["earlier"] = Counter(
            index.unfinished_before(query.step, run.id) if query.do == "rewind" else ()
        )
    return forms.render(request, "run_form.html", values)


def _seen(progress: Progress) -> str:
    return f"{progress.birth} {progress.generation} {progress.events} {progress.messages}"


def _preview(calls: list[tuple[str, str, bool]]) -> dict[str, object]:
    return {
        "chosen": calls[0][1],
        "later": Counter((kind, name) for kind, name, _ in calls),
        "begun": {name for _, name, begun in calls if begun},
    }


@forms.submission
async def submit(request: Request, form: Form) -> Done:
    runtime = wire.runtime_of(request)
    run, do = runtime.get(paths.segment(request, "id")), forms.choice(form.get("do", ""), _ACTIONS)
    async with forms.lock(request, "run", run.id, do):
        submitted = _Submitted(runtime, run, await run.info(), await progress_of(run), form)
        if await _is_repeated(submitted, do):  # else its own effect would seem to have overtaken it
            done = await _ACTIONS[do].perform(submitted._replace(repeated=True))
            return replace(done, message="This form had been sent already, and counts only once.")
        if "seen" in form and (change := await _change_since(submitted, _ACTIONS[do])):
            raise WrongState(
                f"Nothing was done: {change} since this form was opened. Look at it again first."
            )
        return await _ACTIONS[do].perform(submitted)


async def _is_repeated(submitted: _Submitted, do: str) -> bool:
    """Only for the actions that could be done again, and so would be after a refusal."""
    run, once = submitted.run, submitted.once
    if do == "deliver":
        hook = (await _hook(run, submitted.hook)).data
        return await has_message(run, once, hook["token"], web=bool(hook.get("web")))
    if do == "fork":
        return bool(await statuses_of(run, [once]))
    return do in ("signal", "send") and await has_message(run, once)


async def _change_since(submitted: _Submitted, action: "_Action") -> str | None:
    """What has overtaken the form, if anything has."""
    now, (birth, generation, events, messages) = submitted.progress, submitted.seen
    if birth != now.birth:
        return "another run has taken this id"
    if not action.events:
        return None
    if generation != now.generation or not 0 <= now.events - events <= _MOST_CHECKED:
        return "the run has moved on"
    name = submitted.name if action.mail == "signal" else None
    for mail in now.unread:
        if mail.number > messages and mail.kind == action.mail and name in (None, mail.name):
            return f"the run has been sent a {mail.kind}" + f" {mail.name!r}" * bool(mail.name)
    entity = f"signal-{name}" if name else submitted.form.get("entity")
    for event in await excerpts.abridged(
        submitted.run, range(events + 1, now.events + 1), excerpts.LINE_WIDTH
    ):
        if event.type in action.events and (event.type != "hook_received" or event.entity == entity):
            return _CHANGES[event.type]
    return None


async def _signal(submitted: _Submitted) -> Done:
    _, run, info, _, form, repeated = submitted
    name, payload = submitted.name, submitted.payload
    names = awaited(info, "signal ")
    listed_in_part = any(each.endswith(" more signals") for each in info.waiting_on)
    unchecked = "seen" not in form or "early" in form or repeated or info.status.finished
    if not (name in names or listed_in_part or unchecked):
        waits = f"it waits for {', '.join(map(repr, names))}" if names else "it waits for none"
        raise WrongState(
            f"The run is not waiting for a signal {name!r}; {waits}. To send it anyway, tick Early."
        )
    await run.signal(name, payload, id=submitted.once)
    return await _once_read(submitted, f"the signal {name!r}")


async def _deliver(submitted: _Submitted) -> Done:
    hook = (await _hook(submitted.run, submitted.hook)).data
    if not (submitted.repeated or submitted.hook in dict((await index_of(submitted.run)).open_hooks)):
        # A delivery goes by the token, which another hook or another run may hold by now.
        raise WrongState("Nothing was done: the run has left this hook.")
    if hook.get("web"):
        body = submitted.form.get("payload", "").encode()
        payload = WebRequest("POST", {"content-type": submitted.form.get("type", "")}, {}, body)
    else:
        payload = submitted.payload
    await submitted.runtime.deliver(hook["token"], payload, id=submitted.once)
    return await _once_read(submitted, "the delivery")


async def _hook(run: MachineRun[Any], position: int) -> Event:
    for event in await excerpts.abridged(run, range(position or 1, position + 1), excerpts.LINE_WIDTH):
        if event.type == "hook_created":
            return event
    raise NotFound(f"run {run.id!r} has no such hook")


async def _once_read(submitted: _Submitted, what: str) -> Done:
    """A payload of the wrong type is stored, and only the worker that reads it can reject it."""
    run, info, (_, _, events_seen, _) = submitted.run, submitted.info, submitted.seen
    idle = info.paused or any(each.startswith(("a worker: ", "its start, ")) for each in info.waiting_on)
    now = sent = await progress_of(run)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0 if idle else _PATIENCE):
            while now.messages_read < sent.messages:
                await asyncio.sleep(0.05)
                now = await progress_of(run)
    if now.messages_read < sent.messages:
        return submitted.done(f"Stored {what}. No worker has read it yet.")
    wanted = range(events_seen + 1, now.events + 1)[:_MOST_CHECKED]
    if reason := excerpts.rejections(await excerpts.abridged(run, wanted, 2000)).get(submitted.once):
        raise Invalid(f"The run passed it over: {reason}")
    return submitted.done(f"The run has received {what}.")


async def _send(submitted: _Submitted) -> Done:
    run, name, queue = submitted.run, submitted.name, "queue" in submitted.form
    sending = run.send(name, submitted.payload, wait=False, queue=queue, id=submitted.once)
    await timeouts.answer(run, sending, _PATIENCE)
    return submitted.done(f"The machine has accepted {name!r}.")


async def _ask(submitted: _Submitted) -> Done:
    name, payload = submitted.name, submitted.payload
    try:
        reply = await submitted.run.ask(name, payload, id=submitted.once, timeout=_PATIENCE)
    except Exception as error:
        if (failure := record_of(error)) is not None:
            raise WrongState(f"The handler raised {failure}") from None
        if isinstance(error, TimeoutError):
            raise Timeout("No answer has come yet. Ask again to go on waiting; it is handled once.") from None
        if isinstance(error, Cancelled):
            raise WrongState(str(error)) from None
        raise
    plain = msgspec.json.decode(without_notes(encode_for_receiver(reply, "the reply")))
    return submitted.done(f"The reply to {name!r}:", pages.pretty(plain))


async def _fork(submitted: _Submitted) -> Done:
    form = submitted.form
    if submitted.repeated:
        return Done("Forked.", forms.run_path(submitted.once), visit=True)
    id, version = form.get("id", "").strip() or submitted.once, forms.whole_field(form, "version")
    fork = await submitted.run.fork(form.get("step", ""), _kept(form), id, version)
    return Done("Forked.", forms.run_path(fork.id), visit=True)


def _kept(form: Form) -> list[str]:
    return [field.removeprefix("keep ") for field in form if field.startswith("keep ")]


async def _delete(submitted: _Submitted) -> Done:
    await submitted.run.delete()
    return Done("Deleted.", "/", visit=True)


_Perform: TypeAlias = Callable[[_Submitted], Awaitable[Done]]


def _call(
    message: str, call: Callable[[MachineRun[Any], Form], Awaitable[object]], *, unfinished: bool = False
) -> _Perform:
    """With `unfinished` a finished run is refused, where the call itself would silently have no effect."""

    async def perform(submitted: _Submitted) -> Done:
        if unfinished and submitted.info.status.finished:
            raise WrongState(f"Nothing was done: the run is {submitted.info.status} already.")
        await call(submitted.run, submitted.form)
        return submitted.done(message)

    return perform


class _Action(NamedTuple):
    perform: _Perform
    events: tuple[str, ...] = ()
    """The types of the events that overtake its form."""
    mail: str | None = None
    """The kind of unread message that does."""


_CHANGES = {
    "hook_received": "the run has received another payload",
    "transition_accepted": "the machine has taken another transition",
    "state_entered": "the machine has changed its state",
    "wait_completed": "a wait has ended",
    "run_started": "the run has started",
    "run_retried": "the run has been retried",
    "run_rewound": "the run has been rewound",
    "step_created": "the run has called another step",
    "child_created": "the run has called another child",
}
_REOPENED = "run_retried", "run_rewound"
_CALLED = *_REOPENED, "step_created", "child_created"
_ACTIONS = {
    "signal": _Action(_signal, ("hook_received", *_REOPENED), "signal"),
    "deliver": _Action(_deliver, ("hook_received", *_REOPENED), "delivery"),
    "send": _Action(_send, ("transition_accepted", "state_entered", *_REOPENED), "send"),
    "ask": _Action(_ask),
    "wake": _Action(
        _call("The run is told to wake.", lambda run, _: run.wake(), unfinished=True),
        ("wait_completed", "run_started", *_REOPENED),
        "wake",
    ),
    "pause": _Action(_call("Paused.", lambda run, _: run.pause())),
    "resume": _Action(_call("Resumed.", lambda run, _: run.resume())),
    "cancel": _Action(
        _call(
            "The run is told to stop.",
            lambda run, form: run.cancel(form.get("reason"), force="force" in form),
            unfinished=True,
        )
    ),
    "retry": _Action(_call("Retried.", lambda run, form: run.retry(force="force" in form)), _REOPENED),
    "rewind": _Action(
        _call("Rewound.", lambda run, form: run.rewind(form.get("step", ""), _kept(form))), _CALLED
    ),
    "fork": _Action(_fork, _CALLED),
    "delete": _Action(_delete, _REOPENED),
}
