"""Pure functions from spans to runs, ledgers, audits and exposure.

The answers do not depend on the order of the spans, nor on how often each was delivered.
"""

from noetic_otel.rebuild.advice import Advice, Need, advise
from noetic_otel.rebuild.audit import Audit, Finding, Restart, audit_run
from noetic_otel.rebuild.commits import Drop, drops
from noetic_otel.rebuild.cost import Cost, Usage
from noetic_otel.rebuild.exposed import ExposedStep, Exposure, exposure
from noetic_otel.rebuild.gaps import Anomaly, Gap
from noetic_otel.rebuild.grouping import rebuild_run, rebuild_runs
from noetic_otel.rebuild.ledger import (
    At,
    Entry,
    Ledger,
    LedgerChange,
    Stats,
    ledger_changes,
    rebuild_ledger,
)
from noetic_otel.rebuild.node import Node
from noetic_otel.rebuild.run import Attempt, Run

__all__ = [
    "Advice",
    "Anomaly",
    "At",
    "Attempt",
    "Audit",
    "Cost",
    "Drop",
    "Entry",
    "ExposedStep",
    "Exposure",
    "Finding",
    "Gap",
    "Ledger",
    "LedgerChange",
    "Need",
    "Node",
    "Restart",
    "Run",
    "Stats",
    "Usage",
    "advise",
    "audit_run",
    "drops",
    "exposure",
    "ledger_changes",
    "rebuild_ledger",
    "rebuild_run",
    "rebuild_runs",
]
