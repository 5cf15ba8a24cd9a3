"""A durable runtime whose OpenTelemetry trace is a complete account of the run."""
