"""What deaths add up to, and the order in which suspects are tried."""

import pytest

from perdure.core import blame
from perdure.core.blame import BODY, Death, Trial, plan_trials, trial_of


def assess(run, deaths):
    return blame.assess(run, deaths, now=100)


UNTRIED = Death(lasted=1000)


def during(*suspects, alone=True, **fields):
    return Death(1, Trial(suspects, alone and len(suspects) == 1), **fields)


def test_one_death_makes_no_suspect_and_no_number_of_them_convicts_without_a_trial():
    assert assess("a", [UNTRIED]) is None
    assert assess("a", [UNTRIED] * 30).convicted is None


@pytest.mark.parametrize(
    ("deaths", "convicted"),
    [
        ([during(("a", 3))] * 3, 3),
        ([during(("a", BODY))] * 3, BODY),
        ([during(("a", 3))] * 2, None),
        ([during(("a", 3)), during(("a", 3)), UNTRIED, during(("a", 3))], None),
        ([during(("a", 3)), during(("a", 4)), during(("a", 3))], None),
        ([during(("a", 3)), during(("b", 1))] * 2 + [during(("a", 3))], 3),
        ([Death(1, Trial((("a", 3),), open=True))] * 20, None),
        ([during(("b", 3))] * 9, None),
        ([during(("a", 3), ("b", 1))] * 9, None),
        ([during(("a", 3), alone=False)] * 7, None),
        ([during(("a", 3), alone=False)] * 8, 3),
    ],
)
def test_only_deaths_in_a_row_in_its_own_trial_convict_a_suspect(deaths, convicted):
    assert assess("a", [UNTRIED, UNTRIED, *deaths]).convicted == convicted


def test_a_trial_doubles_with_each_death_outside_one_until_another_run_is_caught():
    assert [assess("a", [UNTRIED] * count).trial_seconds for count in (2, 3, 6)] == [1, 2, 16]
    assert assess("a", [UNTRIED] * 6 + [Death(lasted=1.5)]).trial_seconds == 3
    assert assess("a", [UNTRIED] * 6 + [during(("a", 1))]).trial_seconds == 16
    assert assess("a", [UNTRIED] * 2 + [Death(9, Trial((("b", 1),)))]).trial_seconds == 2
    assert assess("a", [UNTRIED] * 6 + [during(("b", 1))]).trial_seconds == 1


def test_the_error_says_when_the_process_was_blocked_and_not_dead():
    deaths = [during(("a", 1), blocked=True), during(("a", 1), blocked=True), during(("a", 1))]
    assert "step 'x' held the GIL" in str(assess("a", deaths).error("step 'x'"))
    assert "died under step 'x' 3 times" in str(assess("a", [during(("a", 1))] * 3).error("step 'x'"))


@pytest.mark.parametrize("culprit", [0, 77, 199])
def test_one_culprit_among_two_hundred_is_found_in_a_few_deaths(culprit):
    suspects, deaths = [(f"r{n}", 1) for n in range(200)], [UNTRIED, UNTRIED]
    while True:
        suspicions = {run: assess(run, deaths) for run, _ in suspects}
        if convicted := [run for run, each in suspicions.items() if each.convicted]:
            break
        trials = plan_trials(suspects, suspicions)
        assert sorted(each for trial in trials for each in trial) == sorted(suspects) and len(trials) <= 8
        deaths.append(during(*next(trial for trial in trials if suspects[culprit] in trial)))
    assert convicted == [f"r{culprit}"] and len(deaths) <= 8


def test_a_verdict_waits_until_the_deaths_behind_it_are_certain():
    strikes = [during(("a", 1), certain_at=at) for at in (90, 130, 145)]
    assert assess("a", strikes).verdict_in == 45
    strikes[2].blocked = True
    assert assess("a", strikes).verdict_in == 30
    assert assess("a", [during(("a", 1), certain_at=99)] * 3).verdict_in == 0


def test_a_long_trial_is_open_to_other_runs_until_three_deaths_point_at_its_suspect():
    suspects, deaths, trials = (("a", 1),), [UNTRIED] * 8, []
    for _ in range(5):
        trials.append(trial_of(suspects, {"a": assess("a", deaths)}, idle=True))
        deaths.append(Death(1000, trials[-1]))
    assert [(each.open, each.alone) for each in trials] == [(True, False)] * 3 + [(False, True)] * 2


def test_a_conviction_outlives_a_death_in_another_runs_trial():
    assert assess("a", [during(("a", 1))] * 3 + [during(("b", 1), alone=False)]).convicted == 1


def test_culprits_that_take_turns_in_open_trials_each_get_a_closed_one():
    deaths = [Death(5, Trial(((run, 1),), open=True)) for run in "ab" * 3]
    assert all(assess(run, deaths).may_hold_node for run in "ab")


def test_a_run_caught_in_the_act_keeps_its_long_trial_when_another_is_caught():
    missed, another = [UNTRIED] * 5, during(("b", 1))
    assert assess("a", [*missed, another]).trial_seconds == 1
    assert assess("a", [*missed, during(("a", 1)), another]).trial_seconds == 8


def test_a_remote_steps_verdict_waits_until_the_deaths_behind_it_are_certain():
    deaths = [Death(1, certain_at=at) for at in (60, 70, 90, 130, 145)]
    assert blame.assess_remote_step(3, deaths, now=100).verdict_in == 45
    certain = blame.assess_remote_step(3, deaths, now=145)
    assert (certain.convicted, certain.verdict_in) == (3, 0)
