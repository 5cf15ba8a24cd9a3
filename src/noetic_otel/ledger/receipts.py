"""Whether a side effect that nothing has claimed might be the one a new call would repeat."""

from __future__ import annotations

from collections.abc import Iterator

from noetic_otel.ledger.tree import EPOCHS_PER_ATTEMPT, Node, Tree
from noetic_otel.store.records import Start


def nearby_effects(tree: Tree, parent: Node, step_id: str | None = None) -> Iterator[Node]:
    """Unclaimed markers and receipts that a call under ``parent`` could be mistaken for.

    Two orders may well charge the same amount, so an effect counts only if it lies under the
    call's nearest ancestor that already existed when the effect began.
    """
    for node in tree.effects.values():
        effect = node.start
        assert effect is not None
        if effect.accounted or step_id not in (None, effect.step_id):
            continue
        if _is_near(tree, parent, node, effect.marked):
            yield node


def may_replace_a_call(tree: Tree, node: Node) -> bool:
    """Whether this call may be an earlier, unclaimed one of its step, with other arguments.

    That matters for a step whose side effects are another run's, and so have no receipts here.
    """
    call, parent = node.start, node.parent
    assert call is not None and parent is not None
    stack = [tree.top] if tree.epoch > EPOCHS_PER_ATTEMPT else []
    while stack:
        other = stack.pop()
        earlier = other.start
        if not other.served:
            stack.extend(other.children.values())
        if earlier is None or other.claimed:
            continue
        alike = (earlier.step_id, earlier.kind) == (call.step_id, call.kind)
        if alike and _is_near(tree, parent, other, earlier.born):
            return True
    return False


def _is_near(tree: Tree, parent: Node, node: Node, epoch: int) -> bool:
    existing = (above for above in (parent, *parent.ancestors()) if _existed(above, epoch))
    anchor = next(existing, tree.top)
    return any(above is anchor for above in node.ancestors())


def in_the_way(tree: Tree, parent: Node, call: Start, *, named: bool) -> Node | None:
    """The effect that a person should look at before this unmatched call may run.

    A call that a replay key has ``named`` differs from those with other keys, but not from one
    that was made before its step had a key.
    """
    if named:
        unnamed = (n for n in tree.unnamed_effects.get(call.step_id, ()) if n.path in tree.effects)
        return _likeliest([n for n in unnamed if n.start and not n.start.accounted], call)
    if call.queue_fed:
        # Workers may swap messages on resume, and the call then turns up under another parent.
        for node in tree.effects.values():
            effect = node.start
            assert effect is not None
            same = (effect.step_id, effect.digest) == (call.step_id, call.digest)
            if same and effect.queue_fed and not effect.accounted:
                return node
    return _likeliest(list(nearby_effects(tree, parent, call.step_id)), call)


def _likeliest(effects: list[Node], call: Start) -> Node | None:
    alike = (node for node in effects if node.start and node.start.digest == call.digest)
    return next(alike, effects[0] if effects else None)


def _existed(node: Node, epoch: int) -> bool:
    if node.start is not None:
        return node.start.born <= epoch
    if node.parent is None:
        return True
    # A parallel path is fixed by its step's input and settings, whether or not it had begun.
    # Passes are not: work may move from one to the next.
    owner = node.parent.start
    return (
        owner is not None and owner.kind == "parallel" and max(owner.born, owner.reshaped) <= epoch
    )
