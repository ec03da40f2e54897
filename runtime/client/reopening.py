"""Retry, rewind and fork. Each adds an event that takes a log back to a setback, and says what it keeps."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from msgspec import Raw
from msgspec.structs import replace

from perdure.actors.node import Node
from perdure.client import logs, step_infos
from perdure.client.logs import RunLog
from perdure.client.step_infos import Call, StepInfo
from perdure.core import checks
from perdure.core.codec import digest
from perdure.core.errors import Duplicate, NotFound, WrongState
from perdure.core.ledger import queries
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.records import Boxed, RunRow, birth, receipt_key, token_name
from perdure.core.ledger.requests import Create, Forked, Moved, Reopening, RetryRun
from perdure.core.ledger.starts import is_watcher
from perdure.core.ledger.tables import MAIL, RUNS
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.log.effects import Open, fold
from perdure.core.messages import Answer, Kind, cancelled_request, refused_request
from perdure.core.run.replay import document_of, events_of
from perdure.core.status import Status
from perdure.definitions.registry import Registry

Keep: TypeAlias = Mapping[str, bool]
"""The names of the steps to keep. Each says whether it was given as text, and so may be misspelt."""


class _Cut(NamedTuple):
    """A log at a setback."""

    setback: ev.Setback
    dropped: list[ev.Event]
    still_open: Open
    ended: list[int]
    calls: dict[int, Call]
    """All that the body has made, on both sides of the setback."""

    @property
    def set_aside(self) -> list[Call]:
        made = {event.entity for event in self.dropped if isinstance(event, ev.StepCreated | ev.ChildCreated)}
        return [
            call for entity, call in self.calls.items() if entity in made and entity > self.setback.entities
        ]

    @property
    def unfinished(self) -> list[Call]:
        return [self.calls[entity] for entity in self.still_open.steps]

    @property
    def shares_a_token(self) -> bool:
        """A claim is logged late in its turn, so it may have won by a disposal that the cut takes back."""
        hooks = self.still_open.hooks.values()
        return len({(hook.token, hook.web) for hook in hooks}) < len(hooks)


def _cut(entries: list[history.Entry], setback: ev.Setback) -> _Cut:
    before, kept, dropped = history.split(entries, setback)
    still_open, ended = fold(event for _, event in before + kept)
    return _Cut(setback, [event for _, event in dropped], still_open, ended, step_infos.calls_in(entries))


# Retry


async def retry(node: Node, run: str, force: bool) -> None:
    """A failed run's row can move without a retry, as when a node claims it to call its observers."""
    first_seen = None
    while found := await logs.read(node, run, unfinished_too=False):
        row = found.row
        failure = birth(row), row.generation, sum(isinstance(each, ev.RunRetried) for each in found.log)
        if first_seen is not None and (failure != first_seen or row.status is not Status.FAILED):
            raise WrongState(f"run {run!r} has been retried already")
        if row.status is not Status.FAILED:
            raise WrongState(f"run {run!r} is {row.status}, and only a failed run can be retried")
        first_seen = failure
        with contextlib.suppress(Moved):
            await node.storage.write(RetryRun(await _retries(node, [found], force)))
            return
    raise no_run(run)


async def _retries(node: Node, waiting: list[RunLog], force: bool) -> list[Reopening]:
    """For these runs, after those for the children that failed them or that their failure cancelled."""
    reopenings = []
    while waiting:  # a chain of children can be longer than Python's stack is deep
        run = waiting.pop()
        _check_room(run, "retried")
        entries = history.effective(run.log)
        position, ending = next(entry for entry in entries if type(entry[1]) in ev.ENDINGS)
        setback = getattr(ending, "setback", None)
        cut = _cut(entries, setback or ev.Setback(position, max(event.entity for event in run.log)))
        if cut.shares_a_token:
            raise WrongState(
                f"run {run.row.id!r} cannot be retried, since two of its hooks would hold one token; "
                "start a new run, or rewind it if its body has called a step or a child"
            )
        if not force and not run.row.machine:
            _refuse_if_compensated(run.row.id, cut.dropped)
        waiting += await _revivable(
            node, run.row, cut, strict=bool(setback) and not (force or run.row.machine)
        )
        retried = ev.RunRetried(cut.setback, *_restart(node, run), forced=force, at=node.host.now())
        if not run.row.machine:
            kept, aside = _kept_keys(run.log), _left_aside(run.log, entries) + _aside(run.log, cut.set_aside)
            retried.aside = [replace(each, kept=each.key in kept) for each in aside]
            retried.unfinished = _aside(run.log, cut.unfinished)
        reopenings.append(await _reopening(node, run, cut, retried))
    return reopenings[::-1]


async def _revivable(node: Node, row: RunRow, cut: _Cut, *, strict: bool) -> list[RunLog]:
    revivable = []
    for child in dict.fromkeys(child.id for child in cut.still_open.children.values() if not child.detached):
        found = await logs.read(node, child, unfinished_too=False)
        if found is None or found.row.parent != row.id:
            continue
        if _can_be_revived(found):
            revivable.append(found)
        elif strict and not found.row.status.finished:
            raise WrongState(
                f"run {row.id!r} cancelled its child {child!r}, which has not ended yet; retry once it has"
            )
    return revivable


def _can_be_revived(child: RunLog) -> bool:
    if child.row.status is not Status.CANCELLED:
        return child.row.status is Status.FAILED
    ending = history.first_ending(event for _, event in history.effective(child.log))
    return isinstance(ending, ev.RunCancelled) and ending.setback is not None  # a forced cancel is final


def _refuse_if_compensated(run: str, dropped: list[ev.Event]) -> None:
    begun = {event.entity for event in dropped if isinstance(event, ev.StepStarted)}
    ran = [
        f"step {e.name!r}"
        for e in dropped
        if isinstance(e, ev.StepCreated) and e.entity in begun and not e.handler
    ]
    ran += [f"child {e.workflow!r}" for e in dropped if isinstance(e, ev.ChildCreated)]
    if ran:
        raise WrongState(
            f"run {run!r} ran {', '.join(ran[:5])} after its failure, and a retry would not undo that; "
            "if that is safe, use retry(force=True), or --force on the command line"
        )


# Rewind and fork


async def rewind(node: Node, id: str, to: str, keep: Keep, dry_run: bool) -> list[StepInfo]:
    while True:
        run, cut, rewound = await _plan_rewind(node, id, to, keep, "rewound")
        if run.row.ending and (parent := await _waiting_parent(node, run.row)):
            raise WrongState(f"run {parent!r} has taken the result of run {id!r}; rewind that run instead")
        if cut.shares_a_token:
            raise WrongState(
                f"run {id!r} cannot be rewound to {to}, where two of its hooks would hold one token; "
                "choose another call"
            )
        children = await _retries(node, await _revivable(node, run.row, cut, strict=True), force=False)
        with contextlib.suppress(logs.LogReplaced, Moved):
            shown = await step_infos.with_values(node, run.row, cut.set_aside)
            if not dry_run:
                await node.storage.write(RetryRun([*children, await _reopening(node, run, cut, rewound)]))
            return shown


async def fork(
    node: Node, registry: Registry, id: str, at: str, keep: Keep, new_id: str, version: int | None
) -> RunRow:
    while True:
        run, cut, rewound = await _plan_rewind(node, id, at, keep, "forked")
        row, still_open = run.row, cut.still_open
        across = [f"hook-{each}" for each in still_open.hooks] + [f"step-{each}" for each in still_open.steps]
        across += [f"child-{entity}" for entity in still_open.children]
        if across:
            raise WrongState(
                f"run {id!r} cannot be forked at {at}, where {', '.join(across[:5])} would be open in both "
                "runs; choose an earlier call, or rewind"
            )
        if version and version != row.version and not await registry.outline(node, row.workflow, version):
            raise NotFound(
                f"no node has ever registered version {version} of {row.workflow!r}; start a worker with it"
            )
        rewound.forked_from = id
        answers = await _pass_over_requests(node, run, cut, rewound, all=True)
        try:
            rows = [entry async for page in logs.pages(node, row) for entry in page]
        except logs.LogReplaced:
            continue
        request = Create(new_id, row.workflow, version or row.version, node.codec.pack([rewound]))
        request.labels, request.priority = row.labels, row.priority
        request.epoch = int(digest(rewound.secret, "epoch")[:12], 16)
        if any(type(event) is ev.RequestReceived for event in run.log):
            answers |= _first_answers(id, events_of(rows, node.codec))
        copied = [(entry.position, entry.events) for entry in rows]
        receipts = _receipts(node, new_id, answers)
        request.forked = Forked(id, copied, row.settled, cut.ended, row.attributes, receipts)
        if row.data is not None and (stored := await node.storage.read(queries.Versions(id, ()))):
            request.data = node.codec.pack(Boxed(Raw(document_of(stored.data, node.codec).json)))
        node.expect(request.workflow, request.version)
        created = await node.storage.write(request)
        if not created.new:
            raise Duplicate(f"run {new_id!r} exists; choose another id for the fork")
        return created.row


