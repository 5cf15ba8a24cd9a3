"""The checks that options share."""

from collections.abc import Sequence

from noetic_otel.errors import UsageError


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(
            "INVALID_LIMIT", f"{name} is {value!r}.", "Give a whole number of at least 1."
        )


def require_amount(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise UsageError("INVALID_LIMIT", f"{name} is {value!r}.", "Give a number of at least 0.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(
            "UNKNOWN_MODE", f"{name} is {value!r}.", f"Use one of: {', '.join(choices)}."
        )
