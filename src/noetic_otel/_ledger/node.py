"""One place in the run's tree of calls."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from noetic_otel._store.records import Entry, Start

Values = tuple[str, str | None]
"""The digests of a call's arguments, and of what its closure and ``self`` held."""


class Node:
    """A step, which has a start row; or a scope (a pass, tick or path), which has none."""

    __slots__ = (
        "below", "called_as", "cancels", "children", "claimed", "cleared", "entry", "failed",
        "keyed", "model", "name", "nth", "open", "ordinals", "parent", "path", "repeat", "served",
        "start", "stored", "suspects", "unclaimed", "visits",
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
        self.stored: StoredEntry | None = None
        self.below: dict[int, StoredEntry] = {}
        """The entries that recording this node would cover."""
        self.children: dict[str, Node] = {}
        self.unclaimed: dict[str, dict[Values, list[Node]]] = {}
        """Positional children by step id and values, the first of them last."""
        self.failed: dict[tuple[str, ...], list[Node]] | None = None
        """The children that failed in this try, for an equal call to take up."""
        self.ordinals: dict[str | tuple[str, Values], int] = {}
        """How many children it has had of each step, and of each call."""
        self.nth = 0
        """How many equal calls its parent had made before it."""
        self.name: tuple[bytes, bytes] | None = None
        """Fingerprints of its arguments or replay key, and of what it held, once it has opened."""
        self.called_as: Values | None = None
        """What a keyed step was served for in this try, which may not be what it ran with."""
        self.suspects: Collection[Node] = ()
        """The side effects of a call that this one may stand for, though it is not that call."""
        self.visits = 0
        """How often this attempt has come to it, if it is a wait or a kept model error."""
        self.model: str | None = None
        """Whom it asked, if it is a model call that has ended without a reply in this attempt."""
        self.cancels = False
        """It is a combinator that has cancelled some of its own scopes."""
        self.cleared = False
        """A person has said that the run may go on without this side effect."""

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

    def side_effects(self) -> list[Node]:
        return [node for node in self.subtree() if node.has_effect][::-1]

    @property
    def has_effect(self) -> bool:
        """A side effect began here, whether or not it ended."""
        return self.start is not None and self.start.guarded and self.start.runs > 0

    @property
    def source(self) -> str | None:
        """The hash of the code whose value it would serve."""
        entry = (self.start and self.start.receipt) or self.entry
        return entry.source if entry else None


class StoredEntry:
    """An entry in the store. ``holder`` is the node that could cover it; ``None`` once covered."""

    __slots__ = ("holder", "node", "seq")

    def __init__(self, seq: int, node: Node | None) -> None:
        self.seq = seq
        self.node = node
        """``None`` for an entry from a settled tick, whose rows are gone."""
        self.holder: Node | None = None
