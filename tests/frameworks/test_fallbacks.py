"""A resume takes the fallback that the run took, and a run that failed on an outage tries again."""

import asyncio
import contextlib
import threading
from pathlib import Path

import pytest

from noetic_otel import current_run, step
from noetic_otel._integrations.creations import result_of
from noetic_otel.integrations import durable
from tests.support import wires
from tests.support.providers import Answer, Fail

pytestmark = pytest.mark.frameworks
ASKED = [{"role": "user", "content": "Hi"}]
KEY = "key-that-is-secret"


class Handler(wires._Handler):
    def do_POST(self):
        if not self.path.startswith("/first"):
            return super().do_POST()
        server = self.server.owner
        server.tries += 1
        if server.outage is None:
            return super().do_POST()
        self.rfile.read(int(self.headers["content-length"]))
        if server.outage == "silence":
            server.asked.set()
            server.closing.wait()
        if server.outage in ("connection", "silence"):
            self.close_connection = True
            return None
        said = {"message": f"Not with {KEY}" if server.outage == 401 else "Busy.", "code": "busy"}
        return self._send_json(server.outage, {"error": said}, {"retry-after-ms": "1"})


@pytest.fixture
def server():
    """Under ``/first`` it is down until its outage is over."""
    with wires.WireServer(lambda body: Answer(f"From {body.get('model')}.")) as server:
        server._http.RequestHandlerClass, server.outage, server.tries = Handler, 503, 0
        server.asked = threading.Event()
        yield server


def reach(server, model):
    return {"base_url": f"{server.url}/{model}/v1", "api_key": KEY}


def ask(server, model, **options):
    import openai

    client = durable(openai.OpenAI(**reach(server, model), **options))
    return client.chat.completions.create(model=model, messages=ASKED).choices[0].message.content


def by_hand(server):
    import openai

    try:
        return ask(server, "first")
    except openai.APIError as error:
        return f"{ask(server, 'second')} {type(error).__name__} {error.code}"


def in_steps(server):
    @step
    def asking(model):
        return ask(server, model)

    with contextlib.suppress(Exception):
        return asking("first")
    return asking("second")


async def to_another_sdk(server):
    import anthropic

    client = durable(anthropic.AsyncAnthropic(base_url=f"{server.url}/first", api_key=KEY))
    try:
        async with client.messages.stream(model="first", messages=ASKED, max_tokens=9) as stream:
            return await stream.get_final_text()
    except anthropic.APIError as error:
        return f"{await asyncio.to_thread(ask, server, 'second')} {type(error).__name__}"


def chain(server):
    from langchain_openai import ChatOpenAI

    from noetic_otel.integrations.langchain import durable

    first, second = (durable(ChatOpenAI(model=m, **reach(server, m))) for m in ("first", "second"))
    return first.with_fallbacks([second])


async def langchain_async(server):
    return (await chain(server).ainvoke("Hi")).content


def langchain_of_its_own(server):
    from langchain_core.language_models import FakeListChatModel

    from noetic_otel.integrations.langchain import durable

    class Theirs(FakeListChatModel):
        model: str

        def _call(self, *_, **__):
            # Its SDK's error holds a response, which has no encoding.
            return ask(server, self.model)

    first, second = (durable(Theirs(model=m, responses=[m])) for m in ("first", "second"))
    return first.with_fallbacks([second]).invoke("Hi").content


async def pydantic_ai(server):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from noetic_otel.integrations.pydantic_ai import durable

    models = (
        durable(OpenAIChatModel(m, provider=OpenAIProvider(**reach(server, m))))
        for m in ("first", "second")
    )
    return (await Agent(FallbackModel(*models)).run("Hi")).output


WAYS = {
    "by hand": by_hand,
    "in steps": in_steps,
    "to another SDK": to_another_sdk,
    "LangChain": lambda server: chain(server).invoke("Hi").content,
    "LangChain, async": langchain_async,
    "LangChain, stream": lambda server: "".join(c.content for c in chain(server).stream("Hi")),
    "LangChain, its own": langchain_of_its_own,
    "Pydantic AI": pydantic_ai,
}


@pytest.mark.parametrize(
    ("way", "outage"),
    [*((way, 503) for way in WAYS), ("by hand", "connection"), ("by hand", 401)],
)
def test_a_resume_takes_the_fallback_though_the_first_model_is_back(lab, server, way, outage):
    @step
    async def main():
        lab.note(await result_of(WAYS[way](server)))
        lab.die()

    server.outage = outage
    lab.kill(main)
    server.outage, server.tries = None, 0
    lab.kill(main)
    lab.run(main)
    first, *later = lab.notes
    assert first.startswith("From second.") and later == [first, first]
    assert (server.tries, len(server.requests), lab.findings()) == (0, 1, [])
    if way == "by hand":
        assert not any(KEY.encode() in f.read_bytes() for f in Path(lab.store).parent.glob("*.db*"))


