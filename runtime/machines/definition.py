"""`Machine`: a run that is declared as states and transitions."""

from collections.abc import Sequence

from perdure.core.checks import Duration
from perdure.definitions.startable import Startable
from perdure.machines.interpreter import Interpreter
from perdure.machines.parts import Catch, On, State, Tasks
from perdure.machines.spec import MachineSpec


class Machine(Startable):
    """A run whose place is a named state and whose memory is one versioned JSON document.

    The first of `states` is the initial one. `schema` is a type that the document must fit after each
    change. `on_cancel`, `on_complete` and `on_timeout` run when the machine is stopped in that way;
    `on_cancel` also runs after `run.fail()`. `on_update` runs after each update. The `shared` transitions
    and `catch` apply in every state that is not final.

    Raises `Invalid` for a wrong part, an unknown state, or a state that nothing leads to.
    """

    _spec: MachineSpec

    def __init__(
        self,
        name: str,
        states: Sequence[State],
        *,
        version: int = 1,
        schema: object = None,
        shared: Sequence[On] = (),
        on_update: Tasks = (),
        on_cancel: Tasks = (),
        on_complete: Tasks = (),
        timeout: Duration | None = None,
        on_timeout: Tasks = (),
        catch: Catch | Sequence[Catch] = (),
    ) -> None:
        hooks = {"update": on_update, "cancel": on_cancel, "complete": on_complete, "timeout": on_timeout}
        super().__init__(MachineSpec(name, states, version, schema, shared, hooks, timeout, catch))
        self._spec.new_behaviour = Interpreter

    def mermaid(self) -> str:
        """The machine as a Mermaid state diagram."""
        alias = {name: f"s{index}" for index, name in enumerate(self._spec.states)}
        lines = [f'state "{_escaped(name)}" as {alias[name]}' for name in alias] + ["[*] --> s0"]
        lines += [
            f"{alias[source]} --> {alias[to]}: {_escaped(label)}" for source, to, label in self._spec.edges()
        ]
        lines += [f"{alias[state.name]} --> [*]" for state in self._spec.states.values() if state.final]
        return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or char in " _.,-" else f"#{ord(char)};" for char in text)
