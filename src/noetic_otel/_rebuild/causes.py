"""The causes of findings, in plain words, with what prevents each."""

from __future__ import annotations

from functools import cached_property

from noetic_otel._rebuild.advice import advise, bytes_used, entries_used
from noetic_otel._rebuild.run import Run

EXPECTED = frozenset(
    {
        "interrupted",
        "failed",
        "cancelled",
        "paused",
        "waiting",
        "not_durable",
        "received",
        "descendant_open",
        "resolved",
        "unparsed",
    }
)
"""A step that runs again for one of these causes is no finding."""

_WORDS = {
    "evicted": ("The ledger was full, and the entry was evicted before the resume.", ""),
    "oversize": ("The entry was larger than max_entry_bytes, so it was never written.", ""),
    "unserialisable": (
        "An argument or the value could not be stored, so no entry was written.",
        "Name a client or other live argument in @step(ignore=...), and return a value that"
        " matches the step's annotation.",
    ),
    "write_failed": (
        "The store refused the entry.",
        "No setting helps: look for a full disk or a locked store in the run's log.",
    ),
    "corrupt": (
        "The stored entry could not be read back.",
        "If the value's type has changed, raise the step's version. Otherwise check the store.",
    ),
    "diverged": (
        "An attempt in between took another course, and the entry was dropped.",
        "Move whatever decides the course into a step, or give this step a replay_key.",
    ),
    "input_changed": (
        "The step was called with other arguments, or its closure or self held other values.",
        "If that was not meant, use noetic_otel's now(), random() and uuid4() for such values,"
        " name them in ignore=, or give the step a replay_key. Runtime(strict=True) stops instead.",
    ),
    "definition_changed": (
        "The step's version, kind or settings changed between attempts.",
        "If that was not meant, let runs finish under the definition that they started with.",
    ),
    "code_changed": (
        "The step's function, or that of a step under it, was edited after it ran.",
        "Give a step a version if it should replay whatever its code becomes.",
    ),
    "state_changed": (
        "The step read and wrote a state key, which held another value on the resume.",
        "Give each step a key of its own, or return the value.",
    ),
    "unclaimed": (
        "The step finished, but the completed run took another course and never used it.",
        "A parent's version or input changed, or a branch depends on something outside a step."
        " A replay_key lets a step be found under any parent. If an agent's timeout cut off the"
        " tool call above it, give that tool a shorter timeout of its own.",
    ),
    "never_claimed": (
        "The side effect may have happened, but the completed run knows nothing of it.",
        "Check it in the outside system, and undo it if need be. Decide branches inside steps, so"
        " that a resume takes the same one.",
    ),
    "output_changed": (
        "The step ran again with the same input, and gave another value. What ran after each value"
        " may not fit together.",
        "Check the side effects that came after the earlier value. Keep this step's entry, so that"
        " it replays: give it a version, and caps that leave it room.",
    ),
    "source_changed": (
        "The replayed value came from other code. A version or a receipt outlasts an edit.",
        "If the edit changes results, raise the step's version, so that it runs again.",
    ),
}
_UNKNOWN = (
    "The step had finished, and the trace does not say why its entry was not used.",
    "Check that every attempt used the same store. Runtime(strict=True) stops instead.",
)


def why(cause: str) -> str:
    return _WORDS.get(cause, _UNKNOWN)[0]


class Remedies:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def _for_caps(self) -> dict[str, str]:
        run, worst = self._run, advise([self._run])
        used = (entries_used(run), bytes_used(run)) if run.complete else (0, 0)
        entries = _enough("max_entries", used[0], worst.max_entries)
        size = _enough("max_entry_bytes", used[1], worst.max_entry_bytes)
        return {"evicted": entries, "oversize": f"{size} Or return a reference to the data."}

    def of(self, cause: str) -> str:
        if cause in ("evicted", "oversize"):
            return self._for_caps[cause]
        return _WORDS.get(cause, _UNKNOWN)[1]


def _enough(cap: str, used: int, worst: int) -> str:
    """``used`` is 0 if the trace lacks the spans that would tell."""
    words = f"Retention({cap}={used or worst}) would have been enough."
    return f"{words} Another kill may need {cap}={worst}." if 0 < used < worst else words
