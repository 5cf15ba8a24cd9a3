"""The run's calls as a tree, and how a resumed call finds its place in it.

A node stays in memory while something can still claim it, so a long run does not grow.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from noetic_otel._conventions import names
from noetic_otel._ledger import identity
from noetic_otel._ledger.node import Node
from noetic_otel._ledger.unmet import Unmet, is_near
from noetic_otel._store.records import Snapshot, Start
from noetic_otel._store.states import FINISHED, REPLAYABLE, StepState

EPOCHS_PER_ATTEMPT = 2**32
_REMEMBER_TRIES = (names.SCHEDULE, names.WAIT, names.VALUE)
"""A schedule's settled ticks have no receipts left, so they must never run again. The other two
decide for themselves what a new try gets."""


class Tree:
    def __init__(self, snapshot: Snapshot, attempt: int) -> None:
        self.attempt = attempt
        self.epoch = attempt * EPOCHS_PER_ATTEMPT
        self.top = Node("", None)
        self.top.claimed = self.top.open = True
        self.keyed: dict[str, Node] = {}
        self.effects: dict[str, Node] = {}
        """The markers and receipts that no call of this attempt has claimed."""
        self.unmet = Unmet(self.top)
        """Those of them that stand in the way of a new one."""
        self.first_effect_by = self.epoch + EPOCHS_PER_ATTEMPT
        """The last epoch of the earliest attempt that made one of those."""
        self.doubts: dict[str, Node] = {}
        """The side effects that failed, by the calls that might repeat them."""
        self.unfinished_effects = 0
        self.errors: dict[str, Start] = {}
        """By path, the rows that hold an error for a resume to raise again."""
        self.asked: list[Node] = []
        """The calls of earlier attempts that paused before they had ever run."""
        self.changed: list[Start] = []
        """Rows to write with the next commit."""
        self.loaded = self._load(snapshot)

    def _load(self, snapshot: Snapshot) -> dict[str, Node]:
        starts = [*snapshot.starts, *_stand_ins(snapshot)]
        nodes = {start.path: Node(start.path, None, start) for start in starts}
        for start in starts:
            node = nodes[start.path]
            parent = nodes.get(start.parent)
            if parent is None and (owner := identity.scope_owner(start.parent)) in nodes:
                assert owner is not None
                parent = nodes[start.parent] = Node(start.parent, nodes[owner])
                nodes[owner].children[parent.path] = parent
            node.parent = parent = parent or self.top
            parent.children[node.path] = node
            ordinal = identity.ordinal_of(node.path)
            if ordinal is None:
                node.keyed = True
                self.keyed[node.path] = node
            elif ordinal >= parent.ordinals.get(start.step_id, 0):
                parent.ordinals[start.step_id] = ordinal + 1
            _count(node)
        for start in reversed(starts):
            _offer(nodes[start.path])
        for start in starts:
            if (node := nodes[start.path]).has_effect:
                self.effects[node.path] = node
                self.unfinished_effects += start.receipt is None
                if not start.accounted:
                    self.unmet.add(node)
                    ends = (start.marked // EPOCHS_PER_ATTEMPT + 1) * EPOCHS_PER_ATTEMPT - 1
                    self.first_effect_by = min(self.first_effect_by, ends)
            if start.state is StepState.PAUSED and not start.runs:
                self.asked.append(node)
            if start.error is not None:
                self.errors[start.path] = start
            if start.doubt is not None:
                self.doubts[start.doubt.partition(" ")[0]] = node
        return nodes

    def match(
        self, parent: Node, call: Start, own_task: bool, foreign: Collection[str] = ()
    ) -> Node | None:
        """The first unclaimed row for this call. Nothing is claimed yet.

        ``foreign`` holds the source hashes of other functions that have the call's id.
        """
        by_digest = parent.unclaimed.get(call.step_id)
        if not by_digest:
            return None
        reshaped = None
        # A row of format 1 does not say what its call held, and so matches whatever this one does.
        rows = (by_digest.get((call.digest, held), ()) for held in (None, call.held))
        equal = (node for found in rows for node in reversed(found))
        for node in _own_first(equal, call.place):
            start = node.start
            assert start is not None
            if foreign and node.source in foreign:
                continue
            if node.has_effect:
                return node
            if start.kind != call.kind or (start.version != call.version and not call.guarded):
                continue
            if start.settings == call.settings:
                return node
            # A new try leaves a row unfinished, yet with the entry of the try before.
            unfinished = start.state not in FINISHED and node.stored is None and node.entry is None
            if own_task and reshaped is None and unfinished:
                reshaped = node
        return reshaped

    def finished_sibling(self, parent: Node, call: Start, digest: str | None) -> Node | None:
        """An unclaimed, finished call of the same step; with that digest, if one is given."""
        by_digest = parent.unclaimed.get(call.step_id, {})
        rows = by_digest.values() if digest is None else [by_digest.get((digest, call.held), [])]
        for node in (node for found in rows for node in reversed(found)):
            if node.repeat:
                return None
            if node.start is not None and node.start.state in REPLAYABLE:
                return node
        return None

    def add(self, parent: Node, start: Start, escaped_id: str, keyed_path: str | None) -> Node:
        if keyed_path is None:
            ordinal = parent.ordinals.get(start.step_id, 0)
            parent.ordinals[start.step_id] = ordinal + 1
            start.path = identity.positional_path(parent.path, escaped_id, ordinal)
        else:
            start.path = keyed_path
        node = parent.children[start.path] = Node(start.path, parent, start)
        node.claimed = True
        _count(node)
        if keyed_path is not None:
            node.keyed = True
            self.keyed[keyed_path] = node
        return node

    def claim(self, node: Node, parent: Node) -> None:
        start = node.start
        assert start is not None and node.parent is not None
        if node.keyed:
            node.parent.children.pop(node.path, None)
            node.parent = parent
            parent.children[node.path] = node
        elif not node.claimed:
            by_digest = parent.unclaimed[start.step_id]
            rows = by_digest[start.digest, start.held]
            if rows[-1] is node:
                rows.pop()
            else:
                rows.remove(node)
            if not rows:
                del by_digest[start.digest, start.held]
        if start.orphaned or start.accounted or start.unwound or start.parent != parent.path:
            start.orphaned = start.accounted = start.unwound = False
            start.parent = parent.path
            self.changed.append(start)
        node.claimed = True
        node.served = node.cleared = node.cancels = False
        self.meet(node)

    def meet(self, node: Node) -> None:
        if self.effects.pop(node.path, None) is not None:
            self.unmet.discard(node)

    def claim_below(self, node: Node) -> None:
        """A replay stands for every side effect that its subtree had made or claimed."""
        node.served = True
        stack = list(node.children.values()) if self.effects else []
        while stack:
            below = stack.pop()
            if not (below.start and (below.start.orphaned or below.start.unwound)):
                self.meet(below)
                stack.extend(below.children.values())

    def excuse(self, node: Node) -> None:
        """Count all under a node as met, since the program is right not to come to it again."""
        for below in node.subtree() if self.effects or self.asked else ():
            if (start := below.start) is None:
                continue
            if start.orphaned or start.unwound:
                start.orphaned = start.unwound = False
                self.changed.append(start)
            if start.state is StepState.PAUSED and not start.runs:
                start.accounted = True
                self.changed.append(start)
            self.unmet.discard(below)
            # One whose ending nobody knows is left to be reported as an orphan.
            if start.state is not StepState.RUNNING:
                self.meet(below)

    def unwind(self, effects: Iterable[Node]) -> None:
        """Their caller has given up on them, and may well think that they did not happen."""
        for node in effects:
            start = node.start
            assert start is not None
            if not (node.cleared or start.accounted or node in self.unmet):
                start.unwound = True
                self.changed.append(start)
                self.effects[node.path] = node
                self.unmet.add(node)

    def clear(self, node: Node) -> None:
        """A person has said that the run may go on without this side effect."""
        if node in self.unmet:
            node.cleared = True
            self.unmet.discard(node)

    def account_for(self, node: Node) -> None:
        """A person has said that another call stands for this side effect."""
        assert node.start is not None
        node.cleared = node.start.accounted = True
        self.changed.append(node.start)
        self.unmet.discard(node)

    def lift_doubt(self, node: Node) -> None:
        """Its failed side effect is no longer in the way of later calls."""
        if (start := node.start) is not None and start.doubt is not None:
            self.doubts.pop(start.doubt.partition(" ")[0], None)
            start.doubt = None
            self.changed.append(start)

    def forget_errors(self, but: Collection[str] = ()) -> None:
        """The run has failed. To raise its errors again would make every resume fail as well."""
        for path in [path for path in self.errors if path not in but]:
            start = self.errors.pop(path)
            start.error = None
            self.changed.append(start)

    def unclaim(self, node: Node) -> None:
        """The next equal call is to have this row before any other."""
        node.claimed = False
        _offer(node)

    def offer_again(self, node: Node, digests: Collection[str]) -> None:
        """The step has failed, so the next equal call under its parent is a new try of it."""
        start, parent = node.start, node.parent
        assert start is not None and parent is not None
        parent.failed = parent.failed or {}
        for digest in digests:
            parent.failed.setdefault(_call_of(start, digest), []).append(node)

    def last_failure(self, parent: Node, call: Start) -> Node | None:
        """The latest call with these arguments that failed, if no new try has taken it up."""
        found = (parent.failed or {}).get(_call_of(call, call.digest), [])
        while found and _is_taken_up(found[-1]):
            found.pop()
        return found[-1] if found else None

    def end_tries(self, node: Node, *, completed: bool) -> None:
        """What its last try did not come to is now owed to the whole run, unless that try failed.

        A failure tells the caller nothing of how far a step got, whichever try got furthest.
        """
        for effect in self.unmet.within(node) if node is not self.top else ():
            if completed or (effect.start and effect.start.unwound):
                self.unmet.add(effect)
            else:
                self.meet(effect)

    def may_replace_a_call(self, node: Node) -> bool:
        """Whether this call may be an earlier, unclaimed one of its step, with other arguments.

        That matters for a step whose side effects are another run's, and so have no receipts here.
        """
        call, parent = node.start, node.parent
        assert call is not None and parent is not None
        stack = [self.top] if self.epoch > EPOCHS_PER_ATTEMPT else []
        while stack:
            other = stack.pop()
            earlier = other.start
            if not other.served:
                stack.extend(other.children.values())
            if earlier is None or other.claimed:
                continue
            alike = (earlier.step_id, earlier.kind) == (call.step_id, call.kind)
            if alike and is_near(parent, other, earlier.born):
                return True
        return False

    def scope(self, owner: Node, index: int) -> Node:
        path = identity.scope_path(owner.path, index)
        node = owner.children.get(path)
        if node is None:
            node = owner.children[path] = Node(path, owner)
        node.claimed = True
        return node

    def leftovers(self, node: Node) -> list[Node]:
        """All that lies under the children which nothing claimed. Side effects become orphans.

        A keyed step may yet be called from anywhere, so it is left out with its subtree.
        """
        left: list[Node] = []
        stack = [child for child in node.children.values() if not child.claimed]
        if self.effects:
            self._disown(list(stack))
        while stack:
            child = stack.pop()
            if not child.keyed:
                left.append(child)
                stack.extend(child.children.values())
        return left

    def _disown(self, unclaimed: list[Node]) -> None:
        """Mark the outermost steps whose side effects nothing claimed.

        No ancestor's replay then stands for those effects, but that of the step itself still does.
        """
        while unclaimed:
            node = unclaimed.pop()
            left = [below.path in self.effects for below in node.subtree() if below.has_effect]
            if not any(left):
                continue
            if node.start is None or not (all(left) or node.path in self.effects):
                unclaimed.extend(node.children.values())
            elif not node.start.orphaned:
                node.start.orphaned = True
                self.changed.append(node.start)

    def release(self, node: Node, only: int | None = None) -> None:
        """Begin a new try: what the last one ran will run afresh, and its receipts serve again.

        ``only`` limits that to one of the node's scopes. What earlier attempts did, and this one
        has not come to yet, still replays.
        """
        self.epoch += 1
        within = node if only is None else node.children[identity.scope_path(node.path, only)]
        within.failed, node.cancels = None, False
        tried = [child for child in node.children.values() if not child.open]
        stack = [(child, False) for child in reversed(tried if only is None else [within])]
        grown: dict[int, list[Node]] = {}
        while stack:
            child, served = stack.pop()
            start, served = child.start, served or child.served
            if not (served or child.claimed or child.repeat):
                continue
            if child.claimed and (rows := _offer(child)):
                grown[id(rows)] = rows
            child.claimed = child.served = False
            child.repeat, child.entry, child.failed, child.called_as = True, None, None, None
            if start is not None:
                start.memo = start.memo if start.kind in _REMEMBER_TRIES else None
                owed = child.cleared or (child in self.unmet and not start.unwound)
                if child.has_effect and not owed:
                    self.effects[child.path] = child
                    self.unmet.add(child, within)
            if not (start and start.receipt):
                below = reversed(child.children.values())
                stack.extend((each, served) for each in below if not each.open)
        # Equal calls must meet their rows in the order in which they made them.
        for rows in grown.values():
            rows.sort(key=lambda row: row.nth, reverse=True)

    def forget(self, node: Node) -> None:
        if node.parent is not None and not node.keyed:
            node.parent.children.pop(node.path, None)


def _count(node: Node) -> None:
    start, parent = node.start, node.parent
    assert start is not None and parent is not None
    counts, call = parent.ordinals, (start.step_id, (start.digest, start.held))
    node.nth = counts.get(call, 0)
    counts[call] = node.nth + 1
    if start.held is not None:
        node.nth += counts.get((start.step_id, (start.digest, None)), 0)


def _offer(node: Node) -> list[Node] | None:
    start = node.start
    if start is None or node.parent is None or node.keyed:
        return None
    by_digest = node.parent.unclaimed.setdefault(start.step_id, {})
    rows = by_digest.setdefault((start.digest, start.held), [])
    rows.append(node)
    return rows


def _own_first(nodes: Iterable[Node], place: int | None) -> Iterator[Node]:
    others = []
    for node in nodes:
        if node.start is not None and node.start.place == place:
            yield node
        else:
            others.append(node)
    yield from others


def _is_taken_up(node: Node) -> bool:
    return node.open or node.served or (node.start is not None and node.start.state in FINISHED)


def _call_of(start: Start, digest: str) -> tuple[str, ...]:
    return start.step_id, start.kind, start.version, start.settings, digest


def _stand_ins(snapshot: Snapshot) -> Iterator[Start]:
    """Rows for those that could not be read, so that no ordinal or side effect is forgotten."""
    entries = {entry.path: entry for entry in snapshot.entries} if snapshot.corrupt_starts else {}
    for path, guarded in snapshot.corrupt_starts:
        parent, step_id = identity.split(path)
        start = Start(
            path, parent, step_id, "code", "", "", "", 0, 0, StepState.CORRUPT, 1, guarded
        )
        if entry := entries.get(path):
            start.kind, start.version, start.digest = entry.kind, entry.version, entry.input_digest
        yield start
