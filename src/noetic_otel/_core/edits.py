"""Whether the code that made an entry is still the code that would run.

An entry names its own function's code under ``""``, and the code or version of each step under it,
since a finished step replays without calling those. A version, or a receipt, ends the list. The
receipt of a model's tool call does not, since it only keeps a conversation whole. An edit to a side
effect runs nothing again, so its code is listed only for the audit to report.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from noetic_otel._conventions import genai
from noetic_otel._core.attempt import OpenFrame
from noetic_otel._core.interface import Call
from noetic_otel._steps.code import hashes_in_source
from noetic_otel._steps.definition import Definition, latest_marks
from noetic_otel._store.records import Entry

_SEVERAL = "?"
"""Two functions went by one name, so nothing shows that both are unchanged."""
_AND = "\t"
"""Between the marks of agents that share a name."""
_EFFECT = "\n"
"""Before the name of a side effect."""


def note_call(parent: OpenFrame, call: Call, entry: Entry | None = None) -> None:
    """Make the step, and those under its replayed ``entry``, part of its ancestors' entries."""
    step = call.tool or call.step
    if call.tool is None and call.receipt:
        return
    if parent.footprint.last_step is not step:
        prefix = "" if step.idempotent else _EFFECT
        marks = {prefix + name: mark for name, mark in step.marks.items()}
        # A resume that replays the builder never builds the agent, and its code counts instead.
        _note(parent, marks, below=step.builder and step.builder())
        parent.footprint.last_step, step.has_run = step, True
    if entry is not None and entry.code and not (_ends_the_list(call) or _stands(call, entry)):
        below = {name: mark for name, mark in entry.code.items() if name}
        if call.tool is not None:
            # The conversation has gone on past an edit, which must not count again at each resume.
            below = {name: mark for name, mark in below.items() if _is_current(name, mark, step)}
        _note(parent, below)


def _note(parent: OpenFrame, marks: Mapping[str, str], *, below: object = None) -> None:
    for name, mark in marks.items():
        frame: OpenFrame | None = parent
        while frame is not None and frame is not below:
            is_last = frame.call is not None and _ends_the_list(frame.call)
            if (frame.call and _is_agent(frame.call)) or not is_last:
                code = frame.footprint.code = frame.footprint.code or {}
                if (joined := _joined(name, code.get(name, mark), mark)) == code.get(name):
                    break
                code[name] = joined
            frame = None if is_last else frame.parent


def _joined(name: str, known: str, mark: str) -> str:
    if known == mark:
        return mark
    return _SEVERAL if _function(name) else _AND.join(sorted({*f"{known}{_AND}{mark}".split(_AND)}))


def code_of(frame: OpenFrame, call: Call) -> dict[str, str]:
    signature = (call.tool or call.step).signature
    # A new conversation could repeat its side effects, so this one stands as a receipt does.
    stands = _is_agent(call) and frame.node.side_effects()
    return {"": signature.code if signature and not stands else ""} | (frame.footprint.code or {})


def has_changed(call: Call, entry: Entry) -> bool:
    if entry.code is None or _keeps_its_value(call) or _stands(call, entry):
        return False
    if (call.step.kind == "code" or entry.code.get("")) and _is_edited(call.step, entry):
        return True
    below = (each for each in entry.code.items() if each[0] and not each[0].startswith(_EFFECT))
    return not all(_is_current(name, mark, call.step) for name, mark in below)


def is_from_other_code(call: Call, entry: Entry) -> bool:
    step, code = call.tool or call.step, entry.code or {}
    # Any other edit under a plain step has made it run again.
    prefix = "" if call.tool or _is_agent(call) else _EFFECT
    # A tool call of format 1 does not say what code it ran.
    if (call.tool is None or code.get("")) and _is_edited(step, entry):
        return True
    below = ((name, mark) for name, mark in code.items() if name and name.startswith(prefix))
    return not all(mark == _SEVERAL or _is_current(name, mark, step) for name, mark in below)


def prompts_in(entry: Entry) -> dict[str, str] | None:
    """An agent's ``code`` without the functions, which leaves its own and its sub-agents'."""
    return entry.code and {name: mark for name, mark in entry.code.items() if not _function(name)}


def _function(name: str) -> str:
    return name.rpartition(" ")[2]


def _is_edited(step: Definition, entry: Entry) -> bool:
    if step.signature is None:
        return False
    if entry.code is None or not (step.kind == "code" or entry.code.get("")):
        return entry.source != step.signature.source
    return entry.code.get("") != step.signature.code


def _is_agent(call: Call) -> bool:
    return call.step.kind in genai.PROMPTED_KINDS and call.step.signature is not None


def _stands(call: Call, entry: Entry) -> bool:
    return _is_agent(call) and not (entry.code or {}).get("")


def _keeps_its_value(call: Call) -> bool:
    return bool(call.step.version) or call.receipt or not call.step.idempotent


def _ends_the_list(call: Call) -> bool:
    if call.tool is None:
        return _keeps_its_value(call)
    return bool(call.tool.version) or not call.tool.idempotent


def _decisive(marks: Iterable[str]) -> set[str]:
    return {mark.partition("\n")[0] for mark in marks}


def _is_current(name: str, mark: str, above: Definition) -> bool:
    if latest := latest_marks(name.removeprefix(_EFFECT), above):
        return _decisive(mark.split(_AND)) <= _decisive(latest)
    # An agent has no function. One that is not built yet is built by a step, whose code counts.
    if not (function := _function(name)):
        return True
    text = mark.partition("\n")[2]
    if not (found := hashes_in_source(function, whole=bool(text))):
        # In doubt, a step runs again, but no edit is reported.
        return name.startswith(_EFFECT)
    return set(text.split()) == found if text else mark in found
