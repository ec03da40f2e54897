"""How a node finds the runs that it owns and has no actor for."""

from types import SimpleNamespace

from perdure.actors.services.claims import Claims
from perdure.core.ledger.records import definition_name
from perdure.core.ledger.starts import new_row
from perdure.storage import MemoryStore
from perdure.storage.store import Locked
from tests.storage.rig import create


async def test_a_run_that_is_locked_when_its_owner_looks_for_it_is_taken_up_at_the_next_sweep():
    row, adopted = new_row(create("r"), 1, 0.0), []
    outcomes = [Locked("locked", 0.0), [row]]
    node = SimpleNamespace(id="n", definitions=[definition_name(row.workflow, row.version)])
    storage = SimpleNamespace(store=MemoryStore(), submit=lambda request, reply: reply(outcomes.pop(0)))
    directory = SimpleNamespace(looks_after=lambda run, epoch: False, adopt=adopted.append)
    claims = Claims(node, storage, directory, slots=None)
    claims.open = claims.needs_reconcile = True
    await claims.reconcile()
    assert adopted == []
    await claims.reconcile()
    assert adopted == [row]
