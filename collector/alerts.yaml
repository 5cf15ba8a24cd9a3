# Generated from dashboards/alerts.py by `make dashboards`.
groups:
- name: noetic-otel
  rules:
  - alert: NoeticExposedEviction
    expr: sum by (service_name, gen_ai_workflow_name) (max_over_time(noetic_ledger_exposed_evictions_total[15m])
      - last_over_time(noetic_ledger_exposed_evictions_total[1h] offset 15m) or max_over_time(noetic_ledger_exposed_evictions_total[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }} evicted entries that a resume would need: {{ $value
        }}. `noetic-otel advise` names the steps that are unsafe to evict'
      runbook: docs/guides/monitor/alerts.md#noeticexposedeviction
  - alert: NoeticOversizeDrop
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"oversize"}[15m])
      - last_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"oversize"}[1h] offset 15m) or max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"oversize"}[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} left no entry: it is over
        max_entry_bytes'
      runbook: docs/guides/monitor/alerts.md#noeticoversizedrop
  - alert: NoeticUnserialisableDrop
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"unserialisable"}[15m])
      - last_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"unserialisable"}[1h] offset 15m)
      or max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"unserialisable"}[15m])) > 0
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} left no entry: an argument
        or its result has no encoding'
      runbook: docs/guides/monitor/alerts.md#noeticunserialisabledrop
  - alert: NoeticLedgerWriteFailed
    expr: sum by (service_name, gen_ai_workflow_name) (max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"write_failed"}[15m])
      - last_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"write_failed"}[1h] offset 15m) or
      max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"write_failed"}[15m])) > 0
    labels:
      severity: critical
    annotations:
      summary: 'The store refused entries of {{ $labels.gen_ai_workflow_name }}: {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noeticledgerwritefailed
  - alert: NoeticCorruptEntry
    expr: sum by (service_name, gen_ai_workflow_name) (max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"corrupt"}[15m])
      - last_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"corrupt"}[1h] offset 15m) or max_over_time(noetic_ledger_drops_total{noetic_drop_reason=~"corrupt"}[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: 'Entries of {{ $labels.gen_ai_workflow_name }} could not be read back: {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noeticcorruptentry
  - alert: NoeticWorkRanAgain
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id, noetic_rerun_cause) (max_over_time(noetic_reruns_total{noetic_rerun_cause=~"evicted|oversize|unserialisable|write_failed|corrupt|diverged|code_changed|state_changed"}[15m])
      - last_over_time(noetic_reruns_total{noetic_rerun_cause=~"evicted|oversize|unserialisable|write_failed|corrupt|diverged|code_changed|state_changed"}[1h]
      offset 15m) or max_over_time(noetic_reruns_total{noetic_rerun_cause=~"evicted|oversize|unserialisable|write_failed|corrupt|diverged|code_changed|state_changed"}[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} had finished and ran again:
        {{ $labels.noetic_rerun_cause }}'
      runbook: docs/guides/monitor/alerts.md#noeticworkranagain
  - alert: NoeticRunFailed
    expr: sum by (service_name, gen_ai_workflow_name) (max_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"failed"}[15m])
      - last_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"failed"}[1h] offset 15m)
      or max_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"failed"}[15m])) > 0
    labels:
      severity: warning
    annotations:
      summary: 'Runs of {{ $labels.gen_ai_workflow_name }} failed: {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noeticrunfailed
  - alert: NoeticAttemptInterrupted
    expr: sum by (service_name, gen_ai_workflow_name) (max_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"interrupted",
      noetic_interrupted_by!="shutdown"}[15m]) - last_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"interrupted",
      noetic_interrupted_by!="shutdown"}[1h] offset 15m) or max_over_time(noetic_attempt_duration_seconds_count{noetic_outcome=~"interrupted",
      noetic_interrupted_by!="shutdown"}[15m])) > 0
    labels:
      severity: warning
    annotations:
      summary: 'Attempts of {{ $labels.gen_ai_workflow_name }} were killed, or a step exited: {{ $value
        }}'
      runbook: docs/guides/monitor/alerts.md#noeticattemptinterrupted
  - alert: NoeticChannelDrop
    expr: sum by (service_name, gen_ai_workflow_name, noetic_channel_name) (max_over_time(noetic_channel_warnings_total{noetic_channel_warning=~".+_drop"}[15m])
      - last_over_time(noetic_channel_warnings_total{noetic_channel_warning=~".+_drop"}[1h] offset 15m)
      or max_over_time(noetic_channel_warnings_total{noetic_channel_warning=~".+_drop"}[15m])) > 0
    labels:
      severity: warning
    annotations:
      summary: 'Channel {{ $labels.noetic_channel_name }} of {{ $labels.gen_ai_workflow_name }} lost messages:
        {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noeticchanneldrop
  - alert: NoeticAgentUndelivered
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_agent_undelivered_total[15m])
      - last_over_time(noetic_agent_undelivered_total[1h] offset 15m) or max_over_time(noetic_agent_undelivered_total[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} ended without delivering
        its work: {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noeticagentundelivered
  - alert: NoeticToolErrors
    expr: (sum by (service_name, gen_ai_tool_name) (max_over_time(noetic_tool_duration_seconds_count{error_type=~".+",
      error_type!="interrupted"}[15m]) - last_over_time(noetic_tool_duration_seconds_count{error_type=~".+",
      error_type!="interrupted"}[1h] offset 15m) or max_over_time(noetic_tool_duration_seconds_count{error_type=~".+",
      error_type!="interrupted"}[15m])) >= 5) >= 0.2 * sum by (service_name, gen_ai_tool_name) (max_over_time(noetic_tool_duration_seconds_count[15m])
      - last_over_time(noetic_tool_duration_seconds_count[1h] offset 15m) or max_over_time(noetic_tool_duration_seconds_count[15m]))
    labels:
      severity: warning
    annotations:
      summary: 'Calls to the tool {{ $labels.gen_ai_tool_name }} failed: {{ $value }}'
      runbook: docs/guides/monitor/alerts.md#noetictoolerrors
  - alert: NoeticSpendHigh
    expr: (sum by (service_name) (max_over_time(noetic_model_cost_total[1h]) - last_over_time(noetic_model_cost_total[1h]
      offset 1h) or max_over_time(noetic_model_cost_total[1h])) > 10) > 0.25 * sum by (service_name) (max_over_time(noetic_model_cost_total[1d])
      - last_over_time(noetic_model_cost_total[1h] offset 1d) or max_over_time(noetic_model_cost_total[1d]))
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service_name }} spent ${{ $value | printf "%.2f" }} in the last hour'
      runbook: docs/guides/monitor/alerts.md#noeticspendhigh
  - alert: NoeticUncertainEffect
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_request_pauses_total{noetic_request_kind=~"uncertain"}[15m])
      - last_over_time(noetic_request_pauses_total{noetic_request_kind=~"uncertain"}[1h] offset 15m) or
      max_over_time(noetic_request_pauses_total{noetic_request_kind=~"uncertain"}[15m])) > 0
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} may or may not have had
        its side effect, and waits for a person'
      runbook: docs/guides/monitor/alerts.md#noeticuncertaineffect
  - alert: NoeticApprovalRequested
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_request_pauses_total{noetic_request_kind=~"approval"}[15m])
      - last_over_time(noetic_request_pauses_total{noetic_request_kind=~"approval"}[1h] offset 15m) or
      max_over_time(noetic_request_pauses_total{noetic_request_kind=~"approval"}[15m])) > 0
    labels:
      severity: info
    annotations:
      summary: '{{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} waits for approval'
      runbook: docs/guides/monitor/alerts.md#noeticapprovalrequested
  - alert: NoeticRequestExpired
    expr: sum by (service_name, gen_ai_workflow_name, noetic_node_id) (max_over_time(noetic_request_wait_seconds_count{noetic_request_answer=~"expired"}[15m])
      - last_over_time(noetic_request_wait_seconds_count{noetic_request_answer=~"expired"}[1h] offset
      15m) or max_over_time(noetic_request_wait_seconds_count{noetic_request_answer=~"expired"}[15m]))
      > 0
    labels:
      severity: warning
    annotations:
      summary: Nobody answered {{ $labels.gen_ai_workflow_name }}/{{ $labels.noetic_node_id }} in time
      runbook: docs/guides/monitor/alerts.md#noeticrequestexpired
  - alert: NoeticLongWait
    expr: max by (service_name, noetic_store_id) (noetic_runs_oldest_wait_seconds) > 3600
    labels:
      severity: warning
    annotations:
      summary: A run in store {{ $labels.noetic_store_id }} has waited {{ $value | humanizeDuration }}
        for a person
      runbook: docs/guides/monitor/alerts.md#noeticlongwait
  - alert: NoeticQueueNotDraining
    expr: max by (service_name, noetic_store_id) (noetic_runs_queued) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The queue of store {{ $labels.noetic_store_id }} has not been empty for 30 minutes
      runbook: docs/guides/monitor/alerts.md#noeticqueuenotdraining
  - alert: NoeticNoWorker
    expr: max by (service_name, noetic_store_id) (max_over_time(noetic_runs_running[1h])) unless max by
      (service_name, noetic_store_id) (noetic_runs_running)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No worker of store {{ $labels.noetic_store_id }} reports any more
      runbook: docs/guides/monitor/alerts.md#noeticnoworker
  - alert: NoeticExportBacklog
    expr: max by (service_name, noetic_store_id) (noetic_spans_unsent) > 10000
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value }} spans in store {{ $labels.noetic_store_id }} are not exported yet'
      runbook: docs/guides/monitor/alerts.md#noeticexportbacklog
  - alert: NoeticIndexLagging
    expr: count(noetic_index_lag_seconds > 300) or count(min_over_time(otelcol_exporter_queue_size{exporter="otlp_http/index"}[5m])
      > 100) or count(min_over_time(otelcol_exporter_queue_size{exporter="otlp_http/index"}[5m]) > 0 unless
      on (instance) increase(otelcol_exporter_sent_spans{exporter="otlp_http/index"}[5m]) > 0)
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The index is minutes behind, and so are the dashboards
      runbook: docs/guides/monitor/alerts.md#noeticindexlagging
  - alert: NoeticCollectorDown
    expr: min by (job) (up{job="noetic-collector"}) == 0
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: The Collector does not answer, so the other alerts cannot fire
      runbook: docs/guides/monitor/alerts.md#noeticcollectordown
  - alert: NoeticCollectorQueueFilling
    expr: max by (exporter) (otelcol_exporter_queue_size / otelcol_exporter_queue_capacity) > 0.5
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: The Collector's queue for {{ $labels.exporter }} is more than half full
      runbook: docs/guides/monitor/alerts.md#noeticcollectorqueuefilling
  - alert: NoeticSeriesLimitNear
    expr: otelcol_deltatocumulative_streams_tracked / otelcol_deltatocumulative_streams_limit > 0.8
    labels:
      severity: warning
    annotations:
      summary: The Collector is near its limit of series, past which new ones are not counted
      runbook: docs/guides/monitor/alerts.md#noeticserieslimitnear
