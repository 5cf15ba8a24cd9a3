"""Pydantic AI, which stores nothing. Its model and tool are async, which spares it thread hops."""

import asyncio

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks.compare.trial import WARM_UP, check


def agent(trial):
    async def add_one(number: int) -> int:
        """Add one to a number."""
        return trial.work(number)

    def clerk(turns):
        async def reply(messages, _):
            turn = len(messages) // 2
            part = ToolCallPart("add_one", {"number": turn}) if turn < turns else TextPart("done")
            # Without a usage, the model would estimate one from the whole history.
            return ModelResponse([part], usage=RequestUsage(input_tokens=50, output_tokens=10))

        return Agent(FunctionModel(reply), tools=[add_one])

    async def run():
        unlimited = UsageLimits(request_limit=None)
        await clerk(WARM_UP).run("Count.", usage_limits=unlimited)
        timed = clerk(trial.size // trial.runs)
        with trial.timed():
            for _ in range(trial.runs):
                check((await timed.run("Count.", usage_limits=unlimited)).output, "done")

    asyncio.run(run())
