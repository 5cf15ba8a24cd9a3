"""What a store keeps. Rows are encoded by position, so new fields go last and have a default."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from noetic_otel._conventions.span import Attributes, Span
from noetic_otel._store.states import StepState

RunStatus = Literal[
    "queued", "running", "completed", "failed", "paused", "cancelled", "interrupted", "parked",
    "waiting", "scheduled",
]  # fmt: skip
WaitKind = Literal["timer", "message", "child"]
RequestKind = Literal["approval", "uncertain"]
Answer = Literal["approved", "denied", "expired", "withdrawn", "rerun", "abandoned", "result"]


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """Tokens and money. What nobody reported is ``None``, never 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None

    def __add__(self, other: Usage) -> Usage:
        figures = {}
        for name in self.__struct_fields__:
            ours, theirs = getattr(self, name), getattr(other, name)
            figures[name] = theirs if ours is None else ours + (theirs or 0)
        return Usage(**figures)


class Wait(Struct, frozen=True, array_like=True):
    """Something outside a run that it waits for. Times are in Unix seconds."""

    kind: WaitKind
    on: str | None
    """The channel, or the child's run id."""
    since: float
    until: float | None


class Run(Struct, array_like=True):
    """A run's own row: its root step, arguments, status and result."""

    run_id: str
    name: str
    arguments_digest: str
    status: RunStatus = "queued"
    attempt: int = 0
    """The number of the latest attempt."""
    created_at: float = 0.0
    updated_at: float = 0.0
    target: str | None = None
    """The root step as ``module:function``."""
    arguments: bytes | None = None
    """The encoded positional arguments, if they all have an encoding."""
    first_span: tuple[str, str] | None = None
    """The trace and span ids of the first attempt."""
    last_span: tuple[str, str] | None = None
    traceparent: str | None = None
    """The W3C context of whoever submitted the run, which its first attempt hangs under."""
    sampled: bool = True
    session_id: str | None = None
    resource_id: str | None = None
    parent_run: str | None = None
    parent_span: tuple[str, str] | None = None
    """The span that detached or forked this run, which its first attempt links to."""
    crash_path: str | None = None
    crashes: int = 0
    """How many attempts in a row died at ``crash_path``."""
    crash_progress: str = ""
    """How far the run had come by then. A death after more progress starts a new count."""
    result: bytes | None = None
    error: tuple[str, str, str] | None = None
    """The kind, type and message of the failure that ended the latest attempt."""
    origin: str | None = None
    """What ``noetic-otel resume`` loads, where ``target`` would not find the step."""
    submitted: bool = False
    """It is meant for a worker, and no caller is about to start it."""

    usage: Usage | None = None
    """The whole run's, as its latest attempt ended."""
    state: dict[str, bytes] = field(default_factory=dict)
    """What the run's state starts as: for a detached child, a copy of its parent's."""
    digest_key: bytes | None = None
    """Stands in for the store's in a run that captures values, and goes into its trace."""
    arguments_fingerprint: bytes | None = None
    """What another store needs to make ``arguments_digest`` under its own key."""
    doubtful: bool = False
    """It may have had side effects that its ledger lacks, so each new one is asked about."""
    inherited_keys: dict[str, str] = field(default_factory=dict)
    """In a fork, by path, the idempotency keys of the side effects that the old run began."""
    silent: list[tuple[int, str]] = field(default_factory=list)
    """Each attempt that was taken over from a process not known to be dead, and that process."""
    caps: tuple[float | None, float | None] = (None, None)
    """The ``max_entries`` and ``max_entry_bytes`` that a user gave it."""
    clears: int = 0
    """How often ``clear`` had removed its id when it was made."""
    history_lost: bool = False
    """Another run of its id, or the one it was copied from, may have had side effects that its
    ledger lacks. Its new ones are asked about until a person says that one had not happened."""
    key_seed: bytes | None = None
    """What its idempotency keys derive from."""
    module: str | None = None
    """The module or script of its root's function, which no other may stand in for unasked."""
    tracestate: str = ""
    """The caller's; from the first attempt on, as the sampler left it."""
    trace_flags: int = 0
    """Those other than ``sampled``."""
    baggage: dict[str, str] = field(default_factory=dict)
    """The caller's, which is current in every attempt."""
    life_signs: str | None = None
    """The stored value in which its latest attempt's process says that it is alive."""
    labels: dict[str, str] = field(default_factory=dict)
    waits: list[Wait] = field(default_factory=list)
    """What its latest attempt left off waiting for, the first deadline first; 20 at most."""
    wake_at: float | None = None
    """When a worker must take it up, if it is ``waiting``, ``paused`` or ``scheduled``."""
    cron: str | None = None
    """The cron schedule that started it."""
    spawn_id: str | None = None
    """The spawn that detached it, if it needs that spawn's layers or choice of process."""
    layer_ids: tuple[str, ...] | None = None
    """The layers which its spawn gave it. A child of format 1 records neither."""

    @property
    def is_cancelled(self) -> bool:
        """By an operator, and not merely by its caller. That stands until an explicit resume."""
        return (
            self.status == "cancelled" and self.error is not None and self.error[0] == "cancelled"
        )


