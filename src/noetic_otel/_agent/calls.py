"""The one path of a model's tool calls, live or recovered.

Look up, validate, decide, log the start, run, ``on_post_tool``, receipt, result. The runtime does
the guarding: each log event here rides on the commit of the marker, request or receipt that it
describes, so the log and the ledger cannot disagree.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import anyio
import msgspec

from noetic_otel._agent import events as ev
from noetic_otel._agent import repeated_calls, results, unfit
from noetic_otel._agent.content import flat
from noetic_otel._agent.hooks import logger
from noetic_otel._agent.permissions import decide
from noetic_otel._agent.progress import Execution, Invocation
from noetic_otel._agent.recovery import Action, action_for
from noetic_otel._agent.results import Refusal, ToolError, ToolResult
from noetic_otel._agent.run import AgentRun
from noetic_otel._agent.tools import Handler, ModelCaller, Tool, captured_arguments, handler_of
from noetic_otel._conventions import attrs, genai
from noetic_otel._conventions.failures import MESSAGE
from noetic_otel._conventions.span import ERROR, Attributes
from noetic_otel._core import (
    MODEL_DRIVEN,
    Call,
    Frame,
    History,
    Hooks,
    NextTry,
    is_lost_answer,
    resolve,
)
from noetic_otel._steps.concurrency import being_cancelled, is_cancellation
from noetic_otel._steps.definition import Definition
from noetic_otel._steps.signature import arguments_of
from noetic_otel._store.records import Decision, Request
from noetic_otel._store.states import CUT_SHORT
from noetic_otel.errors import RunFailure, UsageError

# A name that a model made up is content, and would give metrics a label without bound.
_UNKNOWN = "unknown"


@functools.lru_cache(maxsize=1024)
def _definition(name: str, idempotent: bool, expiry: float | None, version: str) -> Definition:
    return Definition(
        name, genai.EXECUTE_TOOL, version=version, idempotent=idempotent, approval_expiry=expiry
    )


class ToolStep(Hooks):
    def __init__(self, run: AgentRun, call: Invocation) -> None:
        self._run = run
        self._call = call
        self._key = run.key("{}.{}".format(*call.place))
        self._version = ""
        self._earlier: Invocation | None = None
        """The call of an earlier turn of the session that this one may repeat."""
        self._earlier_key: str | None = None
        self._tool = run.tools.get(call.name)
        self._arguments: dict[str, Any] = {}
        self._known: ToolResult | None = None
        """The result, if it is settled without the handler."""
        self._fault: ToolError | None = None
        """Why the tool cannot take the call, until a person who wanted it made gives it up."""
        self._asks = False
        self._executing = False
        self.admitted = anyio.Event()
        """Set once the call is past any question to a person."""
        if call.execution:
            self._follow()

    def _follow(self) -> None:
        """A new try takes the failed call's place in the ledger, and so gets the receipts under it.

        Its version keeps the failure itself from being replayed.
        """
        run, call = self._run, self._call
        earlier = run.log.progress.doubt_before(call)
        if earlier is not None and not call.execution and not call.is_in_the_run_of(earlier):
            self._earlier = earlier
        first = call
        while earlier is not None and first.is_new_try_of(earlier):
            first, earlier = earlier, earlier.follows
        if first is not call:
            number = 1 + [each.owner is first.owner for each in run.own_runs()].index(True)
            self._key = run.key("{}.{}".format(*first.place), number)
            self._version = str(call.seq)

    @property
    def shared(self) -> bool:
        return self._tool is not None and handler_of(self._tool).shared

    @property
    def history(self) -> History | None:
        return self._run.frame.history.keyed(self._call.name, self._key)

    def has_had_effects(self) -> bool:
        """An idempotent handler, such as another agent, may have called steps that are not."""
        return (history := self.history) is not None and history.has_side_effects

    def write_result(
        self, result: ToolResult, *, is_outcome: bool = False, doubt: ev.Doubt | None = None
    ) -> None:
        execution = self._call.execution
        if execution and execution.status == "uncertain" and not is_outcome:
            doubt = "any"
        elif execution and not execution.resolved and doubt is None and (history := self.history):
            doubt = history.doubt(failed=result.is_error)
        self._run.write(
            *([_outcome(execution, result)] if execution and is_outcome else []),
            ev.ToolResultLogged(
                self._call.seq,
                result.content,
                result.is_error,
                result.error_kind,
                result.tags,
                execution.start.execution_id if execution else None,
                doubt=doubt,
            ),
        )

    async def prepare(self) -> None:
        """Validate and decide, as far as the log has not already."""
        run, call, tool = self._run, self._call, self._tool
        action = action_for(call)
        if action is Action.WRITE_DENIAL:
            self._known = settled_result(call)
            return
        self._asks = action is Action.AWAIT_ANSWER
        try:
            self._arguments = parse_input(tool, call.name, call.input, run.tools)
        except ToolError as error:
            self._known, self._fault = results.failure(error), error
            return
        if action is not Action.DECIDE:
            return
        assert tool is not None and call.input is not None
        ruling = await decide(
            call.name,
            call.input,
            needs_approval=handler_of(tool).wants_approval(self._arguments),
            policies=run.policies,
            hooks=run.hooks["on_pre_tool"],
        )
        self._asks = ruling.answer == "ask"
        if not self._asks:
            allowed = ruling.answer == "allow"
            verdict: Any = "approved" if allowed else "denied"
            run.write(
                ev.PermissionDecided(call.seq, f"d-{call.seq}", verdict, ruling.by, ruling.reason)
            )
            self._known = None if allowed else settled_result(call)

    async def take(self) -> None:
        frame, call, action = self._run.frame, self._call, action_for(self._call)
        if self._known is None and not call.execution:
            self._follow()
            if self._version and (history := self.history):
                history.mark_retried()
            if self._earlier is not None:
                find = repeated_calls.earlier_key
                self._earlier_key = await frame.offload(find, frame, self._earlier)
        history = self.history
        if self._fault is None:
            if history is not None:
                await unfit.release(frame, history)
            return await self._dispatch()
        approved = action is Action.RERUN or (history is not None and history.has_approved_call)
        if action is Action.PAUSE_UNCERTAIN or not approved:
            try:
                return await self._dispatch()
            except ToolError as error:
                # `on_decision` raises it, on finding that a person wants the call made.
                if error is not self._fault:
                    raise
        assert self.history is not None
        await unfit.hold(frame, self.history, call.name, call.input, self._fault)
        self._fault = None
        return await self._dispatch()

    async def _dispatch(self) -> None:
        run, call, tool = self._run, self._call, self._tool
        in_doubt = action_for(call) is Action.PAUSE_UNCERTAIN or self._earlier is not None
        guarded = in_doubt or (self._known is None and tool is not None and not tool.idempotent)
        name = call.name if tool or call.execution or call.request else _UNKNOWN
        attributes: Attributes = (
            handler_of(tool).attributes() if tool else {attrs.OPERATION: genai.EXECUTE_TOOL}
        )
        attributes |= {**run.attributes, genai.TOOL_NAME: name}
        attributes[genai.TOOL_CALL_ID] = call.call_id[:128]
        attributes |= captured_arguments(run.frame, call.input)
        if self._known is not None:
            attributes[attrs.STEP_RAN] = False
        expiry = handler_of(tool).definition.approval_expiry if tool else None
        step = Call(
            _definition(name, not guarded, expiry, self._version),
            arguments_of(call.input or {}),
            self._key,
            needs_approval=self._asks,
            receipt=True,
            attributes=attributes | _decision_attributes(call),
            hooks=self,
            uncertain=in_doubt,
            tool=handler_of(tool).definition if tool and self._known is None else None,
        )
        value = await run.frame.dispatch(step, self._body)
        if call.result is None:
            # A receipt served it, though this log never saw the outcome: the ledger was copied.
            self.write_result(msgspec.convert(value, ToolResult))

    async def claim(self) -> None:
        """Replay a call that has its result, which applies its state and usage again."""
        run, call = self._run, self._call
        logged = call.result
        assert logged is not None
        if call.retried:
            return
        value = _value(ToolResult(logged.content, logged.error_kind, logged.tags))
        for name in (call.name, _UNKNOWN):
            if history := run.frame.history.keyed(name, self._key):
                start = history.row
                if start.receipt is None and start.state in CUT_SHORT:
                    return  # The agent run was stopped first, and wrote the result itself.
                step = _definition(name, not (start.guarded and start.receipt), None, start.version)
                replay = Call(step, arguments_of(call.input or {}), self._key, receipt=True)
                if self._tool is not None and call.execution:
                    replay.tool = handler_of(self._tool).definition
                await run.replay(replay, value)
                return

    async def _body(self, frame: Frame) -> Any:
        self.admitted.set()
        if self._known is not None:
            return _value(self._known)
        tool, call = self._tool, self._call
        assert tool is not None
        frame.ambient = {**frame.ambient, MODEL_DRIVEN: True}
        handler, lost = handler_of(tool), False
        try:
            result = results.as_result(await self._tries(frame, handler))
        except Exception as error:
            result, lost = self._failure(frame, error), is_lost_answer(error)
            if isinstance(error, handler.definition.no_effect_on) and not isinstance(
                error, Refusal
            ):
                result = ToolResult(result.content, "precondition")
        own = result
        try:
            for hook in self._run.hooks["on_post_tool"]:
                with _stray_as_failure():
                    rewritten = await resolve(hook(call.name, copy.deepcopy(call.input), result))
                result = results.rewritten(result, rewritten)
        except Exception as error:
            result = ToolResult(self._failure(frame, error).content, "fatal")
        if (
            not tool.idempotent
            and own.error_kind not in results.NO_EFFECT
            and (own.is_error or result.is_error)
        ):
            frame.requests.leave_in_doubt(reworded=lost or own.error_kind == "transient")
        if self.shared:
            # Calls replay in the order in which they ended, which need not be that of their writes.
            frame.state.drop_overwritten(self._run.shared_writes)
            self._run.shared_writes |= frame.state.written()
        harmless = tool.idempotent and not (result.is_error and self.has_had_effects())
        return _value(result if harmless else results.with_caution(result))

    async def _tries(self, frame: Frame, handler: Handler) -> Any:
        """Tries around the step would end in a failed step. Inside it, a model is told instead."""
        run, step, parsed = self._run, handler.definition, [self._arguments]
        caller = ModelCaller(self._call.call_id, run.log, run.earlier, run.last_request, run.abort)

        async def one_try(_: Frame) -> Any:
            # A try may have changed its arguments.
            arguments = parsed.pop() if parsed else handler.parse(self._call.input or {})
            with _stray_as_failure():
                return await handler.run(arguments, frame, caller)

        def adjust(error: Exception, planned: NextTry) -> NextTry | None:
            return None if isinstance(error, ToolError) and error.kind != "transient" else planned

        try:
            return await frame.run_tries(one_try, step.retry, step.timeout, adjust)
        except RunFailure as error:
            if error.kind != "step_timeout" or error.step_id != step.id or step.timeout is None:
                raise
            kind: ev.ErrorKind = "transient" if step.idempotent else "fatal"
            late = ToolError(f"It took more than {step.timeout:g} s.", kind)
            raise late.with_traceback(error.__traceback__) from TimeoutError()

    def _failure(self, frame: Frame, error: Exception) -> ToolResult:
        if isinstance(error, UsageError):
            logger.warning("The tool %r failed through misuse: %s", self._call.name, error)
        frame.span.forget_failure()
        frame.span.explain(error)
        logger.debug("The tool %r raised. Its traceback follows.", self._call.name, exc_info=error)
        return results.failure(error)

    def on_request(self, frame: Frame, request: Request) -> None:
        call = self._call
        if request.kind == "uncertain" and self._earlier is not None:
            repeated_calls.ask_about(frame, request, call, self._earlier, self._earlier_key)
        elif request.kind == "approval" and not (
            call.request and call.request.decision_id == request.id
        ):
            speaker = self._run.settings.name
            self._run.write(
                ev.PermissionRequested(call.seq, request.id, call.name, call.input, speaker)
            )

    def on_decision(self, frame: Frame, request: Request) -> None:
        call, decision = self._call, request.decision
        assert decision is not None
        if request.kind == "approval":
            if call.decision is None:
                self._run.write(decision_event(call, request.id, decision))
            frame.span.record.attributes |= _decision_attributes(call)
        elif (execution := call.execution) and not (execution.outcome or execution.resolved):
            given = _given(decision).content if decision.answer == "result" else None
            answer: Any = decision.answer
            self._run.write(
                ev.ExecutionResolved(call.seq, execution.start.execution_id, answer, given)
            )
        if self._fault is not None and decision.answer in ("approved", "rerun"):
            raise self._fault

    def value_for(self, frame: Frame, request: Request, default: Callable[[], Any]) -> Any:
        decision = request.decision
        assert decision is not None
        if request.kind == "approval":
            return _value(settled_result(self._call) or results.NOT_STARTED)
        return _value(_given(decision) if decision.answer == "result" else results.ABANDONED)

    def on_start(self, frame: Frame) -> None:
        call, tool = self._call, self._tool
        if self._known is None and tool is not None:
            self._executing = True
            execution_id = f"ex-{len(self._run.log)}"
            self._run.write(
                ev.ExecutionStarted(call.seq, execution_id, call.name, call.input, tool.idempotent)
            )

    def on_value(self, frame: Frame, value: Any) -> None:
        result, attributes = msgspec.convert(value, ToolResult), frame.span.record.attributes
        if result.error_kind:
            frame.span.record.status = ERROR
            attributes[genai.TOOL_ERROR_KIND] = result.error_kind
            attributes.setdefault(attrs.ERROR_TYPE, result.error_kind)
            if (record := frame.span.record).private is None:
                record.private = frame.span.content.private({MESSAGE: flat(result.content)})
        else:
            frame.span.forget_failure()
        if frame.span.content.capture:
            frame.span.set_content(genai.TOOL_RESULT, flat(result.content))
        self.write_result(result, is_outcome=self._executing)


@contextlib.contextmanager
def _stray_as_failure() -> Iterator[None]:
    """A cancellation that nobody asked of this task, such as that of one which it awaited."""
    try:
        yield
    except BaseException as error:
        if is_cancellation(error) and not being_cancelled():
            raise ToolError("Something that it waited for was cancelled.") from error
        raise


def parse_input(tool: Tool | None, name: str, input: object, known: Any = ()) -> dict[str, Any]:
    """The handler's arguments. Raises an ``invalid_input`` error that says what to mend."""
    if tool is None:
        fault = f"There is no tool named {name!r}. The tools are: {', '.join(known) or '(none)'}."
    elif not isinstance(input, dict):
        fault = "The arguments are not a valid JSON object."
    else:
        try:
            return handler_of(tool).parse(input)
        except Exception as error:
            fault = f"The arguments do not fit the schema: {error}"
    raise ToolError(fault, "invalid_input")


