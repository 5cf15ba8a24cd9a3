"""How the ledger shows on spans. A rebuild reads these back, so they must match the rows."""

from __future__ import annotations

from noetic_otel._conventions import attrs, genai, names
from noetic_otel._conventions.span import Attributes
from noetic_otel._core.interface import Call
from noetic_otel._core.transaction import Transaction
from noetic_otel._ledger.exposure import LedgerStats
from noetic_otel._ledger.identity import Digester
from noetic_otel._ledger.retention import Dropped, ranges
from noetic_otel._store.records import Start
from noetic_otel._telemetry.recording import RecordedSpan

_COUNTERS = {
    "evicted": attrs.LEDGER_EVICTED,
    "diverged": attrs.LEDGER_DIVERGED,
    "corrupt": attrs.LEDGER_CORRUPT,
}


def shown_source(row: Start, source: str, digest: Digester) -> str:
    """A prompt is content, and a short one could be guessed from an unkeyed hash."""
    return digest(source.encode())[:12] if source and row.kind in genai.PROMPTED_KINDS else source


def step_attributes(call: Call, row: Start, path: str, digest: Digester) -> Attributes:
    attributes: Attributes = {
        attrs.NODE_ID: row.step_id,
        attrs.STEP_KIND: row.kind,
        attrs.STEP_PATH: path,
        attrs.INPUT_DIGEST: row.digest,
        **call.step.built_at,
    }
    if call.step.signature is not None:
        attributes[attrs.STEP_SOURCE] = shown_source(row, call.step.signature.source, digest)
        attributes |= call.step.signature.place
    if row.held:
        attributes[attrs.HELD_DIGEST] = row.held
    if row.version:
        attributes[attrs.STEP_VERSION] = row.version
    if row.settings:
        attributes[attrs.STEP_SETTINGS] = row.settings
    if row.guarded:
        attributes[attrs.STEP_IDEMPOTENT] = False
    return attributes


def note_drops(
    span: RecordedSpan, reason: str, dropped: list[Dropped], transaction: Transaction
) -> None:
    """Remove stored entries in the pending commit, and say so on the span that it holds too."""
    if not dropped:
        return
    transaction.drop_entries([stored.seq for stored, _ in dropped])
    attributes, counter = span.record.attributes, _COUNTERS[reason]
    attributes[counter] = attributes.get(counter, 0) + len(dropped)
    if reason == "evicted":
        attributes[attrs.LEDGER_EVICTED_EXPOSED] = sum(not covered for _, covered in dropped)
    for first, last, covered in ranges(dropped):
        event = {"reason": reason, "first_seq": first, "last_seq": last, "covered": covered}
        span.event(names.DROP, event)
    if reason == "corrupt" and span.is_recording():
        # The span stays open, and a kill must not part the drop from its event.
        transaction.save_span(span)


def total_attributes(stats: LedgerStats) -> Attributes:
    exposure = stats.exposure
    return {
        attrs.TOTAL_RECORDED: stats.recorded,
        attrs.TOTAL_OVERSIZE: stats.dropped_oversize,
        attrs.TOTAL_UNSERIALISABLE: stats.dropped_unserialisable,
        attrs.TOTAL_EVICTED: stats.evicted,
        attrs.TOTAL_HELD: stats.held,
        attrs.EXPOSURE_STEPS: exposure.steps,
        attrs.EXPOSURE_SECONDS: exposure.seconds,
        attrs.EXPOSURE_INPUT: exposure.input_tokens,
        attrs.EXPOSURE_OUTPUT: exposure.output_tokens,
        attrs.EXPOSURE_COST: exposure.cost_usd,
    }
