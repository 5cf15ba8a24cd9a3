"""Sessions of the Agents SDK that compact their history, or keep it at OpenAI."""

import asyncio
import json

import pytest

from noetic_otel import UsageError, step
from noetic_otel.integrations import durable
from tests.support import wires
from tests.support.providers import Answer

pytestmark = pytest.mark.frameworks


class Handler(wires._Handler):
    def do_GET(self):
        items = self.server.owner.conversations[self.path.split("/")[3]]
        self._send_json(200, {"data": items[::-1] if "desc" in self.path else items} | END, {})

    def do_POST(self):
        if self.path.endswith("/responses"):
            return super().do_POST()
        server = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/compact"):
            server.compactions += 1
            output = [{"type": "compaction", "id": "cmp", "encrypted_content": "summary"}]
            return self._send_json(200, wires._response(Answer(""), body) | {"output": output}, {})
        if self.path.endswith("/conversations"):
            server.conversations[id := f"conv_{len(server.conversations)}"] = []
            return self._send_json(200, {"id": id}, {})
        items = server.conversations[self.path.split("/")[3]]
        for item in body["items"]:
            items.append({"type": "message"} | item | {"id": f"item_{len(items)}"})
        return self._send_json(200, {"data": []} | END, {})


END = {"has_more": False}


@pytest.fixture
def server():
    with wires.WireServer(lambda body: Answer(f"Reply to {len(body['input'])}.")) as server:
        server._http.RequestHandlerClass = Handler
        server.compactions, server.conversations = 0, {}
        yield server


def program(server, kind, between):
    import agents
    from openai import AsyncOpenAI

    agents.set_trace_processors([])

    @step
    async def main():
        client = durable(AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused"))
        agent, said = agents.Agent("a", model=agents.OpenAIResponsesModel("m", client)), []
        if kind == "hosted":
            session = agents.OpenAIConversationsSession(openai_client=client)
        else:
            session = agents.OpenAIResponsesCompactionSession(
                "s",
                agents.SQLiteSession("s", kind),
                client=client,
                should_trigger_compaction=lambda told: len(told["session_items"]) == 4,
            )
        for question in ("One", "Two", "Three", "Four"):
            said.append((await agents.Runner.run(agent, question, session=session)).final_output)
            between(question)
        return said, len(await session.get_items())

    return main


@pytest.mark.parametrize("after", ["One", "Three"])
@pytest.mark.parametrize("kind", ["sessions.db", ":memory:", "hosted"])
def test_a_resume_pays_for_nothing_again_and_adds_no_turn_twice(lab, server, kind, after):
    main = program(server, kind, lambda question: question == after and lab.die())
    lab.kill(main)
    said, held = lab.run(main)
    expected = ([1, 3, 5, 7], 8, 0) if kind == "hosted" else ([1, 3, 2, 4], 5, 1)
    assert ([int(each[-2]) for each in said], held, server.compactions) == expected
    assert (len(server.requests), len(server.conversations)) == (4, kind == "hosted")


def test_a_write_that_a_kill_left_unrecorded_is_not_made_twice(lab, server, monkeypatch):
    import agents

    add = agents.SQLiteSession.add_items

    async def dying(self, items):
        await add(self, items)
        lab.die()

    monkeypatch.setattr(agents.SQLiteSession, "add_items", dying)
    main = program(server, "sessions.db", lambda question: None)
    lab.kill(main)
    assert (lab.run(main)[1], len(server.requests)) == (5, 4)


def test_a_session_that_another_run_has_changed_in_mid_turn_is_refused(lab, server):
    import agents

    server.script, answer = [wires.Fail(400, {})], server.script
    main = program(server, "sessions.db", lambda question: None)
    with pytest.raises(Exception, match="went wrong"):
        lab.run(main)
    asyncio.run(agents.SQLiteSession("s", "sessions.db").add_items([{"role": "user"}]))
    server.script = answer
    with pytest.raises(UsageError, match="cannot resume"):
        lab.run(main)
