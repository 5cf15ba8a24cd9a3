"""Where a reading command gets its spans: a store, or files and servers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from noetic_otel.cli.when import parse_time
from noetic_otel.errors import UsageError


@dataclass
class Source:
    store: str | None = None
    origins: Sequence[str] = ()
    since: float | None = None
    headers: dict[str, str] = field(default_factory=dict)
    timeout: float = 30.0

    @classmethod
    def from_options(
        cls,
        store: str | None,
        origins: Sequence[str],
        since: str | None,
        headers: Sequence[str],
        timeout: float,
    ) -> Self:
        if store is not None and origins:
            raise UsageError(
                "TWO_SOURCES", "Both --store and --from were given.", "Give one of them."
            )
        start = None if since is None else parse_time(since, "--since")
        return cls(store, origins, start, {}, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass
