"""The runs of all shelves as one list, with what was worked out about each kept for next time."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from noetic_otel.errors import UsageError
from noetic_otel.rebuild import Run, Summary, summarise
from noetic_otel.viewer.shelves import Card, Shelf
from noetic_otel.viewer.timeline import Remarks
from noetic_otel.viewer.views import RunView

_VIEWS_KEPT = 4
_WORTH_KEEPING = 5000
"""A run of this many spans that was read for the list is not read again when it is opened."""
_PATIENCE = 1.0


class Search(Struct, frozen=True):
    q: str = ""
    status: str = ""
    drops: bool = False
    findings: bool = False
    resumed: bool = False
    incomplete: bool = False
    limit: int = 100

    def may_match(self, words: str | None, status: str | None) -> bool:
        return (not self.status or status in (None, self.status)) and (
            words is None or all(word in words.casefold() for word in self.q.casefold().split())
        )

    def matches(self, run: Summary) -> bool:
        return (
            self.may_match(f"{run.run_id}\n{run.name}\n{run.session_id or ''}", run.status)
            and (run.drops > 0 or not self.drops)
            and (run.findings > 0 or not self.findings)
            and (run.attempts > 1 or not self.resumed)
            and (run.complete is False or not self.incomplete)
        )


class Catalogue:
    """Where two shelves have a run of one id, the first one's is shown."""

    def __init__(self, shelves: Sequence[Shelf], remarks: Remarks) -> None:
        self._shelves, self._remarks = shelves, remarks
        self._lock = threading.Lock()
        self._summaries: dict[str, tuple[str | None, Summary | None]] = {}
        self._views: OrderedDict[str, tuple[str | None, RunView]] = OrderedDict()

    def search(self, search: Search) -> dict[str, Any]:
        """Newest first. Reading many runs takes long, so after a second the answer is what has
        been found so far, marked ``unfinished``; asking again gets further."""
        with self._lock:
            cards = {c.run_id: (c, shelf) for shelf in self._shelves[::-1] for c in shelf.cards()}
            self._summaries = {id_: kept for id_, kept in self._summaries.items() if id_ in cards}
            newest = sorted(cards.values(), key=lambda pair: pair[0].started, reverse=True)
            found: list[Summary] = []
            unfinished = False
            for summary in self._summarise(newest, search):
                unfinished = summary is None
                if summary is None or len(found) > search.limit:
                    break
                if search.matches(summary):
                    found.append(summary)
            return {
                "runs": found[: search.limit],
                "more": len(found) > search.limit,
                "unfinished": unfinished and len(found) <= search.limit,
                "sources": [label for shelf in self._shelves if (label := shelf.label)],
                "warnings": self.warnings(),
            }

    def warnings(self) -> list[str]:
        return [shelf.warning for shelf in self._shelves if shelf.warning]

    def _summarise(
        self, cards: list[tuple[Card, Shelf]], search: Search
    ) -> Iterator[Summary | None]:
        spent = 0.0
        for card, shelf in cards:
            if not search.may_match(card.words, card.status):
                continue
            version, summary = self._summaries.get(card.run_id, (None, None))
            if card.version is None or version != card.version:
                if spent > _PATIENCE:
                    yield None
                began = time.monotonic()
                run = shelf.load(card.run_id)
                summary = summarise(run) if run else None
                self._summaries[card.run_id] = card.version, summary
                if run and len(run.nodes) >= _WORTH_KEEPING and card.version is not None:
                    self._keep(card, run)
                # A live run is read every time, and must not keep the search from getting on.
                spent += (time.monotonic() - began) * (card.version is not None)
            if summary:
                yield summary

    def latest(self, run_id: str) -> tuple[str | None, RunView]:
        """The run as it is now, and its version."""
        with self._lock:
            for shelf in self._shelves:
                if (card := shelf.card(run_id)) is None:
                    continue
                kept = self._views.get(run_id)
                if kept is None or card.version is None or kept[0] != card.version:
                    if (run := shelf.load(run_id)) is None:
                        continue
                    kept = self._keep(card, run)
                self._views.move_to_end(run_id)
                return kept
        raise UsageError(
            "UNKNOWN_RUN",
            f"There is no run {run_id!r} here.",
            "If it has only just started, it will appear by itself.",
        )

    def _keep(self, card: Card, run: Run) -> tuple[str | None, RunView]:
        self._views.pop(card.run_id, None)
        while len(self._views) >= _VIEWS_KEPT:
            self._views.popitem(last=False)
        kept = self._views[card.run_id] = card.version, RunView(run, self._remarks)
        return kept

    def shown(self, run_id: str) -> RunView:
        """The run as ``latest`` last gave it, so that the parts of one page agree."""
        return (self._views.get(run_id) or self.latest(run_id))[1]
