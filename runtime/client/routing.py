"""The sender's side of `send`: down to the deepest open subflow, and back up as subflows end."""

from perdure.actors.node import Node
from perdure.core.codec import digest
from perdure.core.errors import NotFound, WrongState
from perdure.core.failures import record_of
from perdure.core.ledger.queries import Listing
from perdure.core.messages import Answer, Kind, MessageContent


async def send(node: Node, run: str, content: MessageContent, id: str | None) -> None:
    """Returns once the transition is accepted or, if its sender waits, once all that it set off rests."""
    path, ids, gone, refusal = [run], [id], set[str](), ""
    while True:
        try:
            answer = await node.send(path[-1], Kind.SEND, content, ids[-1])
        except (WrongState, NotFound) as error:
            if record_of(error) is not None:  # a check raised it, so it says nothing of the run
                raise
            ended = len(path) > 1 and path[-1] not in gone and await _has_ended(node, path[-1], id)
            if ended:  # since its parent named it
                gone.add(child := path.pop())
                # Under the same id the parent would repeat its answer, and name this child again.
                ids[-2:] = [ids[-2] and digest(ids[-2], child)]
                await _probe(node, path[-1], after_its_mail=True)
                continue
            if isinstance(error, NotFound) and refusal:  # the name is known further up
                raise WrongState(refusal) from None
            raise
        if not answer.forward or answer.child is None:
            break
        path.append(answer.child)
        ids.append(ids[-1])
        refusal = answer.reason or refusal
    if content.wait and (answer.child is not None or len(path) > 1):
        await _await_rest(node, path)


async def _await_rest(node: Node, path: list[str]) -> None:
    """Follows the open subflows down, and comes back up from each that has ended."""
    seen, climbing = set(path), False
    while path:
        answer = await _probe(node, path[-1], after_its_mail=climbing)
        climbing = answer is None
        if answer is None:
            path.pop()
        elif answer.child is None or answer.child in seen:
            return
        else:
            path.append(answer.child)
            seen.add(answer.child)


async def _probe(node: Node, run: str, *, after_its_mail: bool) -> Answer | None:
    """Waits until the machine rests. `None` if it has ended.

    A message with an id goes through the inbox, and so comes after the news of a child's end, which the
    owner may not have heard of yet.
    """
    try:
        return await node.send(
            run, Kind.PROBE, MessageContent(), node.host.new_id() if after_its_mail else None
        )
    except (WrongState, NotFound):
        return None


async def _has_ended(node: Node, run: str, id: str | None) -> bool:
    rows, _ = await node.storage.read(Listing([("id", "=", run)], 1))
    if not rows and id is not None:  # it may have taken the message, which must then go no further
        raise NotFound(f"the message {id!r} was passed to subflow {run!r}, which has been deleted since")
    return not rows or rows[0].status.finished
