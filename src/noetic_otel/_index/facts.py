"""What ``runs``, ``check`` and ``advise`` need of each run, kept so that they read no spans.

The functions that make it are those that the commands apply to a run that they have rebuilt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from noetic_otel._index.database import Index
from noetic_otel._rebuild import Audit, Run, Summary, Trouble, summarise
from noetic_otel._rebuild.advice import Needs, needs_of
from noetic_otel._rebuild.checks import Evidence, evidence_of
from noetic_otel._rebuild.summary import summary_of

T = TypeVar("T")

_PAGE = 50_000


@dataclass(frozen=True)
class View(Generic[T]):
    column: str
    type: type[T]
    of: Callable[[Run], T]
    in_doubt: Callable[[T, str], T]
    """The same, given that part of the source could not be read."""


SUMMARY = View("summary", Summary, summarise, lambda it, _: replace(it, complete=False))
EVIDENCE = View(
    "evidence", Evidence, evidence_of, lambda it, loss: replace(it, gap=it.gap or loss, live=False)
)
NEEDS = View("needs", Needs, needs_of, lambda it, _: replace(it, complete=False))


def encode(run: Run, audit: Audit, troubles: list[Trouble]) -> Iterator[bytes]:
    """As JSON, since a sum of tokens may pass the 64 bits of MessagePack."""
    views = summary_of(run, audit), evidence_of(run, audit, troubles), needs_of(run)
    return map(msgspec.json.encode, views)


def read(
    index: Index,
    view: View[T],
    condition: str,
    parameters: Sequence[Any],
    *,
    losses: Sequence[str] = (),
    newest: int = 0,
) -> Iterator[T]:
    """Of the runs that meet a condition on ``runs r``, the newest first."""
    decode = msgspec.json.Decoder(view.type).decode
    size, before = min(newest + 1, _PAGE) if newest else _PAGE, 2**63 - 1
    runs = f"index_facts f JOIN runs r ON r.run_key = f.run_key WHERE {condition}"
    while True:
        # Runs may share a place, so a page takes all of those at its last one.
        rows = index.query(
            f"SELECT place, r.complete AND r.status = 'completed', {view.column} FROM {runs}"
            f" AND place <= {before} AND place >= (SELECT MIN(place) FROM (SELECT place FROM {runs}"
            f" AND place <= {before} ORDER BY place DESC LIMIT {size}) AS page)"
            " ORDER BY place DESC, r.run_id DESC",
            parameters,
        ).rows
        for _, is_over, data in rows:
            found = decode(data)
            yield view.in_doubt(found, losses[0]) if losses and not is_over else found
        if len(rows) < size:
            return
        before, size = rows[-1][0] - 1, _PAGE
