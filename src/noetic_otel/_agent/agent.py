"""``Agent``: a model and its tools, as one step that resumes from any point."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import msgspec

from noetic_otel._agent import ambient
from noetic_otel._agent.abort import Abort
from noetic_otel._agent.chat import parse_output
from noetic_otel._agent.checks import of_type, refuse_unknown
from noetic_otel._agent.events import Outcome, UserInput
from noetic_otel._agent.log import EventLog, history_events
from noetic_otel._agent.loop import AgentLoop
from noetic_otel._agent.results import ToolError, as_content
from noetic_otel._agent.run import AgentRun, Extension
from noetic_otel._agent.settings import Options, Settings, Shortener
from noetic_otel._agent.storage import open_own_log
from noetic_otel._agent.tools import Tool, ToolContext, ToolOptions, handler_of, tool
from noetic_otel._conventions import attrs, genai
from noetic_otel._core import CURRENT, Call, Frame, current_frame, forwarded
from noetic_otel._ledger import classes, identity
from noetic_otel._models.messages import Message
from noetic_otel._models.protocol import Model
from noetic_otel._steps import code
from noetic_otel._steps.definition import Definition, definition_of, register
from noetic_otel._steps.policy import Retry
from noetic_otel._steps.signature import Arguments, Signature, arguments_of
from noetic_otel.errors import UsageError


@dataclass(frozen=True)
class AgentResult:
    """How an agent's run ended, and what it answered."""

    outcome: Outcome
    """``completed``, ``max_tokens``, ``max_turns``, ``aborted`` or ``hook_stopped``."""
    text: str
    """The text of the last reply."""
    turns: int
    output: Any = None
    """The parsed reply, if the agent has an ``output`` type and completed."""

    def __str__(self) -> str:
        return self.text


classes.remember(AgentResult)


class Agent:
    """A step that asks a model and runs its tools until it answers. Await it with an input.

    Args:
        name: The step's id, and the agent's name on spans.
        model: A ``Model``. This, ``instructions``, ``tools`` and ``mode`` may each be a function
            with no arguments, which is called inside the run.
        description: What it is for: on its span, and for a model that has it as a tool.
        max_turns: The most model calls in one agent run, over all attempts.
        compaction: Any of ``Compaction``, ``Microcompaction`` and ``Summaries``.
        check_delivery: Trace whether a tool that ``delivers``, or one named here, gave a result.
        version: Raise it to start conversations afresh rather than resume or replay them.
        retry: After an error, carry on the same conversation with a new agent run.
        timeout: Seconds for each try.
        instructions: The system prompt.
        tools: Functions under ``@tool``.
        output: A type that the final reply must parse as.
        max_tokens, temperature, top_p, stop_sequences: Passed to the model.
        policies: Decide which calls run, which are denied and which wait for a person.
        hooks: One ``Hooks``, or several.
        profiles, mode: Named sets of visible tools, and the one in force.
        max_retries: Further tries of a model call that fails before its first event.
        idle_timeout: Seconds that a model's stream may stay silent.
        capture_history: With content capture on, put the whole history on every model call.
    """

    def __init__(
        self,
        name: str,
        model: Model | Callable[[], Any],
        *,
        description: str = "",
        max_turns: int = 10,
        compaction: Shortener | Sequence[Shortener] = (),
        check_delivery: bool | Sequence[str] = False,
        version: int | str | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown("Agent", options, Options)
        self.name = self.__name__ = name
        self.description = description
        of_type(str | None, description=description)
        self.__noetic_settings__ = settings = Settings(
            name=name,
            model=model,
            max_turns=max_turns,
            compaction=compaction,
            check_delivery=check_delivery,
            **options,
        )
        settings.attributes |= {attrs.OPERATION: genai.INVOKE_AGENT, genai.AGENT_NAME: name}
        if isinstance(model, Model):
            settings.attributes[attrs.PROVIDER] = model.provider
        if description:
            settings.attributes[genai.AGENT_DESCRIPTION] = description[:256]
        if version is not None:
            settings.attributes[genai.AGENT_VERSION] = str(version)
        kind = genai.INVOKE_AGENT
        register(self, definition_for(settings, kind, AgentResult, version, retry, timeout))

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    @forwarded
    async def __call__(
        self, input: Any = None, *, history: Iterable[Message] = (), abort: Abort | None = None
    ) -> AgentResult:
        """Run it on text, blocks or any value that has a JSON form, after any ``history``."""
        parent = current_frame(f"The agent {self.name!r}")
        inputs, messages = inputs_of(input), list(history)
        seed, settings = history_events(messages), settings_of(self)

        async def body(frame: Frame) -> AgentResult:
            log, generation = await open_own_log(frame)
            run = AgentRun(frame, settings, log, abort=abort, generation=generation)
            run.write(*seed[len(log) :])
            return await _finish(run, inputs)

        arguments = arguments_for(inputs, **({"history": messages} if messages else {}))
        call = Call(definition_of(self), arguments, attributes=settings.attributes)
        return await parent.dispatch(call, body)

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool:
        """A tool that hands a task to this agent, in a conversation of its own.

        It counts as idempotent, because running it again only resumes the agent, whose own tools
        guard their side effects.
        """

        async def delegate(task: str, context: ToolContext) -> Any:
            abort = None if context.call_id is None else current_frame().ambient[ambient.ABORT]
            result = await self(task, abort=abort)
            if result.outcome != "completed":
                raise ToolError(
                    f"The agent stopped early ({result.outcome}). {result.text}".strip()
                )
            return result.text if result.output is None else result.output

        options.setdefault("name", f"ask_{self.name}")
        options.setdefault("description", self.description)
        options.setdefault("idempotent", True)
        made = tool(delegate, **options)
        handler_of(made).delegates = True
        handler_of(made).definition.uses = (definition_of(self),)
        return made


def settings_of(agent: Agent) -> Settings:
    return agent.__noetic_settings__


async def run_on_log(
    agent: Agent,
    log: EventLog,
    inputs: Sequence[UserInput],
    abort: Abort | None = None,
    extensions: Sequence[Extension] = (),
) -> AgentResult:
    """One agent run on a stored log that outlives the run, such as a session's."""
    settings = settings_of(agent)

    async def body(frame: Frame) -> AgentResult:
        run = AgentRun(frame, settings, log, abort=abort, extensions=extensions)
        return await _finish(run, inputs)

    # This conversation cannot start afresh, so a new version must find the open agent run.
    step = replace(definition_of(agent), version="")
    call = Call(step, arguments_for(inputs, log=log.name), attributes=settings.attributes)
    return await current_frame().dispatch(call, body)


async def _finish(run: AgentRun, inputs: Sequence[UserInput]) -> AgentResult:
    done, settings = await AgentLoop(run).drive(inputs), run.settings
    assert done.terminal is not None
    outcome, output = done.terminal.outcome, None
    if settings.format and outcome == "completed" and done.turns:
        output = parse_output(settings.format, done.text, settings.name)
    return AgentResult(outcome, done.text, len(done.turns), output)


def inputs_of(input: Any) -> list[UserInput]:
    """What one agent gave, the next takes as text."""
    if isinstance(input, AgentResult):
        input = input.text
    if any(isinstance(x, Message) for x in (input if isinstance(input, list | tuple) else [input])):
        hint = "Give the text. Earlier messages go in an agent's history=, or a session's seed()."
        raise UsageError("INVALID_CONTENT", "The input holds a Message.", hint)
    try:
        return [] if input is None or input == "" else [UserInput(as_content(input, stable=True))]
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            "INVALID_CONTENT",
            f"A model can't be given this {type(input).__name__}: {error}",
            "Give text, Text and Image blocks, or a value that has a JSON form.",
        ) from error