async def _plan_rewind(
    node: Node, id: str, to: str, keep: Keep, done: str
) -> tuple[RunLog, _Cut, ev.RunRewound]:
    if (run := await logs.read(node, id)) is None:
        raise no_run(id)
    if run.row.machine:
        raise WrongState(f"run {id!r} is a machine, and only a workflow's run can be {done}")
    _check_room(run, done)
    entries = history.effective(run.log)
    chosen = step_infos.find(step_infos.calls_in(entries, ended=True), to, id)
    cut = _cut(entries, ev.Setback(chosen.created_at, chosen.created.entity - 1))
    await _refuse_if_running(node, run.row, cut.calls.values(), done)
    if isinstance(chosen.created, ev.StepCreated) and chosen.created.handler:
        raise WrongState(
            f"{chosen.info.id} of run {id!r} is its failure handler, which its body did not call"
        )
    steps = [event for event in run.log if isinstance(event, ev.StepCreated)]
    if unknown := {name for name in keep if keep[name]} - {step.name for step in steps}:
        known = ", ".join(sorted({repr(step.name) for step in steps})[:20]) or "none"
        raise NotFound(f"run {id!r} has called no step {min(unknown)!r} to keep; it has called: {known}")
    once = {step.entity for step in steps if step.name in keep or step.transactional}
    if not isinstance(chosen.created, ev.StepCreated) or chosen.created.name not in keep:
        once.discard(chosen.created.entity)
    # A call that has taken over a key stands for one that may have begun.
    begun = [call for call in cut.set_aside if call.attempts or getattr(call.created, "key", None)]
    secret, now = node.host.secret(), node.host.now()
    rewound = ev.RunRewound(cut.setback, *_restart(node, run), forced=True, secret=secret, at=now)
    earlier = [event for _, event in entries if 0 < event.entity < chosen.created.entity]
    rewound.last_kept = max((e.entity for e in earlier if ev.RULES[type(e)].kind != "wait"), default=0)
    rewound.boundary = chosen.created.boundary
    aside = _left_aside(run.log, entries) + _aside(run.log, begun)
    rewound.aside = [replace(each, kept=True) for each in aside if each.entity in once]
    rewound.unfinished = _aside(run.log, cut.unfinished)
    return run, cut, rewound


async def _refuse_if_running(node: Node, row: RunRow, calls: Iterable[Call], done: str) -> None:
    running = [call.info for call in calls if call.status == "running" and not call.spawned]
    if row.ending:  # its log hears no more of its children, and they may have outlived it
        ids = [info.child for info in running if info.child]
        children = await node.storage.read(queries.Find(RUNS, [("id", "in", ids)]))
        alive = {child.id for child in children if child.parent == row.id and not child.ending}
        running, remedy = [info for info in running if info.child in alive], "let that finish, or cancel it"
    else:
        running = [info for info in running if info.child or row.tasks or row.status is Status.BUSY]
        remedy = "pause the run and let that finish, or cancel the run"
    if running:
        raise WrongState(
            f"run {row.id!r} cannot be {done} while {running[0].id} ({running[0].name}) is running; {remedy}"
        )


async def _waiting_parent(node: Node, row: RunRow) -> str | None:
    watchers = await node.storage.read(queries.Find(RUNS, [("id", "in", [id for id, _ in row.watchers])]))
    return next((each.id for each in watchers if is_watcher(each, row)), None)


# What all three share


