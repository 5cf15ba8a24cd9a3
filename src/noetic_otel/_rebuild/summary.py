"""A run in one row."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from msgspec import Struct, field

from noetic_otel._rebuild.audit import Audit, audit_run
from noetic_otel._rebuild.cost import NO_USAGE, Usage
from noetic_otel._rebuild.ledger import state_at
from noetic_otel._rebuild.run import Run

_EPOCH = datetime.fromtimestamp(0, UTC)


class Summary(Struct, frozen=True):
    """A run's row in ``noetic-otel runs``."""

    run_id: str
    name: str
    status: str
    attempts: int
    """The number of the last attempt seen; 0 for another framework's trace."""
    spans: int
    started: datetime
    session_id: str | None = None
    complete: bool | None = None
    seconds: float = 0.0
    usage: Usage = NO_USAGE
    drops: int = 0
    """Entries refused or removed, for any reason, covered ones included."""
    findings: int = 0
    lower_bound: bool = False
    """More may have been spent than ``usage`` says."""
    labels: dict[str, str] = field(default_factory=dict)
    unpriced_calls: int = 0
    """Model calls that ``usage.cost_usd`` leaves out, as their price is unknown."""


def summarise(run: Run) -> Summary:
    """The run's status, size, usage and findings in one record."""
    return summary_of(run, audit_run(run))


def summary_of(run: Run, audit: Audit) -> Summary:
    state = state_at(run, len(run.commits))
    failed = sum(node.ledger_outcome == "write_failed" for node in run.commits)
    return Summary(
        run_id=run.run_id,
        name=run.name,
        status=run.status,
        attempts=run.through_attempt,
        spans=len(run.nodes),
        started=moment(run.start_ns),
        session_id=run.session_id,
        complete=run.complete,
        seconds=run.seconds,
        usage=run.usage,
        drops=len(state.gone) + state.oversize + state.unserialisable + failed,
        findings=len(audit.findings),
        lower_bound=run.lower_bound,
        labels=run.labels,
        unpriced_calls=run.unpriced_calls,
    )


def moment(time_ns: int) -> datetime:
    return _EPOCH + timedelta(microseconds=min(max(0, time_ns), 2**64) // 1000)