class Entry(Struct, array_like=True, gc=False):
    """A finished step, ready to replay. As a receipt with no entry beside it, ``seq`` is -1."""

    seq: int
    path: str
    step_id: str
    kind: str
    version: str
    input_digest: str
    output_digest: str
    source: str
    output: bytes
    effects: bytes
    seconds: float
    completed_at: float
    attempt: int
    trace_id: str
    span_id: str
    code: dict[str, str] | None = None
    """By step, the code or the version that went into it. Format 1 has none."""

    @property
    def size(self) -> int:
        """The bytes that count against ``max_entry_bytes``."""
        return len(self.output) + len(self.effects)


class Start(Struct, array_like=True, gc=False):
    """That a step was called, and what became of it. Retention never touches these rows."""

    path: str
    parent: str
    step_id: str
    kind: str
    version: str
    digest: str
    settings: str
    born: int
    """The epoch of its first call. Each attempt and each retry begins a later epoch."""
    attempt: int
    """The latest attempt that ran it, or that filed its request."""
    state: StepState = StepState.RUNNING
    runs: int = 0
    """How often its body has started."""
    guarded: bool = False
    """It is not idempotent, so once ``runs`` passes 0 this row is its start marker."""
    own_seconds: float = 0.0
    own_usage: Usage | None = None
    receipt: Entry | None = None
    orphaned: bool = False
    """Its parent ended without claiming it, so no ancestor's replay claims its side effects."""
    accounted: bool = False
    """No resume owes it a call: its tick is settled, or a person said another stands for it."""
    queue_fed: bool = False
    """In format 1: it ran in a concurrent branch that had taken a message from a queue."""
    reshaped: int = 0
    """The latest epoch in which it kept this path under other settings."""
    marked: int = 0
    """The epoch in which its body last started."""
    memo: bytes | None = None
    """What a combinator must remember whatever retention does, such as a race's winner."""
    held: str | None = None
    """The digest of what its closure and ``self`` held. ``None`` marks a row of format 1."""
    key: str | None = None
    """The idempotency key under which its side effect last began."""
    doubt: str | None = None
    """Until a person answers, which later calls may repeat its failed side effect."""
    error: bytes | None = None
    """What its side effect raised, so that a resume can take the branch that the run took."""
    unwound: bool = False
    """Its side effect finished, but a cancellation kept its caller from hearing of that."""
    arguments: str | None = None
    """The start of a side effect's arguments, for a person who is asked about it."""
    footprint: bytes | None = None
    """If the run went on from ``error`` into a wait: what the step had done before it raised."""
    sleep: Wait | None = None
    """A schedule's wait for its next tick."""
    checks: dict[str, int] | None = None
    """A checksum of each argument, by which a rehearsal tells which one has changed."""
    raised: bytes | None = None
    """What it last failed with. No resume reads it, but the rehearsal of a completed run does."""
    failed_at: float = 0.0
    """When it last failed, so that its stored error comes in the same order among other calls."""
    place: int | None = None
    """Where the task or thread that called it stood, if that was not its parent's own."""
    unparsed_in: int = 0
    """The latest attempt that failed to parse a reply at or under it, whose value is then stale."""
    failed_tries: int = 0
    """For a model call that the run went on from: how many of its tries ended in ``error``."""


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """The ledger's counters, over all attempts. ``recorded`` is also the next entry's number."""

    recorded: int = 0
    dropped_oversize: int = 0
    dropped_unserialisable: int = 0
    evicted: int = 0


