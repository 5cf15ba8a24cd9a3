"""A child with its own state and an empty conversation: in a task, a process or a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from noetic_otel._conventions import attrs, names
from noetic_otel._core import (
    AsyncStep,
    Call,
    Frame,
    current_frame,
    forwarded,
    look_aside,
    private_state,
    publish,
    require_placement,
    within,
)
from noetic_otel._flow.detached import Detached, attach, keep_going
from noetic_otel._flow.hand_over import CONVERSATION_PREFIXES, ending, hand_over_of
from noetic_otel._ledger.identity import fingerprint
from noetic_otel._runtime.driving.driver import enrol
from noetic_otel._runtime.engine import frame_engine, frame_service
from noetic_otel._runtime.launch import Launch
from noetic_otel._steps.checks import require_name
from noetic_otel._steps.definition import Definition, Step, definition_of, is_async
from noetic_otel._steps.signature import arguments_of
from noetic_otel._telemetry.nesting import current_baggage
from noetic_otel.errors import RunFailure, UsageError

MAX_DEPTH = 64
_DEPTH = "spawn.depth"


class _Spawn:
    def __call__(
        self,
        id: str,
        child: Step,
        *,
        timeout: float | None = None,
        context: Sequence[Any] | None = None,
        subprocess: bool | None = None,
    ) -> AsyncStep:
        """A step that runs ``child`` on a copy of the run's state, with an empty conversation.

        The child shares the run's channels and ledger, and its usage counts even if it fails.

        Args:
            timeout: Seconds after which the child is cancelled and ``step_timeout`` is raised.
            context: Layers for the child, in place of those that it would inherit.
            subprocess: Run the child's code steps in one process of their own, or not.
        """
        layers = _layers(id, context)
        definition = _define(id, child, layers, subprocess, timeout=timeout)

        def placed(choice: bool | None) -> AsyncStep:
            if timeout is not None and not choice and not is_async(child):
                raise UsageError(
                    "INVALID_STEP_OPTIONS",
                    f"Spawn {id!r} has a timeout, but its child is a def, which cannot be stopped.",
                    "Make the child an async def, or give the spawn subprocess=True.",
                )

            async def body(frame: Frame, input: Any) -> Any:
                hand_over = hand_over_of(frame, layers)
                async with contextlib.AsyncExitStack() as afterwards:
                    with _child_of(frame) as inner:
                        if hand_over is not None:
                            await afterwards.enter_async_context(ending(hand_over, inner))
                            await hand_over.on_spawn(frame, inner, "spawn", layers)
                        value = await within(inner, choice, lambda: inner.invoke(child, input))
                    if hand_over is not None and not frame.halted:
                        value = await hand_over.on_return(frame, inner, value)
                return value

            async def run(input: Any = None) -> Any:
                parent = current_frame(f"The spawn step {id!r}")
                call = Call(definition, arguments_of({"input": input}))
                return await parent.dispatch(call, lambda frame: body(frame, input))

            return run

        definition.placed = lambda choice: forwarded(placed(choice))
        return publish(placed(subprocess), definition)

    def detached(
        self,
        id: str,
        child: Step,
        *,
        context: Sequence[Any] | None = None,
        thread: str | None = None,
        resource: str | None = None,
        subprocess: bool | None = None,
    ) -> Callable[..., Coroutine[Any, Any, Detached]]:
        """A step that starts ``child`` as a run of its own, and gives a handle at once.

        A resumed parent finds the same child. The child goes on if the parent ends first, until
        the runtime closes; it is then left to be resumed, like any other run.

        Args:
            context: The child's layers. It inherits none, since a worker may be the one to run it.
            thread: The child's session id, if not the parent's.
            resource: The child's resource id, if not the parent's.
        """
        layers = _layers(id, context)
        for what, name in (("thread", thread), ("resource", resource)):
            if name is not None:
                require_name(what, name, "INVALID_NAME")
        definition = _define(id, child, layers, subprocess, "detached", thread, resource)

        def enrol_child(frame: Frame, input: Any, launch: Launch) -> str:
            # The memo outlasts retention. With it, a child that has been pruned is not made again.
            if (memo := frame.history.memo) is None:
                memo = _enrol(frame, launch, input, thread, resource).encode()
                frame.history.set_memo(memo)
                frame.staging.checkpoint(frame.span)
            frame.span.record.attributes[attrs.CHILD_RUN] = run_id = memo.decode()
            return run_id

        def placed(choice: bool | None) -> AsyncStep:
            async def root(top: Frame, input: Any) -> Any:
                async with ending(hand_over := hand_over_of(top, layers), top):
                    if hand_over is not None:
                        await hand_over.on_spawn(top, top, "detached", layers)
                    return await within(top, choice, lambda: top.invoke(child, input))

            layer_ids = tuple(layer.id for layer in layers or ())
            launch = Launch(child, root, not layers and choice is None, layer_ids)

            async def run(input: Any = None) -> Detached:
                async def body(frame: Frame) -> Detached:
                    run_id = await frame.offload(enrol_child, frame, input, launch)
                    return Detached(run_id, id if layers or choice is not None else None)

                parent = current_frame(f"The spawn step {id!r}")
                engine = frame_engine(parent)
                call = Call(definition, arguments_of({"input": input}))
                handle = await parent.dispatch(call, body)

                def start() -> None:
                    if (stored := engine.store.get_run(handle.id)) is not None:
                        keep_going(engine, stored, lambda: launch)

                await look_aside(parent, start)
                return attach(handle, engine)

            run.__dict__["__noetic_launch__"] = launch
            return run

        definition.placed = lambda choice: forwarded(placed(choice))
        return publish(placed(subprocess), definition)


spawn = _Spawn()


def _define(
    id: str,
    child: Step,
    layers: tuple[Any, ...] | None,
    subprocess: bool | None,
    *settings: Any,
    timeout: float | None = None,
) -> Definition:
    definition_of(child)
    require_placement(subprocess)
    layer_ids = None if layers is None else [layer.id for layer in layers]
    return Definition(
        id, names.SPAWN, timeout=timeout, children=(child,), settings=[layer_ids, *settings]
    )


def _layers(id: str, context: Sequence[Any] | None) -> tuple[Any, ...] | None:
    if context is None:
        return None
    if not isinstance(context, list | tuple) or not all(
        hasattr(layer, "__noetic_hand_over__") for layer in context
    ):
        raise UsageError(
            "INVALID_LAYER",
            f"The context of spawn {id!r} is not a list of layers.",
            "Give a list of context layers, or [] for none.",
        )
    return tuple(context)


@contextlib.contextmanager
def _child_of(frame: Frame) -> Iterator[Frame]:
    """A second frame on the spawn's own node and span, which holds the child's state.

    The spawn's frame keeps the parent's, so that what a hand-over merges back is its effect.
    """
    with frame.entered(isolated=True) as inner:
        private = private_state(inner)
        depth = private[_DEPTH] = private.get(_DEPTH, 0) + 1
        if depth >= MAX_DEPTH:
            message = f"Spawns are nested {depth} deep, which is the limit."
            raise RunFailure("step_failed", message, step_id=frame.step_id, limit=MAX_DEPTH)
        for key in [key for key in private if key.startswith(CONVERSATION_PREFIXES)]:
            del private[key]
        yield inner


def _tag_of(frame: Frame) -> str:
    """The child's id is in its own keys, so it must not depend on the store either."""
    key = frame.idempotency_key
    # A run's id is exported, and an idempotency key is not.
    return (key if frame.history.is_format_1 else fingerprint(key.encode()).hex())[:12]


