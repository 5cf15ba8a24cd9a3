"""PromQL over the declared metrics, for the alerts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from noetic_otel._conventions import metrics
from noetic_otel._conventions.metrics import Metric

LOST_WORK = (
    "evicted|oversize|unserialisable|write_failed|corrupt|diverged|code_changed|state_changed"
)
"""The re-run causes that the audit counts as findings."""

_UNIT_SUFFIXES = {"s": "_seconds", "By": "_bytes"}


def label(attribute: str) -> str:
    return attribute.replace(".", "_")


def series_name(metric: Metric) -> str:
    """The name that the Collector exposes; for a histogram, that of its count."""
    suffix = {"counter": "_total", "histogram": "_count", "gauge": ""}[metric.instrument]
    return label(metric.name) + _UNIT_SUFFIXES.get(metric.unit, "") + suffix


@dataclass(frozen=True)
class Series:
    """Some series of a metric."""

    metric: Metric
    matchers: tuple[str, ...] = ()

    def where(self, attribute: str, pattern: str) -> Series:
        return replace(self, matchers=(*self.matchers, f'{self._label(attribute)}=~"{pattern}"'))

    def unless(self, attribute: str, value: str) -> Series:
        """A series that lacks the label stays."""
        return replace(self, matchers=(*self.matchers, f'{self._label(attribute)}!="{value}"'))

    def selector(self) -> str:
        matchers = ", ".join(self.matchers)
        return series_name(self.metric) + (f"{{{matchers}}}" if matchers else "")

    def total(self, *by: str, window: str) -> str:
        """Exactly what was counted in the window.

        ``increase()`` would miss a series' first sample, which for a rare event is the only one,
        and would extrapolate to fractions. These series never reset (see ``metrics.COLLECTOR``),
        so the answer is the last value, less the value before the window if there was one.
        """
        selector = self.selector()
        last = f"max_over_time({selector}[{window}])"
        before = f"last_over_time({selector}[1h] offset {window})"
        return f"{self._aggregate('sum', by)}({last} - {before} or {last})"

    def highest(self, *by: str) -> str:
        return f"{self._aggregate('max', by)}({self.selector()})"

    def _label(self, attribute: str) -> str:
        if attribute not in (metrics.SERVICE, *self.metric.labels):
            raise ValueError(f"{self.metric.name} has no label {attribute}")
        return label(attribute)

    def _aggregate(self, operator: str, by: tuple[str, ...]) -> str:
        return f"{operator} by ({', '.join(map(self._label, by))}) " if by else operator
