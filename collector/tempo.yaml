# Tempo as one process, on local disk.
server:
  http_listen_port: 3200

distributor:
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:4317

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
    local:
      path: /var/tempo/blocks

overrides:
  defaults:
    global:
      # A run is one trace, and the default of 5 MB refuses the spans of a long one.
      max_bytes_per_trace: 100000000

usage_report:
  reporting_enabled: false