def _enrol(
    frame: Frame, launch: Launch, input: Any, thread: str | None, resource: str | None
) -> str:
    engine, parent, child = frame_engine(frame), frame.run, launch.child
    stem = parent.run_id.encode()[:100].decode(errors="ignore")
    run = engine.describe(
        child,
        (input,),
        f"{stem}.{_tag_of(frame)}",
        thread or parent.session_id,
        resource or parent.resource_id,
        parent.labels,
    )
    if run.arguments is None:
        raise UsageError(
            "INVALID_SPAWN_INPUT",
            f"The input of the detached spawn {frame.step_id!r} cannot be stored, so its child"
            " could not be resumed.",
            "Give it a value that a step could return, for a parameter that is not ignored.",
        )
    with _child_of(frame) as inner:
        run.state = {key: inner.state.read(key) or b"" for key in inner.state.keys()}  # noqa: SIM118
    run.digest_key = run.digest_key or parent.digest_key
    run.parent_run = parent.run_id
    run.doubtful = parent.doubtful or frame.history.may_replace_a_call()
    run.history_lost, run.caps = parent.history_lost, parent.caps
    run.baggage = current_baggage()
    run.parent_span = frame.span.record.trace_id, frame.span.record.span_id
    run.spawn_id, run.layer_ids = None if launch.is_plain else frame.step_id, launch.layer_ids
    # Only a worker's claim keeps to a limit, but a worker may lack the spawn that has its layers.
    service = frame_service(frame)
    run.submitted = launch.is_plain and service is not None and run.name in service.limited
    return enrol(engine, run, child, (input,)).run_id
