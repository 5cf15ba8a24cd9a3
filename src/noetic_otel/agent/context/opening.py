"""Puts layers in force for a step's descendants, and ends them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from noetic_otel.agent.context.budget import Limits
from noetic_otel.agent.context.cells import Cell, Register, Whose
from noetic_otel.agent.context.hooking import LayerContext, Mounted
from noetic_otel.agent.context.layer import Layer
from noetic_otel.agent.context.stack import Stack, stack_of
from noetic_otel.agent.context.view import EpochCells
from noetic_otel.agent.extension import AMBIENT_KEY
from noetic_otel.conventions import context as conventions
from noetic_otel.errors import Halt
from noetic_otel.flow import hand_over
from noetic_otel.runtime.completion import outcome_of
from noetic_otel.runtime.concurrency import Shield
from noetic_otel.runtime.frame import Frame

if TYPE_CHECKING:
    from noetic_otel.agent.tools import Tool


@dataclass(eq=False)
class Opening:
    """The layers that one step brings in. Given no frame, it only reads the store."""

    whose: Whose
    frame: Frame | None
    mounted: list[Mounted] = field(default_factory=list)
    _cells: list[Cell] = field(default_factory=list)
    _register: Register | None = None

    @classmethod
    def of(cls, frame: Frame) -> Opening:
        run = frame.attempt.run
        return cls(Whose(frame.attempt.store, run.session_id, run.resource_id), frame)

    async def open(
        self,
        layers: Sequence[Layer],
        limits: Mapping[str, Any],
        pool: Sequence[Tool] = (),
        *,
        inherit: bool = True,
    ) -> Stack:
        frame = self.frame
        outer = stack_of(frame) if frame else None
        settled = dataclasses.replace(outer.limits if outer else Limits(), **limits)
        self._register = await Register.open(frame) if frame else None
        for layer in sorted(layers, key=lambda layer: layer.slot):
            await self._mount(layer, outer.find(layer.id) if outer else None)
        hidden = {layer.id for layer in layers}
        kept = [m for m in outer.layers if m.layer.id not in hidden] if outer and inherit else []
        epoch = outer.epoch if outer else await self._epoch()
        pool = [*pool, *(outer.pool if outer else ())]
        stack = Stack([*kept, *self.mounted], settled, epoch, pool)
        if frame is not None:
            from noetic_otel.agent.context.hand_over import HAND_OVER

            others = [each for each in frame.ambient.get(AMBIENT_KEY, ()) if each is not outer]
            ours = {AMBIENT_KEY: (*others, stack), hand_over.AMBIENT_KEY: HAND_OVER}
            frame.ambient = {**frame.ambient, **ours}
            frame.span.record.attributes[conventions.LAYERS] = [m.layer.id for m in stack.layers]
        return stack

    async def _mount(self, layer: Layer, hidden: Mounted | None) -> None:
        frame, whose = self.frame, self.whose
        # State goes by id and scope, so a layer shares it with one that it hides.
        shared = hidden.cell if hidden and hidden.layer.scope == layer.scope else None
        key = f"layer.{layer.scope}:{layer.id}"
        cell = shared or Cell(key, whose.stored_name(layer.scope, layer.id))
        resumed = shared is None and await cell.load(whose, frame, self._register)
        mounted = Mounted(layer, cell, whose)
        context = LayerContext(mounted, frame)
        # It runs in every attempt, since it may open what ``dispose`` closes.
        if mounted.has("init"):
            error = (await mounted.call("init", context, keep=shared is not None)).error
            if error is not None:
                mounted.trace_failure(frame, "init", error)
                if layer.on_init_error == "disable":
                    return
                error.add_note(f"It came from the init hook of the layer {layer.id!r}.")
                raise error
        if shared is None:
            if not resumed:
                cell.begin(frame, self._register, context.state)
            self._cells.append(cell)
        self.mounted.append(mounted)

    async def _epoch(self) -> EpochCells:
        """The thread's own, unless this is a child. The keys are among those that a spawn drops."""
        frame, cells = self.frame, []
        is_child = frame is not None and (
            frame.attempt.run.parent_run is not None or any(f.isolated for f in frame.chain())
        )
        for part in ("epoch", "pins"):
            # No layer's id holds a control character, so these names are free.
            name = None if is_child else self.whose.stored_name("thread", f"\t{part}")
            cell = Cell(f"model.{part}", name)
            if name is not None and not await cell.load(self.whose, frame, self._register):
                cell.begin(frame, self._register, cell.get(frame))
            cells.append(cell)
        self._cells += cells
        return EpochCells(*cells)

    async def close(self, error: BaseException | None) -> None:
        """The last hooks run however the step ended, cancellation included."""
        frame = self.frame
        outcome = "completed"
        if frame is not None and (error is not None or frame.halted):
            outcome = outcome_of(frame, error or Halt())

        async def last_hooks() -> None:
            for mounted in self.mounted if frame else ():
                await self._last_hook(mounted, "on_complete", outcome)
            for mounted in reversed(self.mounted):
                await self._last_hook(mounted, "dispose")

        shield = Shield()
        if any(each.has("on_complete") or each.has("dispose") for each in self.mounted):
            await shield.run(last_hooks)
        if frame is not None:
            # A race hands its winner's state back with no word to us.
            for cell in self._cells:
                cell.store(frame, final=outcome == "completed")
        shield.release()

    async def _last_hook(self, mounted: Mounted, hook: str, *arguments: Any) -> None:
        if mounted.has(hook):
            # The frame remembers a halt, and the other layers must still get their turn.
            with contextlib.suppress(Halt):
                await mounted.hear(hook, LayerContext(mounted, self.frame), *arguments)

    @contextlib.asynccontextmanager
    async def holding(
        self, layers: Sequence[Layer], limits: Mapping[str, Any], pool: Sequence[Tool] = ()
    ) -> AsyncIterator[Stack]:
        try:
            yield await self.open(layers, limits, pool)
        except GeneratorExit:
            raise
        except BaseException as error:
            await self.close(error)
            raise
        await self.close(None)
