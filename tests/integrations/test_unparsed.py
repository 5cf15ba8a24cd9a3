"""A reply that the run failed to parse is asked for again, and no other is."""

import asyncio
import contextlib
import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from noetic_otel import Retry, step
from noetic_otel.integrations import durable
from tests.integrations.test_durable import libraries
from tests.integrations.test_transport import canned, client_for, create, text_of
from tests.support.command import command
from tests.support.providers import Answer
from tests.support.wires import WireServer

GOOD, BAD = Answer('{"name": "Oslo"}'), Answer('{"na')


@pytest.fixture
def server():
    with WireServer([BAD, GOOD]) as server:
        yield server


def text(client, question="Where?"):
    asked = [{"role": "user", "content": question}]
    return client.chat.completions.create(model="m", messages=asked).choices[0].message.content


def fails(lab, main, error=ValueError):
    with pytest.raises(error):
        lab.run(main)


class City(BaseModel):
    name: str


@libraries
def test_a_library_that_could_not_parse_its_reply_gets_another(lab, server, ask):
    script = {"is_bad": True}
    server.script = lambda body: Answer('{"na', stop="length") if script["is_bad"] else GOOD

    @step
    async def main():
        return (await ask(server, "typed", "Where?")).name

    fails(lab, main, Exception)
    script["is_bad"], paid = False, len(server.requests)
    assert (lab.run(main), len(server.requests)) == ("Oslo", paid + 1)


def reworded(reply):
    try:
        return json.loads(reply)
    except ValueError:
        raise LookupError("no JSON") from None


@pytest.mark.parametrize("parse", [json.loads, City.model_validate_json, reworded])
def test_the_new_reply_is_kept_and_both_are_counted(lab, server, parse):
    client, server.script = client_for(server), [GOOD, BAD, BAD, GOOD]

    @step
    def extract() -> None:
        parse(text(client, "First?"))
        parse(text(client))
        lab.die()

    @step
    def main():
        extract()

    fails(lab, main, Exception)
    fails(lab, main, Exception)
    lab.kill(main)
    lab.run(main)
    assert (len(server.requests), lab.rebuilt().usage.input_tokens) == (4, 40)
    assert lab.audit().verdict == "clean"


@pytest.mark.parametrize("way", ["tasks", "threads"])
def test_of_concurrent_replies_only_the_bad_one_is_asked_for_again(lab, server, way):
    bad = [BAD]
    server.script = lambda body: bad.pop() if bad and "q0" in str(body) else GOOD
    client = client_for(server)

    async def in_task(question, everyone):
        asked = [{"role": "user", "content": question}]
        async with client_for(server, is_async=True) as own:
            reply = await own.chat.completions.create(model="m", messages=asked)
        await everyone.wait()
        return json.loads(reply.choices[0].message.content)

    @step
    async def main():
        questions, everyone = ["q0", "q1", "q2"], asyncio.Barrier(3)
        if way == "tasks":
            return len(await asyncio.gather(*(in_task(each, everyone) for each in questions)))
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(lambda q: json.loads(text(client, q)), q) for q in questions]
        return len([job.result() for job in jobs])

    fails(lab, main)
    assert (lab.run(main), len(server.requests)) == (3, 4)


@pytest.mark.parametrize("case", ["side effect", "another step's error", "handled", "other error"])
def test_a_reply_stands_if_it_was_acted_on_or_is_not_to_blame(lab, server, case):
    client = client_for(server)

    @step(idempotent=False)
    def send(reply: str) -> None:
        lab.note(reply)

    @step
    def read_settings() -> None:
        json.loads("")

    @step
    def extract() -> None:
        reply = text(client)
        if case == "side effect":
            send(reply)
        elif case == "another step's error":
            read_settings()
        elif case == "other error":
            raise ValueError
        json.loads(reply)

    @step
    def main():
        with contextlib.suppress(ValueError if case == "handled" else ()):
            extract()
        raise ValueError

    for _ in range(3):
        fails(lab, main)
    assert (len(server.requests), len(lab.notes)) == (1, case == "side effect")


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("bad", ['{"name": "Tromsø', '{"name": 1700}', '{"town": "Bergen"}'])
def test_a_reply_is_found_whichever_step_got_it_and_whichever_reads_it(lab, server, bad, stream):
    client = client_for(server)
    server.script = [GOOD, Answer(f"```json\n{bad}\n```"), GOOD, GOOD]

    @step
    def ask(question: str) -> str:
        asked = [{"role": "user", "content": question}]
        if not stream:
            return text(client, question)
        chunks = client.chat.completions.create(model="m", messages=asked, stream=True)
        return "".join(map(text_of, chunks))

    @step
    def ask_all() -> list[str]:
        return [ask(question) for question in ("q0", "q1", "q2")]

    @step
    def parse(reply: str) -> str:
        return City(**json.loads(reply.removeprefix("```json").strip("`\n"))).name

    @step
    def main():
        return [parse(reply) for reply in ask_all()]

    fails(lab, main)
    assert (lab.run(main), len(server.requests)) == (["Oslo"] * 3, 4)
    assert server.requests[-1]["messages"][0]["content"] == "q1"
    assert lab.audit().verdict == "clean"


