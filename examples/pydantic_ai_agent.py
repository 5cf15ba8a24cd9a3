"""A Pydantic AI agent that survives a kill. Run it again, and it carries on.

Needs pydantic-ai-slim[openai], and OPENAI_API_KEY. OPENAI_BASE_URL and MODEL choose another model.
"""

from pydantic_ai import Agent
from shop import INSTRUCTIONS, MODEL, QUESTION, look_up, refund

from noetic_otel import Runtime, step
from noetic_otel.integrations.pydantic_ai import durable

agent = Agent(durable(f"openai-chat:{MODEL}"), instructions=INSTRUCTIONS, tools=[look_up, refund])


@step
async def help_desk(question: str) -> str:
    return (await agent.run(question)).output


if __name__ == "__main__":
    with Runtime() as runtime:
        print(runtime.run_sync(help_desk, QUESTION, run_id="pydantic-ai-agent"))
