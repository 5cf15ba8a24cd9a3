import anyio
import pytest

from noetic_otel import Runtime
from noetic_otel.agent import Agent
from noetic_otel.agent.sessions import Session
from tests.context.parts import agreeable, counter
from tests.support.postgres import postgres, postgres_url  # noqa: F401

pytestmark = [pytest.mark.postgres, pytest.mark.anyio]


async def test_two_runtimes_share_one_thread(postgres_url):  # noqa: F811
    async def talk(name):
        with Runtime(postgres_url) as runtime:
            agent, layers = Agent("a", agreeable()), [counter("n", "thread")]
            async with Session(runtime, agent, "t", layers=layers) as session:
                for n in range(4):
                    await session.ask(f"{name}{n}")

    async with anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(talk, name)
    with Runtime(postgres_url) as runtime:
        said = [m.text for m in Session(runtime, Agent("a", agreeable()), "t").log().messages()]
        assert sorted(text for text in said if text != "ok") == [
            a + n for a in "ab" for n in "0123"
        ]
        assert int(runtime._store.get_value('layer:["thread","t","n"]')) == said.count("ok")
