"""The runtime's spans and span events. A span is named ``{prefix} {subject}``."""

from noetic_otel._conventions.registry import event, span

SCOPE = "noetic_otel"

ATTEMPT = span(
    "invoke_workflow",
    "name",
    "One attempt at a run. It is named after the root step, and the attempt's other spans are"
    " under it.",
)
ATTEMPT_START = span(
    "attempt.start",
    "name",
    "Marks the start of an attempt. It ends at once, so a back end shows the attempt even while"
    " that is still running or has died.",
)
STEP = span("step", "id", "A call of a `@step` function that was not replayed.")
REPLAY = span(
    "replay",
    "id",
    "A call that was served from the ledger, and so did not run. It links to the span that made"
    " the value.",
)
LOOP = span("loop", "id", "A call of a `loop` step. Its passes are under it.")
ITERATION = span("loop.iteration", "id", "One pass of a loop.")
PARALLEL = span("parallel", "id", "A call of a `parallel` step. Its paths are under it.")
PARALLEL_PATH = span("parallel.path", "id", "One path of a parallel step.")
CONDITIONAL = span(
    "conditional", "id", "A call of a `conditional` step. The branch that it chose is under it."
)
SPAWN = span(
    "spawn", "id", "A call of a `spawn` step, which runs its child with a state of its own."
)
SCHEDULE = span(
    "schedule", "id", "A call of a `schedule` step, which repeats its child at an interval."
)
TICK = span(
    "schedule.tick",
    "id",
    "One tick of a schedule. Once the tick has settled, no resume needs the entries under it.",
)
WAIT = span(
    "wait",
    "id",
    "A durable wait for a timer, for a message from outside the run, or for a child run.",
)
VALUE = span(
    "value", "id", "A call of `now`, `random` or `uuid4`. A resume gets the same value again."
)
CHANNEL_WARNING = span(
    "channel.warning", "channel", "A warning about a channel, or a burst of like warnings."
)
OVERFLOW = span(
    "overflow", "name", "Carries the events or chunks that did not fit on its parent span."
)

VERDICT = event(
    "loop.verdict",
    "the iteration",
    "loop, iteration, stop, reason?",
    "The loop's `until` judged a pass. `stop` says whether the loop ends there.",
)
WARNING = event(
    "channel.warning",
    "its own span",
    "kind, channelName, message, capacity?, operation?",
    "A full channel dropped a message (`overflow_drop`), a slow subscriber missed one"
    " (`subscriber_drop`), or a wait has no bound (`unbounded_wait`). `kind` says which.",
)
REPLAYED = event(
    "step.replayed",
    "the replay",
    "path, seq?, attempt",
    "A step was served from the ledger. `attempt` is the one that made the value, and `seq` is"
    " the entry's number. A receipt whose entry was never written has no `seq`.",
)
DROP = event(
    "ledger.drop",
    "the span whose commit caused it",
    "reason, first_seq?, last_seq?, covered?, bytes?, limit?",
    "The ledger lost entries. For the reasons `evicted`, `diverged` and `corrupt`, stored"
    " entries were removed, and each unbroken range has one event. For `oversize`,"
    " `unserialisable` and `write_failed`, the span's own entry was never stored.",
)
ORPHANED = event(
    "effect.orphaned",
    "a completed attempt",
    "path, attempt, step_id",
    "A side effect began in `attempt`, but the run completed without calling it again. Its"
    " effect may have happened.",
)
RETRY = event(
    "step.retry",
    "the step",
    "try, error.type, delay, noetic.error.status?, noetic.error.code?, noetic.error.request_id?",
    "The try numbered `try` failed, and another follows after `delay` seconds.",
)
TICK_ERROR = event(
    "schedule.iteration.error",
    "the schedule",
    "try, error.type",
    "The schedule's tick numbered `try` failed.",
)
PAUSED = event(
    "run.paused",
    "the step or tool",
    "request, kind, cause",
    "The step filed a request, and waits for a person to answer it.",
)
RESOLVED = event(
    "run.resolved",
    "the step or tool",
    "request, kind, answer, by, waited_seconds, reason?",
    "A person's answer to the request was applied. `reason` is content.",
)
CANCELLED = event(
    "run.cancelled", "the attempt", "reason?", "An operator cancelled the run. `reason` is content."
)
EXCEPTION = event(
    "exception",
    "a failed span, or one that recorded an exception",
    "exception.type, exception.message?, exception.stacktrace?, noetic.error.*?",
    "An exception was raised. Its message and traceback are exported only with"
    " `capture_exceptions`. Without that, a failure has only the span's attributes.",
)