def arguments_for(inputs: Sequence[UserInput], **more: Any) -> Arguments:
    return arguments_of(msgspec.json.decode(msgspec.json.encode({"input": inputs, **more})))


def definition_for(
    settings: Settings,
    kind: str,
    returns: Any,
    version: int | str | None,
    retry: Retry | None,
    timeout: float | None,
) -> Definition:
    """A changed prompt or model must not orphan a conversation, so they count as its source.

    An unfinished agent then resumes. A finished one runs again, unless it had a side effect.
    """

    def label(part: Any) -> Any:
        if isinstance(part, Model | Tool):
            return part.name
        return getattr(part, "__qualname__", None) if callable(part) else part

    of_type(Retry | None, retry=retry)
    tools = settings.tools if isinstance(settings.tools, Sequence) else [settings.tools]
    parts = (settings.model, settings.instructions, *tools)
    labels = [label(part) for part in parts]
    signature = one_input(returns, _short_hash(labels))
    # Tools may come from a set, in another order in each process.
    functions = (part for part in parts if not isinstance(part, Model | Tool) and callable(part))
    bodies = [code.hasher(code.innermost(each))() for each in functions]
    signature.code = _short_hash([*labels[:2], *sorted(labels[2:], key=ascii), *bodies])
    builder = CURRENT.get()
    return Definition(
        settings.name,
        kind,
        signature,
        "" if version is None else str(version),
        retry=retry,
        timeout=timeout,
        uses=tuple(handler_of(each).definition for each in tools if isinstance(each, Tool)),
        builder=None if builder is None else weakref.ref(builder),
    )


def _short_hash(parts: list[Any]) -> str:
    return identity.fingerprint(ascii(parts).encode()).hex()[:12]


def one_input(returns: Any, source: str) -> Signature:
    """The signature of a step that is built, and so has no function of the user's to read."""
    signature = Signature(lambda input=None: None)
    signature.returns, signature.source, signature.target = returns, source, None
    signature.code, signature.name = source, ""
    return signature
