"""What a span says of a failure, and of where its code is. None of it is text that a run saw."""

from noetic_otel._conventions.registry import attribute

_FAILED = "failed spans and tool calls"
CAUSES = attribute(
    "noetic.error.causes",
    "string[]",
    _FAILED,
    "The classes of the exceptions that led to this one, nearest first. The members of an"
    " exception group are included.",
)
FRAMES = attribute(
    "noetic.error.frames",
    "string[]",
    f"{_FAILED}, and attempts that a step's exit ended",
    "The traceback's frames in your own code, as `FILE:LINE in FUNCTION`, innermost first. The"
    " frames of its causes follow.",
)
STATUS = attribute(
    "noetic.error.status", "int", _FAILED, "The HTTP status that a provider or a server gave."
)
CODE = attribute(
    "noetic.error.code",
    "string",
    _FAILED,
    "The provider's error code, such as `invalid_api_key`. If there is none, it is the code of"
    " our own error or the operating system's.",
)
REQUEST_ID = attribute(
    "noetic.error.request_id",
    "string",
    _FAILED,
    "The id that the provider gave to the failed request.",
)

INTERRUPTED_BY = attribute(
    "noetic.interrupted.by",
    "string",
    "interrupted attempts, unless their process died",
    "What interrupted the attempt. It is `shutdown` for SIGTERM, Ctrl-C or a closing runtime,"
    " and `exit` if a step raised `SystemExit`. It is absent after a kill.",
)

_DEFINED = "steps that you define or build, and their replays"
FUNCTION = attribute(
    "code.function.name",
    "string",
    _DEFINED,
    "The step's function, with its module. For an agent or a combinator, it is the function or"
    " module that built it.",
)
FILE = attribute(
    "code.file.path",
    "string",
    _DEFINED,
    "The path of the file that defines the function, or that builds the agent or combinator.",
)
LINE = attribute(
    "code.line.number",
    "int",
    _DEFINED,
    "The first line of the function's definition, or the line that builds the agent or combinator.",
)

# The keys of the standard `exception` event. A span's `private` has the last two as well.
TYPE = "exception.type"
MESSAGE = "exception.message"
TRACEBACK = "exception.stacktrace"