def test_an_equal_call_after_the_fallback_keeps_its_own_reply(lab, server):
    @step
    def main():
        answers = [by_hand(server)]
        server.outage = None
        answers.append(by_hand(server))
        lab.note(answers)
        if current_run().attempt == 1:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        lab.run(main)
    lab.run(main)
    assert lab.notes == [["From second. InternalServerError busy", "From first."]] * 2
    assert len(server.requests) == 2


@pytest.mark.parametrize("failing", ["step", "model"])
def test_the_fallback_stands_however_long_something_else_is_down(lab, server, failing):
    @step
    def save():
        if current_run().attempt < 4:
            raise ConnectionError

    @step
    def main():
        answer, server.outage = by_hand(server), None
        if failing == "model" and current_run().attempt < 4:
            server.script = [Fail(504, {})]
            ask(server, "third", max_retries=0)
        save()
        return answer

    for _ in range(3):
        with pytest.raises(Exception, match=r"^$|went wrong"):
            lab.run(main)
    assert (lab.run(main), server.tries) == ("From second. InternalServerError busy", 3)


@pytest.mark.parametrize("outage", [503, "connection"])
@pytest.mark.parametrize("how", ["alone", "after another model", "after a kill"])
def test_a_run_that_failed_of_the_outage_asks_again(lab, server, how, outage):
    import openai

    @step
    def main():
        try:
            return ask(server, "first", max_retries=0)
        except openai.APIError as error:
            if how != "alone":
                ask(server, "second")
            lab.die()
            raise RuntimeError from error

    server.outage = outage
    if how == "after a kill":
        lab.kill(main)
    with pytest.raises(RuntimeError):
        lab.run(main)
    server.outage = None
    assert lab.run(main) == "From first."


@pytest.mark.parametrize("outage", [503, 504])
@pytest.mark.parametrize("how", ["plainly", "in a step", "after a call that always changes"])
def test_a_run_that_fails_for_want_of_the_reply_asks_again_in_the_end(lab, server, how, outage):
    @step
    def pick(answers):
        return answers[1]

    @step
    def main():
        answers = []
        for model in ("first", "second"):
            with contextlib.suppress(Exception):
                answers.append(ask(server, model))
        if how == "after a call that always changes":
            ask(server, f"model of attempt {current_run().attempt}")
        return pick(answers) if how == "in a step" else answers[1]

    server.outage = outage
    for _ in range(2):
        with pytest.raises(IndexError):
            lab.run(main)
        server.outage = None
    assert lab.run(main) == "From second."
    assert len(server.requests) == (5 if how == "after a call that always changes" else 2)


def test_a_stream_that_broke_breaks_again_at_the_same_place(lab, server):
    import openai

    @step
    def main():
        client, heard = durable(openai.OpenAI(**reach(server, "first"))), []
        try:
            heard.extend(client.chat.completions.create(model="a", messages=ASKED, stream=True))
        except openai.APIError as error:
            lab.note([len(heard), error.message, ask(server, "second")])
        lab.die()

    broken = Answer("One two three.", cut=2, error={"message": "Busy."})
    server.outage, server.script = None, [broken, Answer("From second.")]
    lab.kill(main)
    lab.run(main)
    assert (lab.notes, len(server.requests)) == ([[2, "Busy.", "From second."]] * 2, 2)


def impatient(server):
    """It cancels its first call when the server has it, or once it is plain that none is sent."""
    import openai

    async def first():
        client = durable(openai.AsyncOpenAI(**reach(server, "first")))
        reply = await client.chat.completions.create(model="first", messages=ASKED)
        return reply.choices[0].message.content

    async def work():
        task = asyncio.create_task(first())
        waiting = asyncio.create_task(server.given_up())
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        waiting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await task
        return await asyncio.to_thread(ask, server, "second")

    return work()


def test_a_model_that_was_given_up_on_is_not_asked_again(lab, server, monkeypatch):
    from noetic_otel._core import cuts

    async def linger(*_):
        server.asked.set()
        await asyncio.Event().wait()

    async def given_up():
        await asyncio.to_thread(server.asked.wait)

    @step
    async def main():
        server.asked.clear()
        try:
            answer = await impatient(server)
        finally:
            server.asked.set()
        lab.note(answer)
        if answer != "From first.":
            raise LookupError

    monkeypatch.setattr(cuts, "linger", linger)
    server.outage, server.given_up = "silence", given_up
    for _ in range(2):
        with pytest.raises(LookupError):
            lab.run(main)
        server.outage = None
    assert (server.tries, len(server.requests)) == (1, 1)
    # That resume got no further, so the next one asks.
    lab.run(main)
    assert lab.notes == ["From second.", "From second.", "From first."]
