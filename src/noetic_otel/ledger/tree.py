"""The run's calls as a tree, and how a resumed call finds its place in it.

A node stays in memory while something can still claim it, so a long run does not grow.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from noetic_otel.conventions import names
from noetic_otel.ledger import identity
from noetic_otel.store.records import Entry, Snapshot, Start

if TYPE_CHECKING:
    from noetic_otel.ledger.retention import Held

LOST = frozenset({"recorded", "oversize", "unserialisable", "write_failed", "corrupt", "diverged"})
"""The fates of finished work that must run again if it has no entry."""
FINISHED = LOST | {"not_durable", "received", "descendant_open"}
EPOCHS_PER_ATTEMPT = 2**32


class Node:
    """A step, which has a start row; or a scope (a pass, tick or path), which has none."""

    __slots__ = (
        "below", "children", "claimed", "entry", "held", "keyed", "open", "ordinals", "parent",
        "path", "repeat", "served", "start", "unclaimed",
    )  # fmt: skip

    def __init__(self, path: str, parent: Node | None, start: Start | None = None) -> None:
        self.path = path
        self.parent = parent
        self.start = start
        self.keyed = False
        self.claimed = False
        self.open = False
        self.served = False
        """Its claim was a replay, which stands for all that is under it."""
        self.repeat = False
        """A retry released it, so running it again loses nothing."""
        self.entry: Entry | None = None
        """What a call would be served. It outlasts an eviction in the same attempt."""
        self.held: Held | None = None
        self.below: dict[int, Held] = {}
        """The entries that recording this node would cover."""
        self.children: dict[str, Node] = {}
        self.unclaimed: dict[str, dict[str, dict[str, Node]]] = {}
        """Positional children by step id, digest and path."""
        self.ordinals: dict[str, int] = {}

    def ancestors(self) -> Iterator[Node]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def subtree(self) -> Iterator[Node]:
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children.values())

    @property
    def has_effect(self) -> bool:
        """A side effect began here, whether or not it ended."""
        return self.start is not None and self.start.guarded and self.start.runs > 0

    @property
    def source(self) -> str | None:
        """The hash of the code whose value it would serve."""
        entry = (self.start and self.start.receipt) or self.entry
        return entry.source if entry else None


class Tree:
    def __init__(self, snapshot: Snapshot, attempt: int) -> None:
        self.attempt = attempt
        self.epoch = attempt * EPOCHS_PER_ATTEMPT
        self.top = Node("", None)
        self.top.claimed = self.top.open = True
        self.keyed: dict[str, Node] = {}
        self.effects: dict[str, Node] = {}
        """The markers and receipts that no call of this attempt has claimed."""
        self.unnamed_effects: dict[str, list[Node]] = {}
        """By step id, those that earlier attempts made without a replay key."""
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
            if node.has_effect and not node.keyed:
                self.unnamed_effects.setdefault(start.step_id, []).append(node)
            self._offer(node)
        return nodes

    def _offer(self, node: Node) -> None:
        start = node.start
        if start is None or node.parent is None:
            return
        if not node.keyed:
            by_digest = node.parent.unclaimed.setdefault(start.step_id, {})
            by_digest.setdefault(start.digest, {})[node.path] = node
        if node.has_effect:
            self.effects[node.path] = node

    def match(
        self, parent: Node, call: Start, own_task: bool, foreign: Collection[str] = ()
    ) -> Node | None:
        """The first unclaimed row for this call. Nothing is claimed yet.

        ``foreign`` holds the source hashes of other functions that have the call's id.
        """
        by_digest = parent.unclaimed.get(call.step_id)
        if not by_digest or (candidates := by_digest.get(call.digest)) is None:
            return None
        reshaped = None
        for node in candidates.values():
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
            unfinished = start.fate not in FINISHED and node.held is None and node.entry is None
            if own_task and reshaped is None and unfinished:
                reshaped = node
        return reshaped

    def finished_siblings(self, parent: Node, step_id: str) -> Iterator[Node]:
        for nodes in parent.unclaimed.get(step_id, {}).values():
            for node in nodes.values():
                if node.start is not None and node.start.fate in LOST and not node.repeat:
                    yield node

    def add(self, parent: Node, start: Start, escaped_id: str, keyed_path: str | None) -> Node:
        if keyed_path is None:
            ordinal = parent.ordinals.get(start.step_id, 0)
            parent.ordinals[start.step_id] = ordinal + 1
            start.path = identity.positional_path(parent.path, escaped_id, ordinal)
        else:
            start.path = keyed_path
        node = parent.children[start.path] = Node(start.path, parent, start)
        node.claimed = True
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
        else:
            by_digest = parent.unclaimed[start.step_id]
            del by_digest[start.digest][node.path]
            if not by_digest[start.digest]:
                del by_digest[start.digest]
        if start.orphaned or start.accounted or start.parent != parent.path:
            start.orphaned, start.accounted, start.parent = False, False, parent.path
            self.changed.append(start)
        node.claimed, node.served = True, False
        self.effects.pop(node.path, None)

    def claim_below(self, node: Node) -> None:
        """A replay stands for every side effect that its subtree had made or claimed."""
        node.served = True
        stack = list(node.children.values()) if self.effects else []
        while stack:
            below = stack.pop()
            if not (below.start and below.start.orphaned):
                self.effects.pop(below.path, None)
                stack.extend(below.children.values())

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
        tried = [child for child in node.children.values() if child.claimed and not child.open]
        if only is not None:
            tried = [node.children[identity.scope_path(node.path, only)]]
        stack = [(child, False) for child in tried]
        while stack:
            child, served = stack.pop()
            served |= child.served
            if not (served or child.claimed):
                continue
            child.claimed, child.served, child.repeat, child.entry = False, False, True, None
            # A schedule's settled ticks have no receipts left, so they must never run again.
            if child.start is not None and child.start.kind != names.SCHEDULE:
                child.start.memo = None
            self._offer(child)
            if not (child.start and child.start.receipt):
                stack.extend((below, served) for below in child.children.values() if not below.open)
            # Equal calls must meet their rows in the order in which they made them.
            if child.start is not None and child.parent is not None and not child.keyed:
                rows = child.parent.unclaimed[child.start.step_id][child.start.digest]
                if len(rows) > 1:
                    ordered = sorted(rows.items(), key=lambda row: identity.ordinal_of(row[0]) or 0)
                    rows.clear()
                    rows.update(ordered)

    def forget(self, node: Node) -> None:
        if node.parent is not None and not node.keyed:
            node.parent.children.pop(node.path, None)


def _stand_ins(snapshot: Snapshot) -> Iterator[Start]:
    """Rows for those that could not be read, so that no ordinal or side effect is forgotten."""
    entries = {entry.path: entry for entry in snapshot.entries} if snapshot.corrupt_starts else {}
    for path, guarded in snapshot.corrupt_starts:
        parent, step_id = identity.split(path)
        start = Start(path, parent, step_id, "code", "", "", "", 0, 0, "corrupt", 1, guarded)
        if entry := entries.get(path):
            start.kind, start.version, start.digest = entry.kind, entry.version, entry.input_digest
        yield start
