"""Reads every form that a trace comes in, from files, Jaeger and Tempo, into one span type."""

from noetic_otel.sources.problems import SourceWarning
from noetic_otel.sources.reader import read_spans
from noetic_otel.sources.writer import write_spans

__all__ = ["SourceWarning", "read_spans", "write_spans"]
