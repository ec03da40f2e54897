"""What a pause does to a turn. It is not in the log, since it changes when things happen and not what.

A paused run still records its mail and its steps' outcomes. It starts no step, fires no timer, and stands in
no line. A paused workflow's commands also wait, so it starts no child and does not end. A paused step holds
only its own calls, and the timers of the runs that have come to it.
"""

from perdure.core.ledger.records import step_pause, workflow_pause
from perdure.core.ledger.requests import RETRIED_RUNS_PLACE
from perdure.core.log.effects import DEADLINE, START
from perdure.core.run.turn import Turn


def begin_turn(turn: Turn) -> None:
    state, effects = turn.state, turn.effects
    turn.paused = state.cursor.paused or workflow_pause(state.run.workflow) in turn.inputs.pauses.paused
    if turn.paused:  # even in a cancel's clean-up, which an overdue timeout would cut short at once
        effects.timers.clear(DEADLINE)
    elif state.was_paused and effects.open.deadline is not None:
        effects.timers.set(DEADLINE, effects.open.deadline)
    hold_steps(turn)


def hold_steps(turn: Turn) -> None:
    """Sorts the steps that could start into those that are ready and those that are held."""
    state, effects, paused = turn.state, turn.effects, turn.inputs.pauses.paused
    steps, all_held = effects.open.steps, turn.stands_still
    could_start = [entity for entity in state.held | effects.ready | state.in_line if entity in steps]
    held = {entity: None for entity in could_start if all_held or step_pause(steps[entity].name) in paused}
    if held:  # the first in a rate's line keeps a timer for all, which a held run would not
        held |= {entity: None for entity in could_start if steps[entity].gated}
    leaving = [entity for entity in held if steps[entity].gated and entity not in state.held]
    waits_to_go_on = not effects.open.started or effects.held_back is not None
    if all_held and waits_to_go_on and (START in state.in_line or state.loaded) and state.behaviour.gates():
        leaving.append(START)
    for entity in leaving:
        turn.extras.returned.append(
            RETRIED_RUNS_PLACE if entity == START and effects.open.started else entity
        )
        if entity in state.in_line:
            del state.in_line[entity]
            effects.timers.clear(entity)
    created = effects.open.created
    if leaving and not effects.open.started and created is not None and created.start_at is not None:
        effects.timers.set(START, created.start_at)  # a `wake` may have taken it to the line
    effects.ready = {
        entity: None for entity in could_start if entity not in held and entity not in state.in_line
    }
    state.held = held
    state.was_paused = turn.paused or bool(held)


def held_by(turn: Turn) -> tuple[str, ...]:
    """The pauses of a workflow or of steps whose end must wake the run."""
    steps = turn.effects.open.steps
    held = () if turn.restarts else turn.state.held  # continuing as new leaves no step to hold
    names = [workflow_pause(turn.state.run.workflow), *(step_pause(steps[entity].name) for entity in held)]
    return tuple(name for name in dict.fromkeys(names) if name in turn.inputs.pauses.paused)


def mail_comes_first_until(turn: Turn) -> float:
    """Timers that fell due in a pause fire after the mail that came in it, even if no node was up then."""
    resumed = turn.inputs.pauses.resumed
    steps = turn.effects.open.steps.values() if resumed else ()
    names = {workflow_pause(turn.state.run.workflow), *(step_pause(step.name) for step in steps)}
    return max(turn.state.cursor.resumed_at, *(resumed.get(name, 0.0) for name in names))
