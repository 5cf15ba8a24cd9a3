"""The attributes of context layers, the prompt cache and sessions."""

from noetic_otel._conventions.registry import attribute, event, span

WITH_CONTEXT = span(
    "with_context", "id", "A call of a step that adds context layers, or one turn of a session."
)
LAYERS = attribute(
    "noetic.context.layers",
    "string[]",
    "steps that add layers",
    "The ids of the context layers that are in force under this step.",
)
HOOK_FAILED = event(
    "context.hook_failed",
    "the step in which the hook ran",
    "layerId, hook, message",
    "A layer's hook raised an error or timed out. `message` is content, so without capture it"
    " holds only the error's type.",
)
HOOK_FAILURES = attribute(
    "noetic.context.hook_failures",
    "int",
    "steps in which a hook failed",
    "How many hooks of context layers failed in this step.",
)
STEERED = event(
    "context.steered",
    "the model call",
    "layerId, action",
    "A layer refused the model's reply. `action` is `deny` or `guide`, or `gave_up` once the"
    " allowed repeats have run out.",
)
SUMMARY_FAILED = event(
    "spawn.summary_failed",
    "the child",
    "stepId, layerId, message",
    "A layer's `on_return` failed, so the child's result is unchanged. `message` is content.",
)
SESSION_TURN = attribute(
    "noetic.session.turn", "int", "a turn's root step", "The number of the session's turn, from 1."
)
INJECTED = event(
    "session.inbox_injected",
    "the agent",
    "",
    "A message that was sent with `between_rounds` joined the turn under way.",
)
ITEMS_DROPPED = attribute(
    "noetic.context.items_dropped",
    "json",
    "model calls",
    "For each layer, how many of its items did not fit the token budget. It is absent if all did.",
)
HISTORY_DROPPED = attribute(
    "noetic.context.history_dropped",
    "int",
    "model calls",
    "How many messages of the conversation a layer or the token budget left out. It is absent"
    " if none was.",
)

_ON = "model calls, with anchoring on"
EPOCH_ID = attribute(
    "noetic.context.epoch.id",
    "string",
    _ON,
    "The id of the epoch, which is a series of calls whose prompts begin alike, so that the"
    " provider can cache that prefix.",
)
EPOCH_AGE = attribute(
    "noetic.context.epoch.age",
    "int",
    _ON,
    "How many prompts the epoch has served, this one included.",
)
_FIRST = "an epoch's first model call"
REANCHOR_REASON = attribute(
    "noetic.context.reanchor_reason",
    "string",
    _FIRST,
    "Why a new epoch began: `cold-start`, `instructions-changed`, `max-age`, `delta-pressure`,"
    " `delta-overflow` or `cache-miss`.",
)
REANCHOR_LAYER = attribute(
    "noetic.context.reanchor_layer",
    "string",
    _FIRST,
    "The layer whose updates did most to end the last epoch. It is absent if no layer's did.",
)
ANCHOR_TOKENS = attribute(
    "noetic.context.anchor_tokens",
    "int",
    _ON,
    "How many of the prompt's tokens are in anchored layers, which stay the same for the epoch.",
)
LIVE_TOKENS = attribute(
    "noetic.context.live_tokens",
    "int",
    _ON,
    "How many of the prompt's tokens are in live layers, which are rendered for each call.",
)
DELTA_TOKENS = attribute(
    "noetic.context.delta_tokens",
    "int",
    _ON,
    "How many of the prompt's tokens are in updates to anchored layers.",
)
LAYER_PLACEMENTS = attribute(
    "noetic.context.layer_placements",
    "json",
    _ON,
    "A list with `{id, placement, served, changed}` for each layer. `served` is `pinned` or"
    " `fresh`.",
)
LAYER_CHURN = attribute(
    "noetic.context.layer_churn",
    "json",
    _ON,
    "A list with `{id, rate, rebillTokens}` for each layer. `rate` is the share of prompts in"
    " which the layer changed, and `rebillTokens` is what would be billed again if it were not"
    " pinned.",
)
