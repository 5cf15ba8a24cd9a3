"""One streaming protocol for models, its providers, and what their calls cost."""

from noetic_otel.models.anthropic import AnthropicModel
from noetic_otel.models.events import (
    ModelEvent,
    Stop,
    TextDelta,
    TextEnd,
    TextStart,
    Thinking,
    TokenUsage,
    ToolCallEnd,
    ToolCallInputDelta,
    ToolCallStart,
)
from noetic_otel.models.failures import ModelError
from noetic_otel.models.messages import Image, Message, Text, ToolCall
from noetic_otel.models.openai import OpenAIModel
from noetic_otel.models.prices import Price
from noetic_otel.models.protocol import Model, ModelRequest, ToolSpec
from noetic_otel.models.scripted import Reply, ScriptedModel

__all__ = [
    "AnthropicModel",
    "Image",
    "Message",
    "Model",
    "ModelError",
    "ModelEvent",
    "ModelRequest",
    "OpenAIModel",
    "Price",
    "Reply",
    "ScriptedModel",
    "Stop",
    "Text",
    "TextDelta",
    "TextEnd",
    "TextStart",
    "Thinking",
    "TokenUsage",
    "ToolCall",
    "ToolCallEnd",
    "ToolCallInputDelta",
    "ToolCallStart",
    "ToolSpec",
]
