"""The attributes of context layers and the prompt cache."""

from noetic_otel.conventions.registry import attribute

_ON = "model calls, with anchoring on"
EPOCH_ID = attribute("noetic.context.epoch.id", "string", _ON, "The epoch: one stable prefix.")
EPOCH_AGE = attribute(
    "noetic.context.epoch.age", "int", _ON, "Views the epoch has served, this one included."
)
_FIRST = "an epoch's first model call"
REANCHOR_REASON = attribute(
    "noetic.context.reanchor_reason",
    "string",
    _FIRST,
    "`cold-start`, `instructions-changed`, `max-age`, `delta-pressure`, `delta-overflow` or"
    " `cache-miss`.",
)
REANCHOR_LAYER = attribute(
    "noetic.context.reanchor_layer",
    "string",
    _FIRST,
    "The layer whose updates did most to end the last epoch; absent if none did.",
)
ANCHOR_TOKENS = attribute("noetic.context.anchor_tokens", "int", _ON, "Tokens in anchored layers.")
LIVE_TOKENS = attribute("noetic.context.live_tokens", "int", _ON, "Tokens in live layers.")
DELTA_TOKENS = attribute("noetic.context.delta_tokens", "int", _ON, "Tokens in updates.")
LAYER_PLACEMENTS = attribute(
    "noetic.context.layer_placements",
    "json",
    _ON,
    "`{id, placement, served, changed}` for each layer; `served` is `pinned` or `fresh`.",
)
LAYER_CHURN = attribute(
    "noetic.context.layer_churn",
    "json",
    _ON,
    "`{id, rate, rebillTokens}` for each layer: the share of views that changed it, and the tokens"
    " that would be billed again if it were not pinned.",
)
