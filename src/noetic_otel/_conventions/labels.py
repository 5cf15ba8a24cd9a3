"""The labels that a user gives a run."""

from noetic_otel._conventions.registry import attribute

LABEL = attribute(
    "noetic.label.{name}",
    "string",
    "the attempt and its `attempt.start`",
    "One of the run's labels, such as its customer.",
)
PREFIX = LABEL.removesuffix("{name}")
