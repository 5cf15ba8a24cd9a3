# The OpenTelemetry Collector for noetic-otel (contrib 0.165.0, or a build of manifest.yaml).
#
# Spans go to the index, Jaeger, Tempo and a file archive, and the alerts' metrics are derived from
# them. Logs go to the archive.
# Every address and folder is a variable with a default, so the file needs no editing.

extensions:
  file_storage:
    directory: ${env:NOETIC_COLLECTOR_DATA:-data}/queue
    create_directory: true
    # The sender forgets a span once it is accepted, so it must be on disk by then.
    fsync: true
    compaction:
      on_rebound: true
      directory: ${env:NOETIC_COLLECTOR_DATA:-data}/queue

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:NOETIC_OTLP_GRPC:-127.0.0.1:4317}
        max_recv_msg_size_mib: 20
      http:
        endpoint: ${env:NOETIC_OTLP_HTTP:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

  # Edits only the copy of a span that is counted. The back ends get spans as they were sent.
  transform/normalise:
    error_mode: silent
    trace_statements:
      # Older GenAI names, and those of @noetic-tools/core.
      - set(span.attributes["gen_ai.operation.name"], "chat") where span.name == "llm.call"
      - set(span.attributes["gen_ai.operation.name"], "execute_tool") where span.name == "tool.call"
      - set(span.attributes["gen_ai.provider.name"], span.attributes["gen_ai.system"]) where span.attributes["gen_ai.provider.name"] == nil and span.attributes["gen_ai.system"] != nil
      - set(span.attributes["gen_ai.tool.name"], span.attributes["tool.name"]) where span.attributes["gen_ai.tool.name"] == nil and span.attributes["tool.name"] != nil
      - set(span.attributes["noetic.cost.usd"], span.attributes["gen_ai.cost"]) where span.attributes["noetic.cost.usd"] == nil and span.attributes["gen_ai.cost"] != nil
      - set(span.attributes["gen_ai.usage.input_tokens"], span.attributes["gen_ai.usage.prompt_tokens"]) where span.attributes["gen_ai.usage.input_tokens"] == nil and span.attributes["gen_ai.usage.prompt_tokens"] != nil
      - set(span.attributes["gen_ai.usage.output_tokens"], span.attributes["gen_ai.usage.completion_tokens"]) where span.attributes["gen_ai.usage.output_tokens"] == nil and span.attributes["gen_ai.usage.completion_tokens"] != nil
      - set(span.attributes["gen_ai.usage.cache_read.input_tokens"], span.attributes["gen_ai.usage.cached_input_tokens"]) where span.attributes["gen_ai.usage.cache_read.input_tokens"] == nil and span.attributes["gen_ai.usage.cached_input_tokens"] != nil
      - set(span.attributes["gen_ai.usage.cache_creation.input_tokens"], span.attributes["gen_ai.usage.cache_write_tokens"]) where span.attributes["gen_ai.usage.cache_creation.input_tokens"] == nil and span.attributes["gen_ai.usage.cache_write_tokens"] != nil
      - set(span.attributes["gen_ai.usage.cache_creation.input_tokens"], span.attributes["gen_ai.usage.cache_write.input_tokens"]) where span.attributes["gen_ai.usage.cache_creation.input_tokens"] == nil and span.attributes["gen_ai.usage.cache_write.input_tokens"] != nil
      # Usage counts on model calls only, as some frameworks repeat it on the agent's span.
      # An ACP turn has no model calls of its own, so it stands for them.
      - set(span.attributes["model_call"], true) where IsMatch(span.attributes["gen_ai.operation.name"], "^(chat|text_completion|generate_content|embeddings|moderation|rerank)$") and span.attributes["noetic.usage.repeated"] == nil
      - set(span.attributes["model_call"], true) where span.attributes["gen_ai.operation.name"] == "invoke_agent" and span.attributes["noetic.span.seq"] != nil and span.attributes["gen_ai.usage.input_tokens"] != nil
      - set(span.attributes["error.type"], "interrupted") where span.attributes["error.type"] == nil and span.attributes["noetic.outcome"] == "interrupted"
      - set(span.attributes["error.type"], "_OTHER") where span.attributes["error.type"] == nil and span.status.code == STATUS_CODE_ERROR
      - set(span.attributes["seconds"], 0.0)
      - set(span.attributes["seconds"], Seconds(span.end_time - span.start_time)) where span.end_time_unix_nano > span.start_time_unix_nano
      # Without the sender's instance id, a resumed run goes on counting in the same series.
      - keep_keys(resource.attributes, ["service.name"])

  # Not for speed: it hands over one batch at a time. Concurrent requests would reach
  # delta_to_cumulative out of order, and it drops what is older than its last point.
  batch/in_order:
    timeout: 200ms

  transform/label:
    error_mode: ignore
    metric_statements:
      - set(datapoint.attributes["service.name"], resource.attributes["service.name"]) where resource.attributes["service.name"] != nil
      - set(datapoint.attributes["noetic.collector.id"], resource.attributes["signal_to_metrics.service.instance.id"]) where resource.attributes["signal_to_metrics.service.instance.id"] != nil

  delta_to_cumulative:
    # A drop is rare, and a series that was forgotten would start again from zero.
    max_stale: &for_ever 87600h
    max_streams: 50000

connectors:
  signal_to_metrics:
    error_mode: ignore
    spans:
      - name: noetic.attempts.started
        unit: "{attempt}"
        conditions: ['span.attributes["noetic.span.seq"] == 1']
        attributes: [&workflow {key: gen_ai.workflow.name}]
        sum: &count {value: "1", monotonic: true}
      - name: noetic.attempt.duration
        unit: s
        conditions: ['span.attributes["noetic.span.seq"] == 0']
        attributes: [*workflow, &outcome {key: noetic.outcome}, {key: noetic.interrupted.by, optional: true}]
        histogram: &duration
          value: span.attributes["seconds"]
          buckets: [0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 180, 600, 1800, 7200]
      - name: noetic.step.duration
        unit: s
        # A step that stopped to ask a person did not run, nor did one that was refused.
        conditions:
          - span.attributes["noetic.step.ran"] == nil and span.attributes["noetic.outcome"] != "replayed" and span.attributes["noetic.outcome"] != "paused"
          - span.attributes["noetic.step.ran"] == nil and span.attributes["noetic.outcome"] == "paused" and span.attributes["noetic.request.id"] == nil
        attributes: [*workflow, &step {key: noetic.node.id, optional: true}, {key: noetic.step.kind}, *outcome]
        histogram: *duration
      - name: noetic.loop.length
        unit: "{pass}"
        conditions: ['span.attributes["noetic.loop.passes"] != nil']
        attributes: [*workflow, *step, *outcome]
        histogram:
          value: span.attributes["noetic.loop.passes"]
          buckets: [1, 2, 3, 5, 10, 20, 50, 100, 250, 1000]
      - name: noetic.channel.warnings
        unit: "{warning}"
        conditions: ['span.attributes["noetic.channel.count"] > 0']
        attributes: [*workflow, {key: noetic.channel.name}, {key: noetic.channel.warning}]
        sum: {value: 'span.attributes["noetic.channel.count"]', monotonic: true}
      - name: noetic.request.pauses
        unit: "{pause}"
        conditions: ['span.attributes["noetic.outcome"] == "paused" and span.attributes["noetic.request.answer"] == nil']
        attributes: [*workflow, *step, {key: noetic.request.kind}]
        sum: *count
      - name: noetic.request.wait
        unit: s
        conditions: ['span.attributes["noetic.request.waited_seconds"] != nil']
        attributes: [*workflow, *step, {key: noetic.request.kind}, {key: noetic.request.answer}]
        histogram:
          value: span.attributes["noetic.request.waited_seconds"]
          buckets: [10, 60, 300, 900, 1800, 3600, 14400, 43200, 86400, 259200, 604800]

      - name: noetic.replays
        unit: "{step}"
        conditions: ['span.attributes["noetic.outcome"] == "replayed"']
        attributes: [*workflow, *step]
        sum: *count
      - name: noetic.replays.stale
        unit: "{step}"
        conditions: ['span.attributes["noetic.replay.source"] != nil']
        attributes: [*workflow, *step]
        sum: *count
      - name: noetic.saved.time
        unit: s
        conditions: ['span.attributes["noetic.replay.saved_seconds"] >= 0']
        attributes: [*workflow, *step]
        sum: {value: 'Double(span.attributes["noetic.replay.saved_seconds"])', monotonic: true}
      - name: noetic.saved.tokens
        unit: "{token}"
        conditions: ['span.attributes["noetic.replay.saved_input_tokens"] > 0']
        attributes: [*workflow, *step, &input {key: noetic.token.type, default_value: input}]
        sum: {value: 'span.attributes["noetic.replay.saved_input_tokens"]', monotonic: true}
      - name: noetic.saved.tokens
        unit: "{token}"
        conditions: ['span.attributes["noetic.replay.saved_output_tokens"] > 0']
        attributes: [*workflow, *step, &output {key: noetic.token.type, default_value: output}]
        sum: {value: 'span.attributes["noetic.replay.saved_output_tokens"]', monotonic: true}
      - name: noetic.saved.cost
        unit: "{USD}"
        conditions: ['span.attributes["noetic.replay.saved_cost_usd"] > 0']
        attributes: [*workflow, *step]
        sum: {value: 'Double(span.attributes["noetic.replay.saved_cost_usd"])', monotonic: true}
      - name: noetic.reruns
        unit: "{step}"
        attributes: [*workflow, *step, {key: noetic.rerun.cause}]
        sum: *count

      - name: noetic.ledger.entry.size
        unit: By
        conditions: ['span.attributes["noetic.ledger.bytes"] != nil']
        attributes: [*workflow, *step, {key: noetic.ledger.outcome}]
        histogram:
          value: span.attributes["noetic.ledger.bytes"]
          buckets: [64, 256, 1024, 4096, 16384, 32768, 65536, 98304, 131072, 262144, 1048576, 4194304, 16777216]
      - name: noetic.ledger.held
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.outcome"] == "recorded"']
        attributes: [*workflow]
        histogram:
          value: span.attributes["noetic.ledger.entries"]
          buckets: [5, 10, 25, 50, 100, 250, 500, 750, 900, 1000, 2500, 5000, 10000, 100000]
      # One span can cause drops for several reasons, so each reason has a rule.
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.outcome"] == "oversize"']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: oversize}]
        sum: *count
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.outcome"] == "unserialisable"']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: unserialisable}]
        sum: *count
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.outcome"] == "write_failed"']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: write_failed}]
        sum: *count
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.evicted"] > 0']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: evicted}]
        sum: {value: 'span.attributes["noetic.ledger.evicted"]', monotonic: true}
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.diverged"] > 0']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: diverged}]
        sum: {value: 'span.attributes["noetic.ledger.diverged"]', monotonic: true}
      - name: noetic.ledger.drops
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.corrupt"] > 0']
        attributes: [*workflow, *step, {key: noetic.drop.reason, default_value: corrupt}]
        sum: {value: 'span.attributes["noetic.ledger.corrupt"]', monotonic: true}
      - name: noetic.ledger.exposed_evictions
        unit: "{entry}"
        conditions: ['span.attributes["noetic.ledger.evicted_exposed"] > 0']
        attributes: [*workflow, *step]
        sum: {value: 'span.attributes["noetic.ledger.evicted_exposed"]', monotonic: true}
      - name: noetic.exposed.steps
        unit: "{step}"
        conditions: ['span.attributes["noetic.exposure.steps"] > 0']
        attributes: [*workflow, *outcome]
        sum: {value: 'span.attributes["noetic.exposure.steps"]', monotonic: true}
      - name: noetic.ledger.entry_cap
        unit: "{entry}"
        conditions: ['span.attributes["noetic.retention.max_entries"] != nil']
        attributes: [*workflow]
        gauge: {value: 'span.attributes["noetic.retention.max_entries"]'}
      - name: noetic.ledger.size_cap
        unit: By
        conditions: ['span.attributes["noetic.retention.max_entry_bytes"] != nil']
        attributes: [*workflow]
        gauge: {value: 'span.attributes["noetic.retention.max_entry_bytes"]'}

      - name: noetic.model.duration
        unit: s
        conditions: ['span.attributes["model_call"] == true']
        attributes:
          - &provider {key: gen_ai.provider.name, default_value: unknown}
          - &model {key: gen_ai.request.model, default_value: unknown}
          - &error {key: error.type, optional: true}
        histogram: *duration
      - name: noetic.model.tokens
        unit: "{token}"
        conditions: ['span.attributes["model_call"] == true and Int(span.attributes["gen_ai.usage.input_tokens"]) >= 0']
        attributes: [*provider, *model, *input]
        sum: {value: 'Int(span.attributes["gen_ai.usage.input_tokens"])', monotonic: true}
      - name: noetic.model.tokens
        unit: "{token}"
        conditions: ['span.attributes["model_call"] == true and Int(span.attributes["gen_ai.usage.output_tokens"]) >= 0']
        attributes: [*provider, *model, *output]
        sum: {value: 'Int(span.attributes["gen_ai.usage.output_tokens"])', monotonic: true}
      - name: noetic.model.tokens
        unit: "{token}"
        conditions: ['span.attributes["model_call"] == true and Int(span.attributes["gen_ai.usage.cache_read.input_tokens"]) >= 0']
        attributes: [*provider, *model, {key: noetic.token.type, default_value: cache_read}]
        sum: {value: 'Int(span.attributes["gen_ai.usage.cache_read.input_tokens"])', monotonic: true}
      - name: noetic.model.tokens
        unit: "{token}"
        conditions: ['span.attributes["model_call"] == true and Int(span.attributes["gen_ai.usage.cache_creation.input_tokens"]) >= 0']
        attributes: [*provider, *model, {key: noetic.token.type, default_value: cache_write}]
        sum: {value: 'Int(span.attributes["gen_ai.usage.cache_creation.input_tokens"])', monotonic: true}
      - name: noetic.model.cost
        unit: "{USD}"
        # One infinite cost would stay in the total for good.
        conditions: ['span.attributes["model_call"] == true and Double(span.attributes["noetic.cost.usd"]) >= 0 and Double(span.attributes["noetic.cost.usd"]) < 1000000']
        attributes: [*provider, *model]
        sum: {value: 'Double(span.attributes["noetic.cost.usd"])', monotonic: true}
      - name: noetic.model.unpriced
        unit: "{call}"
        conditions: ['span.attributes["model_call"] == true and span.attributes["gen_ai.usage.input_tokens"] != nil and span.attributes["noetic.cost.usd"] == nil']
        attributes: [*provider, *model]
        sum: *count
      - name: noetic.tool.duration
        unit: s
        conditions: ['span.attributes["gen_ai.operation.name"] == "execute_tool" and span.attributes["noetic.outcome"] != "paused"']
        attributes: [{key: gen_ai.tool.name, default_value: unknown}, *error]
        histogram: *duration
      - name: noetic.agent.undelivered
        unit: "{run}"
        conditions: ['span.attributes["noetic.agent.delivery_passed"] == false']
        attributes: [*workflow, *step]
        sum: *count
      - name: noetic.context.reanchors
        unit: "{epoch}"
        attributes: [*provider, *model, {key: noetic.context.reanchor_reason}, {key: noetic.context.reanchor_layer, optional: true}]
        sum: *count

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:NOETIC_JAEGER_OTLP:-127.0.0.1:14317}
    tls: {insecure: true}
    retry_on_failure: &retry
      initial_interval: 1s
      max_interval: 15s
      max_elapsed_time: 0s
    sending_queue: &queue
      storage: file_storage
      queue_size: 100000
      # Both back ends refuse a message over 4 MiB for good, so larger ones are split.
      batch: {sizer: bytes, min_size: 1, max_size: 3000000, flush_timeout: 200ms}
  otlp_grpc/tempo:
    endpoint: ${env:NOETIC_TEMPO_OTLP:-127.0.0.1:24317}
    tls: {insecure: true}
    retry_on_failure: *retry
    sending_queue: *queue
  otlp_http/index:
    endpoint: ${env:NOETIC_INDEX_OTLP:-http://127.0.0.1:4319}
    headers:
      Authorization: Bearer ${env:NOETIC_INDEX_TOKEN:-none}
    retry_on_failure: *retry
    sending_queue: *queue
  file/archive:
    path: ${env:NOETIC_COLLECTOR_DATA:-data}/archive/traces.jsonl
    create_directory: true
    # With rotation the exporter appends and writes through. Without it, it empties the file at
    # each start and loses its buffer when killed.
    rotation: &rotation {max_megabytes: 100, max_backups: 100}
  # Beside the spans, so that a command that reads the folder finds both.
  file/logs:
    path: ${env:NOETIC_COLLECTOR_DATA:-data}/archive/logs.jsonl
    create_directory: true
    rotation: *rotation

  prometheus/spans:
    endpoint: ${env:NOETIC_SPAN_METRICS:-127.0.0.1:8889}
    translation_strategy: UnderscoreEscapingWithSuffixes
    without_scope_info: true
    metric_expiration: *for_ever
  # Apart from the counters, because the gauges of a worker that is gone must expire.
  prometheus/gauges:
    endpoint: ${env:NOETIC_GAUGE_METRICS:-127.0.0.1:8890}
    translation_strategy: UnderscoreEscapingWithSuffixes
    without_scope_info: true
    metric_expiration: 3m

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/index, otlp_grpc/jaeger, otlp_grpc/tempo, file/archive]
    traces/count:
      receivers: [otlp]
      processors: [memory_limiter, transform/normalise, batch/in_order]
      exporters: [signal_to_metrics]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [file/logs]
    metrics/spans:
      receivers: [signal_to_metrics]
      processors: [transform/label, delta_to_cumulative]
      exporters: [prometheus/spans]
    metrics/gauges:
      receivers: [otlp]
      processors: [memory_limiter, transform/label]
      exporters: [prometheus/gauges]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:NOETIC_COLLECTOR_METRICS_HOST:-127.0.0.1}
                port: ${env:NOETIC_COLLECTOR_METRICS_PORT:-8888}
                without_type_suffix: true
                without_units: true
