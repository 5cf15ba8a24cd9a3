apiVersion: 1
providers:
  - name: noetic-otel
    type: file
    folder: noetic-otel
    options:
      path: /etc/noetic/dashboards