def _check_room(run: RunLog, done: str) -> None:
    if len(run.log) >= checks.MAX_EVENTS - 1 and not run.row.machine:
        raise WrongState(f"the log of run {run.row.id!r} is full, so it cannot be {done}; start a new run")


def _restart(node: Node, run: RunLog) -> tuple[int, float | None]:
    """The first new entity, and the deadline that gives the run's timeout its whole time again."""
    started = next((event for event in run.log if isinstance(event, ev.RunStarted)), None)
    deadline = node.host.now() + (started.deadline - started.at) if started and started.deadline else None
    first = max(getattr(event, "first", 0) for event in run.log)
    return max(first, 1 + max(event.entity for event in run.log)), deadline


def _aside(log: list[ev.Event], calls: list[Call]) -> list[ev.Aside]:
    keys = history.idempotency_keys(log)
    steps = [call.created for call in calls if isinstance(call.created, ev.StepCreated)]
    return [ev.Aside(step.entity, keys[step.entity]) for step in steps if not step.handler]


def _kept_keys(log: list[ev.Event]) -> set[str]:
    """What a rewind keeps stays so until the next rewind."""
    last = next((event for event in reversed(log) if isinstance(event, ev.RunRewound)), None)
    return set() if last is None else {each.key for each in last.aside}


def _left_aside(log: list[ev.Event], entries: list[history.Entry]) -> list[ev.Aside]:
    """What the last reopening set aside, and no call has taken over since."""
    last = next((event for event in reversed(log) if isinstance(event, ev.RunRetried)), None)
    taken = {event.key for _, event in entries if isinstance(event, ev.StepCreated)}
    return [] if last is None else [each for each in last.aside if each.key not in taken]


async def _pass_over_requests(
    node: Node, run: RunLog, cut: _Cut, event: ev.RunRetried, *, all: bool
) -> dict[str, Answer]:
    """A request is handled once. Marks those that the body is not to get again, and returns their answers.

    Without `all`, as for a run that has not ended, those that are still waiting go on waiting.
    """
    row, names = run.row, {e.message: e.name for e in run.log if isinstance(e, ev.RequestReceived)}
    if row.ending and row.inbox_head > row.inbox_read:
        inbox = await node.storage.read(queries.Find(MAIL, [("run", "=", row.seq)]))
        names |= {mail.id: "…" for mail in inbox if mail.kind is Kind.ASK}
    taken = {e.message for e in run.log if isinstance(e, ev.RequestTaken)}
    set_aside = {e.message for e in cut.dropped if isinstance(e, ev.RequestTaken | ev.RequestRefused)}
    answered = {e.message for e in run.log if isinstance(e, ev.RequestAnswered | ev.RequestRefused)}
    event.passed_over = [
        message for message in names if message in set_aside or (all and message not in taken)
    ]
    unanswered = [message for message in event.passed_over if message not in answered]
    unanswered += [
        message for message in names if row.ending and message in taken and message not in answered
    ]
    return {
        message: cancelled_request(row.id) if message in taken else refused_request(row.id, names[message])
        for message in unanswered
    }


def _first_answers(run: str, log: Iterable[ev.Event]) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    for event in log:
        if isinstance(event, ev.RequestAnswered):
            answers.setdefault(event.message, event.answer)
        elif isinstance(event, ev.RequestRefused):
            answers.setdefault(event.message, refused_request(run, event.name))
    return answers


def _receipts(node: Node, run: str, answers: dict[str, Answer]) -> list[tuple[str, Raw]]:
    return [(receipt_key(run, message), node.codec.pack(answer)) for message, answer in answers.items()]


async def _reopening(node: Node, run: RunLog, cut: _Cut, event: ev.RunRetried) -> Reopening:
    row, pack = run.row, node.codec.pack
    answers = await _pass_over_requests(node, run, cut, event, all=bool(row.ending))
    receipts = _receipts(node, row.id, answers)
    tokens = {token_name(hook.token, hook.web): entity for entity, hook in cut.still_open.hooks.items()}
    unfinished = None if row.status.finished else (*birth(row), row.generation)
    ended = [] if row.machine else cut.ended
    return Reopening(row.id, row.epoch, row.head, pack([event]), tokens, ended, unfinished, receipts)
