"""The Prometheus rules. Each has an entry in docs/guides/monitor/alerts.md, under its own name."""

from typing import NamedTuple

import yaml

from dashboards.promql import LOST_WORK, Series, label
from noetic_otel._conventions import attrs, failures, genai, metrics

WINDOW = "15m"
STEP = (attrs.WORKFLOW, attrs.NODE_ID)
_TO_INDEX = '{exporter="otlp_http/index"}'
STORE = (metrics.SERVICE, metrics.STORE_ID)


class Alert(NamedTuple):
    name: str
    severity: str
    expression: str
    summary: str
    hold: str = ""


def _any(series: Series, *by: str) -> str:
    return f"{series.total(metrics.SERVICE, *by, window=WINDOW)} > 0"


def _dropped(reason: str) -> str:
    return _any(Series(metrics.DROPS).where(metrics.DROP_REASON, reason), *STEP)


def _asked(kind: str) -> str:
    return _any(Series(metrics.PAUSES).where(attrs.REQUEST_KIND, kind), *STEP)


def _value_of(attribute: str) -> str:
    return f"{{{{ $labels.{label(attribute)} }}}}"


_workflow = _value_of(attrs.WORKFLOW)
_step = f"{_workflow}/{_value_of(attrs.NODE_ID)}"
_store = f"store {_value_of(metrics.STORE_ID)}"
_running = Series(metrics.RUNS_RUNNING)
_tools = Series(metrics.TOOL_DURATION)
_tool_calls = _tools.total(metrics.SERVICE, genai.TOOL_NAME, window=WINDOW)
# A deploy interrupts every call in flight, and a kill has an alert of its own.
_tools_failed = _tools.where(attrs.ERROR_TYPE, ".+").unless(attrs.ERROR_TYPE, "interrupted")
_tool_errors = _tools_failed.total(metrics.SERVICE, genai.TOOL_NAME, window=WINDOW)
_interrupted = Series(metrics.ATTEMPT_DURATION).where(attrs.OUTCOME, "interrupted")
_spend = {
    each: Series(metrics.MODEL_COST).total(metrics.SERVICE, window=each) for each in ("1h", "1d")
}

