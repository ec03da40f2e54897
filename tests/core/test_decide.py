"""A turn is a function of state, inputs and the time. These tests have no event loop, store or node."""

import asyncio
import contextlib

import pytest
from msgspec import Raw
from msgspec.structs import replace

from perdure import Hook, Limit, Retry, Status, receive, step, workflow
from perdure.core.blame import Restriction, Suspicion
from perdure.core.codec import Codec
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import Stored
from perdure.core.ledger.records import LogRow, MailRow
from perdure.core.ledger.starts import new_row
from perdure.core.log import events as ev
from perdure.core.messages import KINDS, Kind, MessageContent
from perdure.core.run import decide, settling
from perdure.core.run.creation import creation
from perdure.core.run.decision import Inputs, Message, StepOutcome
from perdure.core.run.replay import Replay
from perdure.definitions.startable import spec_of
from perdure.sql import transactional

CODEC = Codec()


@step(retry=Retry(attempts=2, delay=10, jitter=0.5))
async def work(number: int) -> int:
    return number


@workflow
async def sequence() -> int:
    return await work(1) + await work(2)


@workflow
async def fan_out() -> list[int]:
    return await asyncio.gather(work(1), work(2), work(3))


@workflow
async def approval() -> str:
    try:
        return await receive("verdict", str, timeout=60)
    except TimeoutError:
        return "late"


@workflow
async def limited() -> int:
    return await work.options(concurrency=Limit(1))(1)


@workflow(concurrency=Limit(1))
async def one_at_a_time() -> int:
    return await work.options(retry=Retry(attempts=1))(1)


@step(retry=Retry(attempts=1))
@transactional(contextlib.nullcontext)
async def debit(connection, cents: int) -> int:
    return cents


@workflow
async def debits() -> list[int]:
    return await asyncio.gather(debit(1), debit(2))


@workflow
async def hooked() -> int:
    async with Hook(int, token="door") as hook:
        return await hook.receive()


class Player:
    """Plays the turns of one run, and takes each decision as committed."""

    def __init__(self, definition):
        start = creation(
            CODEC, id="r", workflow=definition.name, version=1, machine=False, args=Raw(b"{}"),
            options=ev.Options(), secret="s", now=100.0,
        )  # fmt: skip
        self.definition, self.row, self.running = definition, new_row(start, 1, 100.0), {}
        self.row.owner, self.row.head, self.log = "n", 1, [LogRow(1, 1, start.events)]
        self.state = None
        self.load()

    def load(self, **fields):
        if self.state is not None:
            self.close()
            self.row.head, self.row.settled = self.state.cursor.head, self.state.cursor.settled
        replay = Replay(spec_of(self.definition), Stored(replace(self.row, **fields), self.log), CODEC)
        assert replay.advance()
        self.state = replay.state

    def turn(self, now, *mailbox, outcome=None, free_slots=10, **inputs):
        inputs = Inputs(mailbox, running=self.running, free_slots=free_slots, **inputs)
        decision = decide.decide(self.state, inputs, now)
        if decision.append is not None:
            granted = outcome.granted if outcome else ()
            won = [(1, CODEC.pack([decision.permit_requests[entity]])) for entity in granted]
            for count, events in (*decision.append.entries, *won):
                self.log.append(LogRow(1, self.log[-1].position + count, events))
            decide.committed(self.state, decision, outcome or q.Appended(), now)
        self.running = {e: task for e, task in self.running.items() if e not in decision.drop}
        self.running |= {task.entity: task for task in decision.start}
        return decision

    def retry(self, failed, first, unfinished):
        retried = ev.RunRetried(failed.setback, first, unfinished=unfinished, at=failed.at)
        self.log.append(LogRow(1, self.log[-1].position + 1, CODEC.pack([retried])))
        self.state.cursor.head += 1

    def close(self):
        self.state.behaviour.close()


@pytest.fixture
def play():
    players = []
    yield lambda definition: players.append(Player(definition)) or players[-1]
    for player in players:
        player.close()


def types(decision):
    return [ev.type_name(event) for event in decision.events]


def stored(decision):
    return decision.append.status, decision.append.wake_at


def signal(at, number=1):
    return MailRow(1, number, Kind.SIGNAL, at, "m", body=CODEC.pack(MessageContent("verdict", Raw(b'"yes"'))))


