"""``@tool``: a step that a model may call."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import anyio.to_thread

from noetic_otel._agent import ambient
from noetic_otel._agent.abort import Abort
from noetic_otel._agent.adapters import Files, Shell
from noetic_otel._agent.checks import of_type, one_of, positive_seconds, refuse_unknown
from noetic_otel._agent.content import flat
from noetic_otel._agent.hooks import log_failure
from noetic_otel._agent.inputs import AnnotatedInput, SchemaInput, annotations_of
from noetic_otel._agent.log import EventLog
from noetic_otel._agent.results import Refusal, ToolResult, as_result
from noetic_otel._agent.tool_parts import Display, ToolState, ToolUI, read_state, write_state
from noetic_otel._conventions import attrs, genai
from noetic_otel._conventions.span import Attributes
from noetic_otel._core import CURRENT, Call, Frame, RunContext, current_frame, forwarded
from noetic_otel._models.events import TokenUsage
from noetic_otel._models.messages import Message
from noetic_otel._models.protocol import ModelRequest, ToolSpec
from noetic_otel._models.schema import to_json
from noetic_otel._steps.checks import require_name
from noetic_otel._steps.definition import Definition, register
from noetic_otel._steps.policy import Retry
from noetic_otel._steps.signature import Signature
from noetic_otel.errors import UsageError


class LastStep(NamedTuple):
    text: str
    tool_calls: tuple[str, ...]
    stop: str
    usage: TokenUsage


class ModelCaller(NamedTuple):
    """What a tool may know of the agent run whose model called it."""

    call_id: str
    log: EventLog
    earlier: tuple[Message, ...]
    request: ModelRequest | None
    abort: Abort


@dataclass(frozen=True)
class ToolContext:
    """What a tool can know and do about its run. A handler gets this through a parameter that is
    annotated with it. No model sees that."""

    name: str
    call_id: str | None = None
    """The provider's id for the call, if a model made it."""
    _frame: Frame | None = None
    _caller: ModelCaller | None = None
    _state: ToolState | None = None
    _display: Display | None = None

    @property
    def run(self) -> RunContext:
        """The run's id, state and usage, as ``current_run()`` gives them."""
        return RunContext(self._frame or current_frame("A tool's run"))

    @property
    def turn(self) -> int | None:
        """The number, from 1, of the model's turn that made this call."""
        return len(self._caller.log.progress.run.turns) if self._caller else None

    @property
    def last_step(self) -> LastStep | None:
        """The model call that made this call."""
        if self._caller is None:
            return None
        log = self._caller.log
        turn = log.progress.run.turns[-1]
        events = (logged.event for logged in reversed(log.since(log.progress.run.seq)))
        usage = next((event for event in events if isinstance(event, TokenUsage)), TokenUsage())
        return LastStep(turn.text, tuple(call.name for call in turn.calls), turn.reason, usage)

    @property
    def view(self) -> tuple[Message, ...]:
        """The request as it was sent, layers included. After a resume, the conversation alone."""
        sent = self._caller.request if self._caller else None
        return sent.messages if sent else self.messages

    @property
    def files(self) -> Files:
        """The files that ``with_context`` was given, or else the local ones."""
        return (self._frame.ambient.get(ambient.FILES) if self._frame else None) or Files()

    @property
    def shell(self) -> Shell:
        """The shell that ``with_context`` was given, or else the local one."""
        return (self._frame.ambient.get(ambient.SHELL) if self._frame else None) or Shell()

    def get(self, layer: str | None = None) -> Any:
        """A copy of a layer's state or, with no id, of the state that this tool declares."""
        if layer is None:
            return read_state(self._own_state(), self._frame)
        frame = current_frame("A layer's state")
        return ambient.mounted_layer(frame, layer).state.get(frame)

    def set(self, value: Any, layer: str | None = None) -> None:
        """Replace the state that ``get`` gives. The write replays with this call."""
        if layer is None:
            write_state(self._own_state(), self._frame or current_frame("A tool's state"), value)
        else:
            frame = current_frame("A layer's state")
            ambient.mounted_layer(frame, layer).state.set(frame, value)

    def _own_state(self) -> ToolState:
        return self._state or ToolState(id=self.name)

    @property
    def session_id(self) -> str | None:
        """The id of the run's session, if it has one."""
        return self._frame.run.session_id if self._frame else None

    @property
    def idempotency_key(self) -> str | None:
        """A key to send with a side effect. The same whenever this call runs, and unlike any
        other's. ``None`` outside a run."""
        return self._frame.idempotency_key if self._frame else None

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation so far. A call shows only once it has its result."""
        return self._caller.earlier + self._caller.log.messages() if self._caller else ()

    def progress(self, value: Any) -> None:
        """Publish a live ``tool_progress`` event. Nothing stores it."""
        if self._frame:
            data = {"name": self.name, "call_id": self.call_id, "value": value}
            self._frame.emit("tool_progress", data)
        if self._display:
            self._display.progress(value)

    def abort(self) -> None:
        """End the agent run once the tools that have started are done."""
        if self._caller:
            self._caller.abort.abort()


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None
    idempotent: bool
    no_effect_on: tuple[type[Exception], ...]
    concurrency: Literal["exclusive", "shared"]
    needs_approval: bool | Callable[..., bool]
    approval_expiry: float | None
    delivers: bool
    retry: Retry | None
    timeout: float | None
    version: int | str | None
    state: ToolState | None
    ui: ToolUI | None


class Tool:
    """A handler with a name, a description and a schema. Make one with ``@tool``."""

    def __init__(
        self,
        handler: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        idempotent: bool = False,
        concurrency: Literal["exclusive", "shared"] = "exclusive",
        needs_approval: bool | Callable[..., bool] = False,
        approval_expiry: float | None = None,
        delivers: bool = False,
        retry: Retry | None = None,
        timeout: float | None = None,
        version: int | str | None = None,
        state: ToolState | None = None,
        ui: ToolUI | None = None,
        no_effect_on: tuple[type[Exception], ...] = (),
    ) -> None:
        self.name = getattr(handler, "__name__", "") if name is None else name
        require_name("tool name", self.name, "EMPTY_TOOL_NAME")
        one_of("concurrency", concurrency, ("exclusive", "shared"))
        _check_handler(self.name, handler, needs_approval, timeout)
        self.__wrapped__ = handler
        self.__name__, self.__doc__ = self.name, handler.__doc__
        self.description = (inspect.getdoc(handler) or "") if description is None else description
        self.idempotent = idempotent
        self.delivers = delivers
        # "no" is true, and would take the guard off a side effect.
        of_type(bool, idempotent=idempotent)
        of_type(Retry | None, retry=retry)
        of_type(ToolState | None, state=state)
        of_type(ToolUI | None, ui=ui)
        self.state = state and replace(state, id=state.id or self.name)
        self.ui = ui

        hints, declared = annotations_of(handler, self.name), inspect.signature(handler)
        context = next((n for n in declared.parameters if hints.get(n) is ToolContext), None)
        parameters = {n: p for n, p in declared.parameters.items() if n != context}
        input = (
            AnnotatedInput(self.name, parameters, hints)
            if schema is None
            else SchemaInput(self.name, schema)
        )
        self.spec = ToolSpec(self.name, self.description, input.schema)
        self.__signature__ = declared.replace(parameters=list(parameters.values()))
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            self.__signature__ = self.__signature__.replace(return_annotation=declared.empty)
        definition = Definition(
            self.name,
            genai.EXECUTE_TOOL,
            Signature(self),
            version="" if version is None else str(version),
            idempotent=idempotent,
            retry=retry,
            timeout=timeout,
            approval_expiry=approval_expiry,
            no_effect_on=no_effect_on,
            asks=bool(needs_approval) or not idempotent,
        )
        definition.no_effect_on += (Refusal,)
        register(self, definition)
        self.__noetic_handler__ = Handler(
            self, definition, input.parse, context, needs_approval, concurrency == "shared"
        )

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @forwarded
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Called from code, a tool is an ordinary step: it gives its value, or raises."""
        handler = handler_of(self)
        arguments, parent, call = handler.direct_call(args, kwargs)
        if parent is None:
            return handler.run_sync(arguments, None)

        def body(frame: Frame) -> Any:
            return capture_value(frame, handler.run_sync(arguments, frame))

        return parent.dispatch_sync(call, body)


