"""Model and tool steps, and the agent loop that recovers from any point."""

from noetic_otel.agent.abort import Abort
from noetic_otel.agent.adapters import Files, Shell
from noetic_otel.agent.agent import Agent, AgentResult
from noetic_otel.agent.compaction import Compaction, Microcompaction, Summaries
from noetic_otel.agent.delivery import Delivery, analyze_delivery
from noetic_otel.agent.hooks import Hooks, StopAgent
from noetic_otel.agent.log import EventLog
from noetic_otel.agent.permissions import Deny, Policy
from noetic_otel.agent.results import ToolError, ToolResult
from noetic_otel.agent.settings import Profile
from noetic_otel.agent.steps import call_model, invoke_tool
from noetic_otel.agent.storage import read_logs
from noetic_otel.agent.tool_parts import ToolState, ToolUI
from noetic_otel.agent.tools import Tool, ToolContext, tool

__all__ = [
    "Abort",
    "Agent",
    "AgentResult",
    "Compaction",
    "Delivery",
    "Deny",
    "EventLog",
    "Files",
    "Hooks",
    "Microcompaction",
    "Policy",
    "Profile",
    "Shell",
    "StopAgent",
    "Summaries",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolState",
    "ToolUI",
    "analyze_delivery",
    "call_model",
    "invoke_tool",
    "read_logs",
    "tool",
]
