"""A detached child starts through its spawn, which gives it its layers and its process."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from noetic_otel._conventions import names
from noetic_otel._core import Frame, current_frame
from noetic_otel._ledger import values
from noetic_otel._runtime.targets import is_same_code
from noetic_otel._steps.definition import Step, built_ids, definition_of, find_step
from noetic_otel._store.protocol import Store
from noetic_otel._store.records import Run
from noetic_otel.errors import UsageError

_CHILD_ID = re.compile(r"\.[0-9a-f]{12}$")


@dataclass(frozen=True)
class Launch:
    """How a detached spawn starts its child. The spawn carries it as ``__noetic_launch__``."""

    child: Step
    root: Callable[[Frame, Any], Awaitable[Any]]
    is_plain: bool = True
    """It only calls the child, so any process that has the child can run it."""
    layer_ids: tuple[str, ...] = ()


def launch_named(spawn_id: str) -> Launch | None:
    return getattr(find_step(spawn_id), "__noetic_launch__", None)


def spawn_of(store: Store, run: Run) -> str | None:
    """The spawn that a run needs. Format 1 has that only in the parent's ledger."""
    if run.layer_ids is not None or run.parent_run is None:
        return run.spawn_id
    parent = store.get_run(run.parent_run)
    if not _CHILD_ID.search(run.run_id):
        # A fork needs what its source did, unless that id has since been given to another run.
        return spawn_of(store, parent) if parent and parent.created_at < run.created_at else None
    if parent is None:
        return _built_spawn_of(run)
    snapshot = store.snapshot(parent.run_id)
    spawns = (start for start in snapshot.starts if start.kind == names.SPAWN)
    if (row := next((it for it in spawns if it.memo == run.run_id.encode()), None)) is None:
        return _built_spawn_of(run)
    if entry := next((it for it in snapshot.entries if it.path == row.path), None):
        return values.decode(entry.output).spawn_id  # type: ignore[no-any-return]
    launch = launch_named(row.step_id)
    return None if launch and launch.is_plain else row.step_id


def _built_spawn_of(run: Run) -> str | None:
    """With its parent gone, the spawn in this process that would give such a child more."""
    launches = {id: found for id in built_ids() if (found := launch_named(id))}
    ours = {id: it for id, it in launches.items() if definition_of(it.child).id == run.name}
    if all(launch.is_plain for launch in ours.values()):
        return None
    if len(ours) > 1:
        raise UsageError(
            "UNKNOWN_STEP",
            f"The detached run {run.run_id!r} does not say which spawn started it, and its parent"
            f" is gone. These would run it differently: {', '.join(sorted(ours))}.",
            "Resume it in a process that has built only the right one, or cancel it.",
        )
    return next(iter(ours))


def launched(store: Store, run: Run, step: Step) -> Step:
    """What to call as the root of a stored run of ``step``."""
    if (spawn_id := spawn_of(store, run)) is None:
        return step
    launch = launch_named(spawn_id)
    child = launch and definition_of(launch.child)
    if not (launch and child and child.id == run.name and is_same_code(run, child)):
        raise UsageError(
            "UNKNOWN_STEP",
            f"The detached run {run.run_id!r} needs the spawn {spawn_id!r}, which gives it its"
            " layers or its process.",
            "Resume its parent, or build that spawn at the top level of a module that is imported"
            " here, with an id of its own.",
        )
    if lost := [id for id in run.layer_ids or () if id not in launch.layer_ids]:
        raise UsageError(
            "UNKNOWN_STEP",
            f"The detached run {run.run_id!r} began with layers that the spawn {spawn_id!r}"
            f" lacks here: {', '.join(lost)}.",
            "Resume it with the code that started it, or cancel it.",
        )

    async def root(input: Any = None) -> Any:
        return await launch.root(current_frame(), input)

    return root
