"""The span and attributes of ``decide``."""

from noetic_otel._conventions.registry import attribute, span

DECIDE = span(
    "decide",
    "id",
    "A call of a `decide` step, which puts named questions to a model. Its usage is on the"
    " `chat` spans under it.",
)

_ON = "`decide`"
SOURCE = attribute(
    "noetic.decision.source",
    "string",
    _ON,
    "Where the probabilities come from: `native` if the model gives them itself, or `estimated`"
    " if a chat model was asked for them.",
)
REFUSED = attribute(
    "noetic.decision.refused",
    "string",
    _ON,
    "The ids of the questions that the model refused, joined by commas.",
)
VALUE = attribute(
    "noetic.decision.{question}.value",
    "string",
    _ON,
    "The answer to the question. It is a bool for a boolean, a string for a choice and a double"
    " for a score. This is content.",
)
PROBABILITY = attribute(
    "noetic.decision.{question}.probability",
    "double",
    _ON,
    "The probability that the answer to a boolean question is true. This is content.",
)
CONFIDENCE = attribute(
    "noetic.decision.{question}.confidence",
    "double",
    _ON,
    "The probability of the likeliest option or level. This is content.",
)
PROBABILITIES = attribute(
    "noetic.decision.{question}.probabilities",
    "json",
    _ON,
    "The probability of each option or level. This is content.",
)
