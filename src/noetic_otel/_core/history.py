"""What the ledger knows of one open step, and what the step can tell it about those under it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, Protocol

from noetic_otel._core import keys
from noetic_otel._core.request_book import RequestBook, answer_of, approval_subject
from noetic_otel._core.transaction import Transaction
from noetic_otel._ledger import identity
from noetic_otel._ledger.book import Ledger
from noetic_otel._ledger.node import Node
from noetic_otel._store.records import Start, Wait
from noetic_otel._store.states import FINISHED


class Books(Protocol):
    """The parts of an attempt that hold its history."""

    ledger: Ledger
    requests: RequestBook
    transaction: Transaction
    digest: identity.Digester


def any_call(books: Books, start: Start) -> str:
    """The scope of a doubt that concerns the next call of a step, whatever its arguments."""
    return books.digest(start.step_id.encode())


class History:
    """What it changes goes with the attempt's next commit."""

    def __init__(self, books: Books, node: Node, rerun_cause: str | None = None) -> None:
        self._books = books
        self._node = node
        self._ledger = books.ledger
        self._transaction = books.transaction
        self._rerun_cause = rerun_cause
        self.path = node.path
        self.is_keyed = node.keyed
        self.digest = books.digest

    @property
    def row(self) -> Start:
        """To read, never to change. A scope has none."""
        assert self._node.start is not None
        return self._node.start

    def unique(self, text: str) -> str:
        """An id that is the same in every attempt, and differs between runs and stores."""
        return keys.unique(self._transaction.run, self.digest, text)

    def children(self) -> list[History]:
        return [History(self._books, node) for node in list(self._node.children.values())]

    def keyed(self, step_id: str, key: str) -> History | None:
        """That of the run's step with this replay key, if it has ever been called."""
        node = self._ledger.tree.keyed.get(identity.keyed_path(identity.escape(step_id), key))
        return History(self._books, node) if node else None

    def has_unclaimed(self, step_id: str) -> bool:
        return bool(self._node.unclaimed.get(step_id))

    def unclaimed(self, step_id: str, arguments: bytes) -> list[History]:
        """Its earlier calls with these arguments that this try has not come to."""
        with self._transaction:
            rows, digest = self._node.unclaimed.get(step_id, {}), self.digest(arguments)
            found = (node for held in (None, "") for node in rows.get((digest, held), ()))
            return [History(self._books, node) for node in found]

    def is_above(self, path: str) -> bool:
        """Whether the path is that of a keyed step below this one, or lies under such a step."""
        node = self._ledger.tree.keyed.get("/" + path.split("/")[1])
        return node is not None and self._node in node.ancestors()

    @property
    def will_replay(self) -> bool:
        """It has a value that no call has come for, and that nothing has put aside."""
        node = self._node
        is_fresh = node.entry is not None and node.entry.attempt > self.row.unparsed_in
        return is_fresh and not (node.claimed or node.repeat)

    @property
    def wants_new_result(self) -> bool:
        """A retry or an edit runs it again, and no unclaimed side effect under it could repeat."""
        if not (self._node.repeat or self._rerun_cause == "code_changed"):
            return False
        effects = list(self._ledger.tree.effects.values())
        return not any(self._node in effect.ancestors() for effect in effects)

    @property
    def has_side_effects(self) -> bool:
        """One has begun at or under it."""
        with self._transaction:
            return bool(self._node.side_effects())

    def doubt(self, *, failed: bool) -> Literal["equal", "any"] | None:
        """Which later calls of its step could repeat a side effect at or under it."""
        with self._transaction:
            starts = [each.start for each in self._node.side_effects() if each.start]
            for start in starts:
                if start.unwound or (start.doubt or "").startswith(any_call(self._books, start)):
                    return "any"
            hidden = failed and any(start is not self._node.start for start in starts)
            return "equal" if hidden or any(start.doubt for start in starts) else None

    @property
    def has_approved_call(self) -> bool:
        """A person has approved it, or a step under it, and that has yet to finish."""
        requests = self._books.requests
        with self._transaction:
            return any(
                answer_of(request) == "approved"
                for each in (self._node.subtree() if requests else ())
                if each.start and each.start.state not in FINISHED
                for request in requests.about(approval_subject(each.path, each.start.digest))
            )

    def give_up(self) -> None:
        """Let the run complete without the approved calls at or under it."""
        with self._transaction:
            for each in self._node.subtree():
                if each.start is not None and not each.start.runs:
                    each.start.accounted = True
                    self._transaction.save_start(each.start)

    def excuse(self) -> None:
        """Its caller has gone past it for good, so it owes no side effect.

        That does not hold if a timeout hid one, or if its own body left one behind.
        """
        with self._transaction:
            if self._ledger.tree.effects:
                starts = (each.start for each in self._node.subtree() if each.start)
                if not any(s.unwound or (s.orphaned and s is not self._node.start) for s in starts):
                    self._ledger.tree.excuse(self._node)

    def mark_retried(self) -> None:
        """Its next call is a new try, so running it again loses nothing."""
        self._node.repeat = True

    def use_key(self, idempotency_key: str) -> None:
        """The call repeats one of another run, which had this key."""
        self.row.key = idempotency_key

    @property
    def memo(self) -> bytes | None:
        """What the step remembers across attempts, beyond the reach of retention."""
        return self._node.start.memo if self._node.start else None

    def set_memo(self, memo: bytes) -> None:
        assert self._node.start is not None
        with self._transaction:
            self._node.start.memo = memo
            self._transaction.save_start(self._node.start)

    def set_sleep(self, sleep: Wait | None) -> None:
        with self._transaction:
            self.row.sleep = sleep
            self._transaction.save_start(self.row)

    @property
    def is_format_1(self) -> bool:
        return self._node.start is not None and self._node.start.held is None

    def may_replace_a_call(self) -> bool:
        """Whether this may be an earlier call of its step that has come with other arguments."""
        with self._transaction:
            return self._ledger.tree.may_replace_a_call(self._node)

    def skip_scopes(self, *, but: Collection[int]) -> None:
        """The other scopes of earlier attempts will not run again, and are not lost work."""
        with self._transaction:
            for scope in self._scopes(but):
                self._ledger.pass_over(scope, self._node)

    def cancel_scopes(self) -> None:
        """The step is about to cancel some of its scopes, and knows what they may have done."""
        self._node.cancels = True

    def excuse_scopes(self, *, but: Collection[int]) -> None:
        """The other scopes were cut short on purpose, and so owe no side effect."""
        with self._transaction:
            for scope in self._scopes(but):
                self._ledger.tree.excuse(scope)

    def _scopes(self, but: Collection[int]) -> list[Node]:
        kept = {identity.scope_path(self._node.path, index) for index in but}
        return [scope for path, scope in self._node.children.items() if path not in kept]