class _AsyncTool(Tool):
    @forwarded
    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = handler_of(self)
        arguments, parent, call = handler.direct_call(args, kwargs)
        if parent is None:
            return await handler.run(arguments, None)
        return await parent.dispatch(call, lambda frame: handler.run_as_step(frame, arguments))


def handler_of(tool: Tool) -> Handler:
    return tool.__noetic_handler__


@dataclass(eq=False)
class Handler:
    """Calls a tool's function. It makes no step: that is for its caller to do."""

    tool: Tool
    definition: Definition
    parse: Callable[[dict[str, Any]], dict[str, Any]]
    """From a model's input to arguments. Raises ``ValueError`` if that does not fit the schema."""
    context_parameter: str | None
    needs_approval: bool | Callable[..., bool]
    shared: bool
    delegates: bool = False
    """It runs an agent, which shares its caller's abort."""

    def wants_approval(self, arguments: Mapping[str, Any]) -> bool:
        rule = self.needs_approval
        try:
            return bool(rule(**arguments) if callable(rule) else rule)
        except Exception as error:
            log_failure(f"needs_approval of {self.tool.name!r}", error, "so a person is asked")
            return True

    def attributes(self) -> Attributes:
        found = {
            attrs.OPERATION: genai.EXECUTE_TOOL,
            genai.TOOL_NAME: self.tool.name,
            genai.TOOL_TYPE: "function",
            genai.TOOL_NEEDS_APPROVAL: self.needs_approval is True,
        }
        if self.definition.signature is not None:
            found |= self.definition.signature.place
        if self.tool.description:
            found[genai.TOOL_DESCRIPTION] = self.tool.description.partition("\n\n")[0][:256]
        return found

    def direct_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], Frame | None, Call]:
        step, declared = self.definition, self.tool.__signature__.parameters
        assert step.signature is not None
        identity = step.signature.arguments(args, kwargs)
        arguments = dict(zip(declared, args, strict=False)) | kwargs
        parent = current_frame(f"The tool {step.id!r}") if step.asks else CURRENT.get()
        defaults = {name: p.default for name, p in declared.items() if p.default is not p.empty}
        asks = self.wants_approval(defaults | arguments)
        attributes = self.attributes() | (captured_arguments(parent, arguments) if parent else {})
        call = Call(step, identity, needs_approval=asks, attributes=attributes)
        return arguments, parent, call

    async def run_as_step(self, frame: Frame, arguments: dict[str, Any]) -> Any:
        return capture_value(frame, await self.run(arguments, frame))

    async def run(
        self, arguments: dict[str, Any], frame: Frame | None, caller: ModelCaller | None = None
    ) -> Any:
        """A ``def`` runs in a thread."""
        if not _is_async(self.tool.__wrapped__):
            in_thread = frame.invoke if frame else anyio.to_thread.run_sync
            return await in_thread(self.run_sync, arguments, frame, caller)
        context, display = self._context(frame, caller)
        with display.showing(arguments):
            return display.result(await _result_of(self._call(arguments, context), context))

    def run_sync(
        self, arguments: dict[str, Any], frame: Frame | None, caller: ModelCaller | None = None
    ) -> Any:
        context, display = self._context(frame, caller)
        with display.showing(arguments):
            return display.result(_result_of_sync(self._call(arguments, context), context))

    def _context(
        self, frame: Frame | None, caller: ModelCaller | None
    ) -> tuple[ToolContext, Display]:
        tool, call_id = self.tool, caller.call_id if caller else None
        display = Display(tool.ui, frame, call_id)
        return ToolContext(tool.name, call_id, frame, caller, tool.state, display), display

    def _call(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        given = {self.context_parameter: context} if self.context_parameter else {}
        return self.tool.__wrapped__(**arguments, **given)


async def _result_of(answer: Any, context: ToolContext) -> Any:
    if not inspect.isasyncgen(answer):
        return await answer
    last = None
    async with contextlib.aclosing(answer):
        async for last in answer:
            if isinstance(last, ToolResult):
                break
            context.progress(last)
    return last


def _result_of_sync(answer: Any, context: ToolContext) -> Any:
    if not inspect.isgenerator(answer):
        return answer
    last = None
    try:
        while not isinstance(last := next(answer), ToolResult):
            context.progress(last)
    except StopIteration as end:
        return last if end.value is None else end.value
    answer.close()
    return last


def captured_arguments(caller: Frame, arguments: Any) -> Attributes:
    """They are on the span from its start, so a call that waits or is killed has them too."""
    if (content := caller.span.content).capture:
        with contextlib.suppress(TypeError, ValueError):
            if (kept := content.scrub(genai.TOOL_ARGUMENTS, to_json(arguments))) is not None:
                return {genai.TOOL_ARGUMENTS: kept}
    return {}


def capture_value(frame: Frame, value: Any) -> Any:
    if frame.span.content.capture:
        with contextlib.suppress(TypeError, ValueError):
            frame.span.set_content(genai.TOOL_RESULT, flat(as_result(value).content))
    return value


def _is_async(handler: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (handler, type(handler).__call__)
    )


def _check_handler(name: str, handler: Any, needs_approval: Any, timeout: float | None) -> None:
    if timeout is not None:
        positive_seconds(timeout=timeout)
    if callable(needs_approval) and _is_async(needs_approval):
        problem = f"needs_approval of {name} is async.", "Write it with def, or use a policy."
    elif timeout is not None and not _is_async(handler):
        problem = f"{name} has a timeout, but a def cannot be stopped.", "Make it an async def."
    else:
        return
    raise UsageError("INVALID_STEP_OPTIONS", *problem)


@overload
def tool(handler: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...


@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...


def tool(handler: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool. Its annotations give the schema, and its docstring the description.

    A generator's yields are progress. Its result is what it returns, or else its last yield.

    Args:
        name: The default is the function's.
        description: The default is its docstring.
        schema: A JSON Schema in place of the annotations. The input comes as keyword arguments.
        idempotent: Say ``True`` only if running it twice does no harm. Otherwise a call that was
            interrupted waits for a person's decision.
        no_effect_on: Errors which show that its side effect did not happen, as a ``precondition``
            does. After any other, an equal call waits for a person's decision.
        concurrency: ``shared`` lets it overlap with other shared calls of the same turn.
        needs_approval: Pause until a person approves; or a predicate, given the arguments.
        approval_expiry: Seconds after which an unanswered request counts as denied.
        delivers: A result from it counts as delivery.
        retry: Try an idempotent tool again when it raises.
        timeout: Seconds for each try of an ``async def`` tool.
        version: Its calls, and the finished agents that made them, replay until this changes.
        state: State that the handler reads and writes through its ``ToolContext``.
        ui: Renderers for live ``openui.fragment`` events.
    """
    if handler is None:
        return functools.partial(tool, **options)
    if not callable(handler):
        message = f"tool() was given {handler!r}, which is no function."
        raise UsageError("INVALID_STEP_OPTIONS", message, "Write @tool(name=...).")
    refuse_unknown("tool", options, ToolOptions)
    return (_AsyncTool if _is_async(handler) else Tool)(handler, **options)