def test_of_replies_that_are_parsed_later_the_bad_one_is_asked_for_again(lab, server):
    client, server.script = client_for(server), [BAD, GOOD, GOOD]

    @step
    def main():
        return [json.loads(each) for each in [text(client, "q0"), text(client, "q1")]]

    fails(lab, main)
    assert (len(lab.run(main)), server.requests[-1]["messages"][0]["content"]) == (2, "q0")


@pytest.mark.parametrize("sent", ["nothing of it", "its length"])
def test_a_reply_is_asked_for_again_after_a_side_effect_which_does_not_repeat(lab, server, sent):
    client = client_for(server)

    @step(idempotent=False)
    def notify(size: int) -> None:
        lab.note(size)

    @step
    def main():
        reply = text(client)
        notify(len(reply) if sent == "its length" else 0)
        return json.loads(reply)

    fails(lab, main)
    if sent == "its length":
        assert len(lab.pause(main)) == 1
    else:
        assert lab.run(main) == {"name": "Oslo"}
    assert (len(server.requests), len(lab.notes)) == (2, 1)


@pytest.mark.parametrize("case", ["sent", "asked inside"])
def test_the_error_names_the_way_out_if_the_reply_must_stand(lab, server, case):
    client = client_for(server)

    @step(idempotent=False)
    def send(reply: str | None) -> str:
        return reply or text(client)

    @step
    def main():
        return json.loads(send(text(client) if case == "sent" else None))

    for _ in range(2):
        with pytest.raises(json.JSONDecodeError) as raised:
            lab.run(main)
    assert len(server.requests) == 1
    (note,) = raised.value.__notes__
    assert "/send#0 rests on it" in note
    _, *arguments = shlex.split(note.partition("with: ")[2])
    arguments = [json.dumps(GOOD.text) if each == "JSON" else each for each in arguments]
    assert command(*arguments, "--run-id", "anew", "--store", lab.store).status == 0
    if case == "sent":
        # The new reply would be sent too, which a person must allow.
        assert (len(lab.pause(main, run_id="anew")), len(server.requests)) == (1, 2)
    else:
        assert lab.run(main, run_id="anew") == {"name": "Oslo"}


def test_a_step_whose_tries_ran_out_begins_with_a_new_reply(lab, server):
    client, server.script = client_for(server), [BAD, BAD, GOOD]

    @step(retry=Retry(2, initial_delay=0))
    def main():
        return json.loads(text(client))

    fails(lab, main)
    assert (lab.run(main), len(server.requests)) == ({"name": "Oslo"}, 3)


def test_a_reply_with_no_choices_is_not_recorded(lab):
    import httpx2
    import openai

    bodies = [{"choices": []}, {"choices": [{"message": {"content": "Oslo"}}]}]
    client = durable(openai.OpenAI(**canned(*(httpx2.Response(200, json=b) for b in bodies))))

    @step
    def main():
        return create(client).choices[0].message.content

    fails(lab, main, IndexError)
    assert lab.run(main) == "Oslo"


@pytest.mark.parametrize("library", ["langchain", "pydantic_ai"])
def test_a_reply_that_is_stored_as_a_librarys_message_is_found_too(lab, library):
    from langchain_core.language_models import GenericFakeChatModel
    from pydantic_ai import Agent, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel

    from noetic_otel.integrations import langchain, pydantic_ai

    replies = iter([BAD.text, GOOD.text])

    @step
    async def ask() -> str:
        if library == "langchain":
            return (
                langchain.durable(GenericFakeChatModel(messages=replies)).invoke("Where?").content
            )
        model = FunctionModel(lambda *_: ModelResponse([TextPart(next(replies))]))
        return (await Agent(pydantic_ai.durable(model)).run("Where?")).output

    @step
    async def main():
        return json.loads(await ask())

    fails(lab, main)
    assert lab.run(main) == {"name": "Oslo"}