def settled_result(call: Invocation) -> ToolResult | None:
    """The result that the log already implies for a call, if it implies one."""
    if execution := call.execution:
        if isinstance(outcome := execution.outcome, ev.ExecutionSucceeded):
            return ToolResult(outcome.result, None, outcome.tags)
        if outcome:
            return ToolResult(outcome.error, outcome.error_kind, outcome.tags)
        if execution.status == "succeeded":
            return ToolResult(execution.result or "")
        return results.ABANDONED if execution.status == "abandoned" else None
    decision = call.decision
    if isinstance(decision, ev.PermissionDecided) and decision.decision == "approved":
        return None
    return results.denial(decision.reason or "denied") if decision else None


def _outcome(execution: Execution, result: ToolResult) -> ev.LogEvent:
    start = execution.start
    ids = start.invocation_seq, start.execution_id
    if result.error_kind is None:
        return ev.ExecutionSucceeded(*ids, result.content, result.tags)
    return ev.ExecutionFailed(
        *ids, result.content, result.error_kind, start.idempotent, result.tags
    )


def decision_event(call: Invocation, request_id: str, decision: Decision) -> ev.LogEvent:
    if decision.answer == "approved":
        return ev.PermissionDecided(call.seq, request_id, "approved", decision.by, decision.reason)
    if decision.answer == "denied":
        reason = decision.reason or "denied by user"
        return ev.PermissionDecided(call.seq, request_id, "denied", decision.by, reason)
    return ev.PermissionExpired(call.seq, request_id, decision.reason or "nobody answered in time")


def _decision_attributes(call: Invocation) -> dict[str, str]:
    decision = call.decision
    if isinstance(decision, ev.PermissionDecided):
        return {genai.TOOL_DECISION: decision.decision, genai.TOOL_DECIDED_BY: decision.decided_by}
    return {genai.TOOL_DECISION: "expired"} if decision else {}


def _given(decision: Decision) -> ToolResult:
    return results.as_result(msgspec.json.decode(decision.value or b"null"))


def _value(result: ToolResult) -> Any:
    return msgspec.json.decode(msgspec.json.encode(result))
