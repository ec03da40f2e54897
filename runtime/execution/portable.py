"""Makes a call again from what `StepInvocation.portable` gave, on another node or in a child process."""

from typing import Any

from msgspec import Raw, json

from perdure.core.log.events import RunFailed
from perdure.core.run.decision import RemoteCall
from perdure.core.signature import NO_ARGUMENTS
from perdure.core.values import NULL
from perdure.definitions.steps import StepInvocation, StepSpec
from perdure.workflows.lifecycle import HandlerInvocation


def invocation_from(step: StepSpec, form: str, values: list[Raw]) -> StepInvocation:
    if form == "call":
        return StepInvocation(step, values[0], ())
    if form == "handler":
        made = HandlerInvocation(step, NO_ARGUMENTS, ())
        made.failed, made.run, made.workflow = json.decode(values[0], type=tuple[RunFailed, str, str])
        return made
    from perdure.machines import tasks  # most programs have no machine

    return (tasks.CheckInvocation if form == "check" else tasks.TaskInvocation)(step, *values)


def invocation_of(step: StepSpec, call: RemoteCall) -> StepInvocation:
    """For a remote step. The function is this node's, and the options are those that the caller had."""
    invocation = invocation_from(step, call.form, call.values)
    invocation.timeout, invocation.heartbeat = call.timeout, call.heartbeat
    invocation.wait_on_cancel = call.wait_on_cancel
    return invocation


def result_of(invocation: StepInvocation, stored: Raw) -> Any:
    """The result as an object again. Only a plain call's `None` is bound by the step's annotation."""
    if stored == NULL and invocation.portable()[0] != "call":
        return None
    signature = invocation.step.signature
    return signature.result.decode(stored, signature.result_title)
