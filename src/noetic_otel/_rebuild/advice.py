"""The smallest retention caps under which no finished work would ever have been exposed."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from noetic_otel._rebuild.commits import drops
from noetic_otel._rebuild.node import Node
from noetic_otel._rebuild.run import Run
from noetic_otel._rebuild.values import Comparison, Outputs, Unsafe, outputs_of

_LISTED = 10
_FOR_A_CAP = ("evicted", "oversize")
_KEEPABLE = frozenset({"recorded", "oversize", "write_failed"})


class Need(Struct, frozen=True):
    """What one step asks of a cap, in the run where it asks most."""

    step_id: str
    amount: int
    run_id: str


class Advice(Struct, frozen=True):
    """The smallest caps that would have exposed no finished work, and what needs the room."""

    runs: int
    """How many runs it rests on. Other frameworks' traces have no ledger, and do not count."""
    max_entries: int
    max_entry_bytes: int
    crowding: tuple[Need, ...]
    """The steps whose uncovered entries fill the fullest ledger, and how many each has there."""
    largest: tuple[Need, ...]
    """The steps with the largest entries, in bytes."""
    unserialisable: tuple[Need, ...]
    """The steps that no cap can save, and how many of their calls had no entry."""
    over_cap: tuple[str, ...]
    """The runs that needed more than the caps that they had."""
    incomplete: tuple[str, ...]
    """The runs that are still going or have gaps in their traces, and so may need more."""
    unsafe: tuple[Unsafe, ...] = ()
    """The steps that are unsafe to evict, first those whose entries caps have dropped most."""


class Needs(Struct, frozen=True, array_like=True, gc=False):
    """What one run asks of the caps, by step. The index keeps it."""

    run_id: str
    has_ledger: bool
    complete: bool
    over_cap: bool
    crowding: dict[str, int]
    sizes: dict[str, int]
    unserialisable: dict[str, int]
    outputs: dict[str, Outputs]


def advise(runs: Iterable[Run]) -> Advice:
    """The smallest caps under which a kill of these runs would have exposed nothing."""
    return combine(map(needs_of, runs))


def needs_of(run: Run) -> Needs:
    sizes: dict[str, int] = {}
    refused: Counter[str] = Counter()
    for node in run.commits:
        if node.receipt or not node.idempotent:
            continue
        if node.ledger_outcome in _KEEPABLE and (size := _size(node)) > sizes.get(node.step_id, 0):
            sizes[node.step_id] = size
        elif node.ledger_outcome == "unserialisable":
            refused[node.step_id] += 1
    needed = max((len(found) for _, found in _uncovered(run)), default=0)
    fullest: Mapping[str, str] = next((it for _, it in _uncovered(run) if len(it) == needed), {})
    size = max(sizes.values(), default=0)
    over_cap = any(
        needed > (attempt.max_entries or needed) or size > (attempt.max_entry_bytes or size)
        for attempt in run.attempts
    )
    crowding = dict(Counter(fullest.values()))
    return Needs(
        run.run_id, bool(run.attempts), bool(run.complete), over_cap, crowding, sizes,
        dict(refused), outputs_of(run),
    )  # fmt: skip


def combine(runs: Iterable[Needs]) -> Advice:
    seen, peak = 0, 0
    crowding: list[Need] = []
    largest: dict[str, Need] = {}
    unserialisable: dict[str, Need] = {}
    over_cap, incomplete, comparison = [], [], Comparison()
    for run in runs:
        if not run.has_ledger:
            continue
        seen += 1
        comparison.add(run.run_id, run.outputs)
        _keep_greatest(largest, run.sizes, run)
        _keep_greatest(unserialisable, run.unserialisable, run)
        if (needed := sum(run.crowding.values())) > peak:
            peak = needed
            crowding = [Need(*pair, run.run_id) for pair in run.crowding.items()]
        if run.over_cap:
            over_cap.append(run.run_id)
        if not run.complete:
            incomplete.append(run.run_id)
    return Advice(
        runs=seen,
        max_entries=max(1, peak),
        max_entry_bytes=max((need.amount for need in largest.values()), default=1),
        crowding=_greatest(crowding),
        largest=_greatest(largest.values()),
        unserialisable=_greatest(unserialisable.values()),
        over_cap=tuple(over_cap),
        incomplete=tuple(incomplete),
        unsafe=comparison.unsafe()[:_LISTED],
    )


def entries_used(run: Run) -> int:
    """The smallest cap that would have kept every entry which this run went on to ask for."""
    last_use: dict[str, tuple[int, int]] = {}
    for place, held in _uncovered(run):
        node = run.commits[place]
        if node.path in held and (node.outcome == "replayed" or node.rerun_cause in _FOR_A_CAP):
            last_use[node.path] = node.attempt, node.span.start_ns
    needed = 1
    for place, held in _uncovered(run):
        now = run.commits[place].attempt, run.commits[place].span.end_ns
        # The oldest go first, and may if nothing asks for them again.
        while held and last_use.get(next(iter(held)), (0, 0)) < now:
            held.popitem(last=False)
        needed = max(needed, len(held))
    return needed


def bytes_used(run: Run) -> int:
    """The largest entry that a cap refused, and that this run went on to ask for."""
    asked = {node.path for node in run.nodes if node.rerun_cause == "oversize"}
    return max((_size(node) for node in run.commits if node.path in asked), default=0)


def _uncovered(run: Run) -> Iterator[tuple[int, OrderedDict[str, str]]]:
    """Play the run's commits into a ledger with no caps. After each step's commit, give its
    place, and the path and step id of those that nothing covers, oldest first. Covered ones are
    evicted first, so only these need room.
    """
    uncovered: OrderedDict[str, str] = OrderedDict()
    parents: dict[str, str] = {}
    below: defaultdict[str, list[str]] = defaultdict(list)
    kept: set[str] = set()
    paths = {node.ledger_seq: node.path for node in run.commits}

    for place, node in enumerate(run.commits):
        for drop in drops(node) if node.span.events else ():
            if drop.reason == "diverged" and drop.first_seq is not None:
                last = min(drop.last_seq or 0, drop.first_seq + len(paths))
                for gone in filter(None, map(paths.get, range(drop.first_seq, last + 1))):
                    uncovered.pop(gone, None)
                    kept.discard(gone)
        if not (path := node.path):
            continue
        moved = parents.get(path, node.above) != node.above
        parents[path] = node.above
        below[node.above].append(path)
        written = node.ledger_outcome in _KEEPABLE
        if written or node.receipt or node.settled:
            stack = [path] if path in below else []
            while stack:
                parent = stack.pop()
                for child in below.pop(parent, ()):
                    if parents[child] == parent:
                        uncovered.pop(child, None)
                        stack.append(child)
        # Under no caps a path is written once: what ran again only for a cap would have replayed.
        if not node.receipt and (moved if path in kept else written):
            kept.add(path)
            uncovered[path] = node.step_id
        yield place, uncovered


def _size(node: Node) -> int:
    return node.ledger_bytes or max((drop.bytes or 0 for drop in drops(node)), default=0)


def _keep_greatest(needs: dict[str, Need], amounts: dict[str, int], run: Needs) -> None:
    for step_id, figure in amounts.items():
        if step_id not in needs or figure > needs[step_id].amount:
            needs[step_id] = Need(step_id, figure, run.run_id)


def _greatest(needs: Iterable[Need]) -> tuple[Need, ...]:
    return tuple(sorted(needs, key=lambda need: (-need.amount, need.step_id))[:_LISTED])