class Decision(Struct, frozen=True, array_like=True):
    """The answer to a request, with who gave it and when."""

    answer: Answer
    by: str
    at: float
    reason: str | None = None
    value: bytes | None = None
    """For ``result``, the JSON that the person gave."""


class Request(Struct, array_like=True):
    """A question for a person."""

    id: str
    run_id: str
    kind: RequestKind
    path: str
    step_id: str
    cause: str
    """A short code for why it is asked."""
    question: str
    arguments: str
    """The call's arguments as JSON, for the person who decides."""
    created_at: float
    expires_at: float | None = None
    subject: str = ""
    """What an answer binds to."""
    idempotency_key: str | None = None
    result_schema: str | None = None
    """The JSON Schema of the step's return type, which a given result must match."""
    target: str | None = None
    """The step as ``module:function``."""
    applied_to: str | None = None
    """The path of the call that used the answer."""
    decision: Decision | None = None
    unmet: dict[str, int] = field(default_factory=dict)
    """The earlier side effects that it names: by path, how often each had begun."""


class Message(Struct, frozen=True, array_like=True):
    """A send from outside a run. The store numbers each run's from 1."""

    number: int
    channel: str
    value: bytes
    sent_at: float = 0.0
    """0 if the store does not know. Such a message is in time for any deadline."""


class LogLine(Struct, frozen=True, array_like=True, gc=False):
    """One line of a named append-only log, which is outside retention."""

    log: str
    seq: int
    data: bytes


class Commit(Struct):
    """One transaction on one run. Within each list, a later item wins over an earlier one."""

    run: Run | None = None
    resource: Attributes | None = None
    """The resource of the spans of ``run``'s latest attempt. It is given as the attempt opens."""
    starts: list[Start] = field(default_factory=list)
    """Inserted, or replaced by path."""
    forgotten: list[str] = field(default_factory=list)
    """Paths whose start rows go, applied after ``starts``."""
    entries: list[Entry] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    """Numbers of entries that go, applied after ``entries``."""
    tally: Tally | None = None
    opened: list[tuple[int, Span]] = field(default_factory=list)
    """Open spans, inserted or replaced by their number within the attempt."""
    closed: list[int] = field(default_factory=list)
    """Numbers of spans that are no longer open, applied after ``opened``. Some never were."""
    spans: list[Span] = field(default_factory=list)
    """Finished spans, for the outbox. Their ``resource`` is empty."""
    requests: list[Request] = field(default_factory=list)
    """Inserted, or replaced by id. A decision that is already stored stands."""
    lines: list[LogLine] = field(default_factory=list)
    values: dict[str, bytes | None] = field(default_factory=dict)
    """Named values that outlive the run; ``None`` removes one."""
    sync: bool = False
    """Survive power loss, whatever the store's durability."""


class Snapshot(Struct):
    """All that a resume needs of one run, read at one instant."""

    starts: list[Start]
    """In the order in which their paths first appeared."""
    entries: list[Entry]
    """By ``seq``."""
    tally: Tally
    requests: list[Request]
    """Answered ones too."""
    corrupt_starts: list[tuple[str, bool]]
    """The path of each start row that could not be read, and whether it was guarded."""
    corrupt_entries: list[tuple[int, str]]
    """The number and path of each entry that could not be read."""


class OpenAttempt(Struct):
    """What an attempt that never ended left behind."""

    spans: list[Span]
    """Its open spans by number, so the attempt's own comes first."""
    span_count: int
    """One past the highest ``noetic.span.seq`` that it committed, open or finished."""
    last_sign_ns: int
    """The latest time at which its process is known to have lived."""


class UnsentSpans(Struct):
    """A run's next unsent spans."""

    run_id: str
    taken: bool = False
    """It is reserved for the caller, who must ``settle`` it."""
    more: bool = False
    """The run has unsent spans beyond these. If it is not ``taken``, another shipper has them."""
    spans: list[Span] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """For each span, the mark that leaves it unsent and all before it sent."""
    end: int = 0
    """The mark that leaves all of them sent."""


class Counts(Struct, frozen=True):
    """The state of a whole store."""

    queued: int
    """Runs that await a worker: queued, abandoned or interrupted ones."""
    running: int
    """Runs with a live writer."""
    waiting: int
    """Paused runs."""
    oldest_wait: float
    """The age in seconds of the oldest request with no decision; 0 if there is none."""
    unsent: int
    """Spans of sampled runs that are still to be exported."""
    refused: int
    """Spans that an endpoint has ever refused for good."""