def test_a_steps_result_and_the_next_steps_start_are_one_decision(play):
    run = play(sequence)
    first = run.turn(100.0)
    assert types(first) == ["run_started", "step_created", "step_started"]
    assert stored(first) == (Status.BUSY, q.NOW)
    second = run.turn(101.0, StepOutcome(first.start[0], 101.0, Raw(b"1")))
    assert types(second) == ["step_completed", "step_created", "step_started"]
    assert (second.drop, [task.entity for task in second.start], second.append.head) == ([1], [2], 4)
    last = run.turn(102.0, StepOutcome(second.start[0], 102.0, Raw(b"2")))
    assert bytes(last.ending.result) == b"3" and stored(last) == (Status.COMPLETED, None)


def test_a_turn_with_nothing_new_writes_nothing(play):
    run = play(approval)
    assert stored(run.turn(100.0)) == (Status.WAITING, 160.0)
    assert run.turn(159.0).append is None


def test_a_failure_is_followed_by_a_back_off_that_the_outcomes_jitter_decides(play):
    run = play(sequence)
    [task] = run.turn(100.0).start
    failed = run.turn(101.0, StepOutcome(task, 101.0, error=KeyError("x"), jitter=0.0))
    assert (types(failed), stored(failed)) == (["step_retrying"], (Status.WAITING, 106.0))
    assert "the next is in 5 s" in failed.warnings[0]
    [again] = run.turn(106.0).start
    assert (again.attempt, again.execution) == (2, 2)
    last = run.turn(107.0, StepOutcome(again, 107.0, error=KeyError("y")))
    assert types(last) == ["step_failed", "run_failed"] and last.errors[0][0] is last.ending.error


def test_the_outcome_of_an_attempt_that_is_no_longer_the_runs_is_ignored(play):
    run = play(sequence)
    [task] = run.turn(100.0).start
    assert run.turn(101.0, StepOutcome(replace(task), 101.0, Raw(b"9"))).append is None


def test_steps_start_as_far_as_there_are_slots(play):
    run = play(fan_out)
    first = run.turn(100.0, free_slots=2)
    assert (len(first.start), first.wants_slot) == (2, True)
    second = run.turn(100.0, free_slots=1)
    assert ([task.entity for task in second.start], second.wants_slot) == ([3], False)


@pytest.mark.parametrize(("sent_at", "result"), [(159.0, b'"yes"'), (161.0, b'"late"')])
def test_mail_comes_before_a_timer_only_if_it_was_sent_before(play, sent_at, result):
    run = play(approval)
    run.turn(100.0)
    decision = run.turn(500.0, inbox=[signal(sent_at)])
    assert bytes(decision.ending.result) == result
    assert decision.append.inbox_read == 1 and decision.append.ordered


@pytest.mark.parametrize(("sent_at", "result"), [(159.0, b'"yes"'), (161.0, b'"late"')])
def test_a_message_from_the_same_node_comes_before_a_timer_only_if_it_was_sent_before(play, sent_at, result):
    run = play(approval)
    run.turn(100.0)
    verdict = Message(Kind.SIGNAL, "m", MessageContent("verdict", Raw(b'"yes"')), None, sent_at)
    assert bytes(run.turn(500.0, verdict).ending.result) == result


def test_nothing_overtakes_the_rest_of_a_long_inbox(play):
    run = play(approval)
    run.turn(100.0)
    cancel = Message(Kind.CANCEL, "c", MessageContent(), None, 500.0)
    decision = run.turn(500.0, cancel, inbox=[signal(150.0)], more_mail=True)
    assert (types(decision), decision.left, decision.append.ordered) == (["hook_received"], [cancel], False)


def test_a_cancelled_step_is_recorded_only_once_it_has_stopped(play):
    run = play(sequence)
    [task] = run.turn(100.0).start
    asked = run.turn(101.0, Message(Kind.CANCEL, "c", MessageContent(reason="why"), None, 101.0))
    assert (types(asked), asked.cancel, stored(asked)) == (["stop_requested"], (task,), (Status.BUSY, q.NOW))
    assert types(run.turn(102.0, StepOutcome(task, 102.0, cancelled=True))) == [
        "step_cancelled",
        "run_cancelled",
    ]


@pytest.mark.parametrize(("executor", "recalls"), [("remote", [(1, "drop")]), (None, [])])
def test_a_cancelled_step_that_is_not_waited_for_is_recalled_if_it_is_remote(play, executor, recalls):
    @workflow
    async def hasty() -> int:
        return await work.options(executor=executor, wait_on_cancel=False)(1)

    run = play(hasty)
    run.turn(100.0)
    decision = run.turn(101.0, Message(Kind.CANCEL, "c", MessageContent(), None, 101.0))
    assert types(decision)[:2] == ["stop_requested", "step_cancelled"]
    assert (decision.append.extras or q.Extras()).recalls == recalls


