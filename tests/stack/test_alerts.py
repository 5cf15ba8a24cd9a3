"""Each rule in collector/alerts.yaml, through `promtool test rules`. Samples are a minute apart."""

import subprocess

import pytest
import yaml

from dashboards.alerts import ALERTS
from scripts.stack import BIN, CONFIGS

pytestmark = pytest.mark.stack

DROPS = 'noetic_ledger_drops_total{noetic_drop_reason="%s"}'
PAUSES = 'noetic_request_pauses_total{noetic_request_kind="%s"}'
INTERRUPTED = (
    'noetic_attempt_duration_seconds_count{noetic_outcome="interrupted",noetic_interrupted_by="%s"}'
)
QUEUED = 'otelcol_exporter_queue_size{exporter="otlp_http/index"}'
SENT = 'otelcol_exporter_sent_spans{exporter="otlp_http/index"}'
# The alert, a series that must fire it, and a like one that must not.
EVENTS = [
    ("NoeticExposedEviction", "noetic_ledger_exposed_evictions_total{}", DROPS % "evicted"),
    ("NoeticOversizeDrop", DROPS % "oversize", DROPS % "evicted"),
    ("NoeticUnserialisableDrop", DROPS % "unserialisable", DROPS % "oversize"),
    ("NoeticLedgerWriteFailed", DROPS % "write_failed", DROPS % "diverged"),
    ("NoeticCorruptEntry", DROPS % "corrupt", DROPS % "diverged"),
    (
        "NoeticWorkRanAgain",
        'noetic_reruns_total{noetic_rerun_cause="evicted"}',
        'noetic_reruns_total{noetic_rerun_cause="interrupted"}',
    ),
    (
        "NoeticRunFailed",
        'noetic_attempt_duration_seconds_count{noetic_outcome="failed"}',
        'noetic_attempt_duration_seconds_count{noetic_outcome="cancelled"}',
    ),
    (
        "NoeticAttemptInterrupted",
        'noetic_attempt_duration_seconds_count{noetic_outcome="interrupted"}',
        'noetic_attempt_duration_seconds_count{noetic_outcome="paused"}',
    ),
    ("NoeticAttemptInterrupted", INTERRUPTED % "exit", INTERRUPTED % "shutdown"),
    (
        "NoeticChannelDrop",
        'noetic_channel_warnings_total{noetic_channel_warning="subscriber_drop"}',
        'noetic_channel_warnings_total{noetic_channel_warning="unbounded_wait"}',
    ),
    ("NoeticAgentUndelivered", "noetic_agent_undelivered_total{}", "noetic_replays_total{}"),
    ("NoeticUncertainEffect", PAUSES % "uncertain", PAUSES % "approval"),
    ("NoeticApprovalRequested", PAUSES % "approval", PAUSES % "uncertain"),
    (
        "NoeticRequestExpired",
        'noetic_request_wait_seconds_count{noetic_request_answer="expired"}',
        'noetic_request_wait_seconds_count{noetic_request_answer="approved"}',
    ),
]
# The alert, its series, and the minutes at which it must be quiet and firing.
LEVELS = [
    (
        "NoeticToolErrors",
        # Too few errors, then enough, then as many among far more calls.
        {
            'noetic_tool_duration_seconds_count{error_type="KeyError"}': "0+1x60",
            "noetic_tool_duration_seconds_count": "0+2x20 140+100x39",
        },
        [4, 40],
        [5, 20],
    ),
    (
        "NoeticToolErrors",
        {'noetic_tool_duration_seconds_count{error_type="interrupted"}': "0+5x20"},
        [5, 20],
        [],
    ),
    (
        "NoeticSpendHigh",
        # A day at $12 an hour, an hour at $120, and $12 again.
        {"noetic_model_cost_total": "0+0.2x1440 290+2x59 408.2+0.2x120"},
        [30, 600, 1440, 1560],
        [1500],
    ),
    ("NoeticLongWait", {"noetic_runs_oldest_wait_seconds": "0+60x70 0x9"}, [59, 75], [62]),
    ("NoeticQueueNotDraining", {"noetic_runs_queued": "3x20 0 3x40"}, [20, 40], [55]),
    (
        "NoeticNoWorker",
        {
            'noetic_runs_running{exported_instance="a"}': "1x9 stale",
            'noetic_runs_running{exported_instance="b"}': "0x29 stale",
        },
        [5, 25, 100],
        [40],
    ),
    ("NoeticExportBacklog", {"noetic_spans_unsent": "20000x5 0 20000x20"}, [5, 12], [20]),
    ("NoeticIndexLagging", {"noetic_index_lag_seconds": "0+60x15 0x9"}, [5, 10, 17], [12]),
    ("NoeticIndexLagging", {QUEUED: "0x9 3x15 0x9"}, [9, 15, 27], [22]),
    ("NoeticIndexLagging", {QUEUED: "3x19 500x20", SENT: "0+50x40"}, [15, 25], [35]),
    (
        "NoeticCollectorDown",
        {'up{job="noetic-collector"}': "1 0 1x5 0x9", 'up{job="other"}': "0x20"},
        [1, 5],
        [12],
    ),
    (
        "NoeticCollectorQueueFilling",
        {"otelcol_exporter_queue_size": "0+10x10", "otelcol_exporter_queue_capacity": "100x10"},
        [5],
        [9],
    ),
    (
        "NoeticSeriesLimitNear",
        {
            "otelcol_deltatocumulative_streams_tracked": "0+10x10",
            "otelcol_deltatocumulative_streams_limit": "100x10",
        },
        [8],
        [9],
    ),
]


def case(alert, series, quiet, firing):
    query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": text} for name, text in series.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": 1}] if minute in firing else [],
            }
            for minute in (*quiet, *firing)
        ],
    }


def promtool(tmp_path, *cases, every="1m"):
    tests = {"rule_files": [str(CONFIGS / "alerts.yaml")], "tests": list(cases)}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(tests | {"evaluation_interval": every}))
    command = [BIN / "promtool", "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case():
    assert {each[0] for each in (*EVENTS, *LEVELS)} == {alert.name for alert in ALERTS}


@pytest.mark.parametrize(("alert", "series", "harmless"), EVENTS)
def test_an_event_fires_for_fifteen_minutes(tmp_path, alert, series, harmless):
    restarted = series.replace("{", '{noetic_collector_id="new",')
    promtool(
        tmp_path,
        # A series' first sample, which increase() would miss; then one more event.
        case(alert, {series: "_x10 1x29 2x30"}, [9, 26, 39, 56], [10, 24, 40, 54]),
        # A new Collector counts from nothing, to less than the old one had.
        case(alert, {series: "5x29 stale", restarted: "_x35 1x30"}, [25, 34, 51], [35]),
        # Missed scrapes do not make old events new.
        case(alert, {series: "5x19 stale _x19 5x40"}, [30, 40, 45, 54], []),
        case(alert, {harmless: "1+1x20"}, [0, 10], []),
    )


@pytest.mark.parametrize(("alert", "series", "quiet", "firing"), LEVELS)
def test_a_level_fires_while_it_lasts(tmp_path, alert, series, quiet, firing):
    every = "30m" if max(quiet) > 1000 else "1m"
    promtool(tmp_path, case(alert, series, quiet, firing), every=every)