ALERTS = [
    Alert(
        "NoeticExposedEviction",
        "warning",
        _any(Series(metrics.EXPOSED_EVICTIONS), attrs.WORKFLOW),
        f"{_workflow} evicted entries that a resume would need: {{{{ $value }}}}."
        " `noetic-otel advise` names the steps that are unsafe to evict",
    ),
    Alert(
        "NoeticOversizeDrop",
        "warning",
        _dropped("oversize"),
        f"{_step} left no entry: it is over max_entry_bytes",
    ),
    Alert(
        "NoeticUnserialisableDrop",
        "warning",
        _dropped("unserialisable"),
        f"{_step} left no entry: an argument or its result has no encoding",
    ),
    Alert(
        "NoeticLedgerWriteFailed",
        "critical",
        _any(Series(metrics.DROPS).where(metrics.DROP_REASON, "write_failed"), attrs.WORKFLOW),
        f"The store refused entries of {_workflow}: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticCorruptEntry",
        "warning",
        _any(Series(metrics.DROPS).where(metrics.DROP_REASON, "corrupt"), attrs.WORKFLOW),
        f"Entries of {_workflow} could not be read back: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticWorkRanAgain",
        "warning",
        _any(Series(metrics.RERUNS).where(attrs.RERUN_CAUSE, LOST_WORK), *STEP, attrs.RERUN_CAUSE),
        f"{_step} had finished and ran again: {_value_of(attrs.RERUN_CAUSE)}",
    ),
    Alert(
        "NoeticRunFailed",
        "warning",
        _any(Series(metrics.ATTEMPT_DURATION).where(attrs.OUTCOME, "failed"), attrs.WORKFLOW),
        f"Runs of {_workflow} failed: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticAttemptInterrupted",
        "warning",
        _any(_interrupted.unless(failures.INTERRUPTED_BY, "shutdown"), attrs.WORKFLOW),
        f"Attempts of {_workflow} were killed, or a step exited: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticChannelDrop",
        "warning",
        _any(
            Series(metrics.CHANNEL_WARNINGS).where(attrs.CHANNEL_WARNING, ".+_drop"),
            attrs.WORKFLOW,
            attrs.CHANNEL_NAME,
        ),
        f"Channel {_value_of(attrs.CHANNEL_NAME)} of {_workflow} lost messages: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticAgentUndelivered",
        "warning",
        _any(Series(metrics.UNDELIVERED), *STEP),
        f"{_step} ended without delivering its work: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticToolErrors",
        "warning",
        f"({_tool_errors} >= 5) >= 0.2 * {_tool_calls}",
        f"Calls to the tool {_value_of(genai.TOOL_NAME)} failed: {{{{ $value }}}}",
    ),
    Alert(
        "NoeticSpendHigh",
        "warning",
        f"({_spend['1h']} > 10) > 0.25 * {_spend['1d']}",
        f'{_value_of(metrics.SERVICE)} spent ${{{{ $value | printf "%.2f" }}}} in the last hour',
    ),
    Alert(
        "NoeticUncertainEffect",
        "critical",
        _asked("uncertain"),
        f"{_step} may or may not have had its side effect, and waits for a person",
    ),
    Alert("NoeticApprovalRequested", "info", _asked("approval"), f"{_step} waits for approval"),
    Alert(
        "NoeticRequestExpired",
        "warning",
        _any(Series(metrics.REQUEST_WAIT).where(attrs.REQUEST_ANSWER, "expired"), *STEP),
        f"Nobody answered {_step} in time",
    ),
    Alert(
        "NoeticLongWait",
        "warning",
        f"{Series(metrics.OLDEST_WAIT).highest(*STORE)} > 3600",
        f"A run in {_store} has waited {{{{ $value | humanizeDuration }}}} for a person",
    ),
    Alert(
        "NoeticQueueNotDraining",
        "warning",
        f"{Series(metrics.RUNS_QUEUED).highest(*STORE)} > 0",
        f"The queue of {_store} has not been empty for 30 minutes",
        hold="30m",
    ),
    Alert(
        "NoeticNoWorker",
        "critical",
        f"max by ({', '.join(map(label, STORE))}) (max_over_time({_running.selector()}[1h]))"
        f" unless {_running.highest(*STORE)}",
        f"No worker of {_store} reports any more",
        hold="5m",
    ),
    Alert(
        "NoeticExportBacklog",
        "warning",
        f"{Series(metrics.UNSENT_SPANS).highest(*STORE)} > 10000",
        f"{{{{ $value }}}} spans in {_store} are not exported yet",
        hold="10m",
    ),
    Alert(
        "NoeticIndexLagging",
        "warning",
        # Either the receiver has spans and has not indexed them, or it takes none.
        "count(noetic_index_lag_seconds > 300) or count("
        f"min_over_time(otelcol_exporter_queue_size{_TO_INDEX}[5m]) > 100) or count("
        f"min_over_time(otelcol_exporter_queue_size{_TO_INDEX}[5m]) > 0 unless on (instance)"
        f" increase(otelcol_exporter_sent_spans{_TO_INDEX}[5m]) > 0)",
        "The index is minutes behind, and so are the dashboards",
        hold="5m",
    ),
    Alert(
        "NoeticCollectorDown",
        "critical",
        'min by (job) (up{job="noetic-collector"}) == 0',
        "The Collector does not answer, so the other alerts cannot fire",
        hold="2m",
    ),
    Alert(
        "NoeticCollectorQueueFilling",
        "critical",
        "max by (exporter) (otelcol_exporter_queue_size / otelcol_exporter_queue_capacity) > 0.5",
        "The Collector's queue for {{ $labels.exporter }} is more than half full",
        hold="2m",
    ),
    Alert(
        "NoeticSeriesLimitNear",
        "warning",
        "otelcol_deltatocumulative_streams_tracked / otelcol_deltatocumulative_streams_limit > 0.8",
        "The Collector is near its limit of series, past which new ones are not counted",
    ),
]


def render() -> str:
    rules = [
        {
            "alert": alert.name,
            "expr": alert.expression,
            **({"for": alert.hold} if alert.hold else {}),
            "labels": {"severity": alert.severity},
            "annotations": {
                "summary": alert.summary,
                "runbook": f"docs/guides/monitor/alerts.md#{alert.name.lower()}",
            },
        }
        for alert in ALERTS
    ]
    groups = {"groups": [{"name": "noetic-otel", "rules": rules}]}
    header = "# Generated from dashboards/alerts.py by `make dashboards`.\n"
    return header + yaml.safe_dump(groups, sort_keys=False, width=100)
