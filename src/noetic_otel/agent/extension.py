"""How context layers and sessions take part in an agent run without a loop of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from noetic_otel.agent.hooks import Hooks
    from noetic_otel.agent.permissions import Policy
    from noetic_otel.agent.run import AgentRun
    from noetic_otel.agent.tools import Tool
    from noetic_otel.models.messages import Message
    from noetic_otel.models.protocol import ModelRequest
    from noetic_otel.runtime.frame import Frame

AMBIENT_KEY = "agent.extensions"
"""Extensions under this key of a frame's ``ambient`` join every agent run below it."""


class Extension:
    """Each part is optional. The tools, policies and hooks follow the agent's own."""

    tools: Sequence[Tool] = ()
    policies: Sequence[Policy] = ()
    hooks: Sequence[Hooks] = ()

    async def opened(self, run: AgentRun) -> None:
        """The steps that the log holds have replayed, and nothing new has happened yet."""

    async def before_turn(self, run: AgentRun) -> None:
        """Every call has its result, so this is the place for ``run.add_input``."""

    async def view(self, run: AgentRun, frame: Frame, request: ModelRequest) -> ModelRequest:
        """What to send. It runs inside the model step, so state that it writes replays too."""
        return request

    async def review(self, run: AgentRun, frame: Frame, reply: Message) -> str | None:
        """The reply is whole, and not yet committed. Raising a ``RunFailure`` abandons it.

        So does giving advice: the model is then asked again, with that added to ``run.guidance``.
        """
        return None