@pytest.mark.parametrize(
    ("found", "events"), [(settling.NO_RESULT, ["step_failed"]), (Raw(b"1"), ["step_completed"])]
)
def test_a_transactional_steps_failure_waits_for_what_its_database_holds(play, found, events):
    run = play(debits)
    first, _ = run.turn(100.0).start
    failed = run.turn(101.0, StepOutcome(first, 101.0, error=KeyError("x")))
    [asking] = failed.start
    assert (types(failed), asking.idempotency_key) == ([], first.idempotency_key)
    assert types(run.turn(102.0, StepOutcome(asking, 102.0, found))) == events


def test_asking_a_transactional_steps_database_takes_a_slot(play):
    run = play(debits)
    failures = [StepOutcome(task, 101.0, error=KeyError("x")) for task in run.turn(100.0).start]
    turns = [run.turn(101.0, *failures, free_slots=0), *(run.turn(101.0, free_slots=1) for _ in range(2))]
    assert [[task.entity for task in each.start] for each in turns] == [[], [1], [2]]
    assert [each.wants_slot for each in turns] == [True, True, False]


@pytest.mark.parametrize("paused", [False, True])
def test_a_retried_run_asks_for_its_permit_again_unless_it_is_paused(play, paused):
    run = play(one_at_a_time)
    run.turn(100.0, outcome=q.Appended(granted=[0]))
    [task] = run.turn(100.0).start
    failed = run.turn(101.0, StepOutcome(task, 101.0, error=KeyError("x"))).ending
    run.retry(failed, first=2, unfinished=[ev.Aside(1, task.idempotency_key)])
    run.load(paused=paused)
    decision = run.turn(102.0)
    assert decision.start == []
    assert [each.entity for each in decision.append.extras.permit_requests] == ([] if paused else [0])


def test_a_step_that_gets_no_permit_does_not_start_until_it_is_called(play):
    run = play(limited)
    assert run.turn(100.0).start == []
    assert stored(run.turn(100.0)) == (Status.WAITING, None)
    called = run.turn(
        105.0, inbox=[MailRow(1, 1, Kind.PERMIT, 105.0, entity=1)], outcome=q.Appended(granted=[1])
    )
    assert [task.entity for task in called.start] == [1]


def test_a_delivery_reaches_only_a_hook_that_has_won_its_token(play):
    run = play(hooked)
    [claim] = run.turn(100.0, outcome=q.Appended(claims=[True])).append.extras.claims
    stray, right = (
        Message(Kind.DELIVERY, name, MessageContent(payload=Raw(b"7")), name, 101.0)
        for name in ("x", claim.name)
    )
    decision = run.turn(101.0, stray, right)
    assert (decision.undeliverable, decision.taken, bytes(decision.ending.result)) == (
        (stray,),
        [right],
        b"7",
    )


def test_after_a_reload_an_attempt_that_runs_here_is_kept_and_an_orphan_starts_again(play):
    run = play(fan_out)
    run.turn(100.0)
    del run.running[2]
    run.load(orphaned=True)
    decision = run.turn(110.0)
    assert types(decision) == ["step_retrying", "step_started"] and decision.drop == []
    assert [(task.entity, task.attempt, task.execution) for task in decision.start] == [(2, 1, 2)]


def test_under_a_restriction_only_the_step_on_trial_starts_and_a_convicted_one_fails(play):
    run = play(fan_out)
    run.turn(100.0)
    run.running = {}
    run.load(orphaned=True)
    decision = run.turn(110.0, restriction=Restriction(True, Suspicion(2, 1.0), {("r", 3)}, (), "r"))
    assert ([task.entity for task in decision.start], decision.held) == ([3], [1, 2])
    run.running = {}
    run.load(orphaned=True)
    decision = run.turn(120.0, restriction=Restriction(True, Suspicion(5, 1.0, convicted=3), (), (), "r"))
    assert decision.ending.error.name == "Abandoned"


def test_every_kind_of_message_has_a_treatment_and_one_handler():
    assert set(KINDS) == set(Kind)
    assert sorted([*decide._ON_MESSAGE, *decide._ON_LEDGER_MAIL]) == sorted(Kind)
