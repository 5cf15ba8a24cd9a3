"""Paid calls that are no chat: each is recorded, replayed, counted and kept out of the trace."""

import itertools
import threading

import httpx2
import openai
import pytest

from noetic_otel import Budget, step
from noetic_otel.integrations import durable
from tests.integrations.test_durable import twice
from tests.integrations.test_transport import canned, client_for, tokens
from tests.support.media import MediaServer

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
_numbers = itertools.count()
SAY = {"model": "m", "voice": "alloy", "input": "secret prompt"}
DRAW = {"model": "m", "prompt": "secret prompt"}


@pytest.fixture
def server():
    with MediaServer() as server:
        yield server


def upload(data=b"\x00\xff\r\n--secret file"):
    """Under a new name each time, as a temporary file is."""
    return f"tmp{next(_numbers)}.png", data


def hear(client, **options):
    return client.audio.transcriptions.create(**{"model": "m", "file": upload()} | options)


# The operation, the output's type, whether the reply has usage, and the call.
MADE = "generate_content"
CALLS = {
    "image": (MADE, "image", True, lambda c: c.images.generate(**DRAW)),
    "image stream": (MADE, "image", True, lambda c: list(c.images.generate(**DRAW, stream=True))),
    "edit": (MADE, "image", True, lambda c: c.images.edit(**DRAW, image=[upload(), upload(b"b")])),
    "speech": (MADE, "speech", False, lambda c: c.audio.speech.create(**SAY).content),
    "speech events": (
        MADE, "speech", True, lambda c: c.audio.speech.create(**SAY, stream_format="sse").content
    ),
    "transcript": (MADE, "text", True, hear),
    "transcript stream": (MADE, "text", True, lambda c: list(hear(c, stream=True))),
    "subtitles": (MADE, "text", False, lambda c: hear(c, response_format="srt")),
    "video": (MADE, "video", False, lambda c: c.videos.create_and_poll(**DRAW)),
    "moderation": (
        "moderation", None, False, lambda c: c.moderations.create(model="m", input="secret")
    ),
    "decision": (MADE, None, True, lambda c: c.decisions.create(model="m", input="", questions=[])),
    "rerank": ("rerank", None, False, lambda c: c.post("/rerank", body=DRAW, cast_to=object)),
}  # fmt: skip
QUICK = ("edit", "speech", "transcript stream")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CALLS]
)
def test_it_is_paid_once_and_leaks_nothing(lab, server, name):
    operation, output, has_usage, call = CALLS[name]
    client = client_for(server)

    live, replayed = twice(lab, lambda: call(client))

    assert (live, len(server.requests)) == (replayed, 1)
    (span,) = lab.spans(f"{operation} m", attempt=1)
    assert span.attributes["gen_ai.operation.name"] == operation
    assert span.attributes.get("gen_ai.output.type") == output
    run = lab.rebuilt()
    assert run.lower_bound != has_usage
    if has_usage:
        assert (tokens(lab), run.usage.cost_usd) == ((10, 5), 0.015)
    assert "secret" not in repr(lab.spans())
    assert lab.audit().verdict == "clean"


def test_an_upload_and_a_sound_survive_a_kill(lab, server):
    @step
    async def main():
        async with client_for(server, is_async=True) as client:
            text = (await hear(client)).text
            sound = (await client.audio.speech.create(**SAY)).content
        lab.die()
        return text, sound

    lab.kill(main)
    assert lab.run(main) == ("secret reply 1", b"\xff\xfb\r\n\x00\xfe2")
    assert len(server.requests) == 2


@pytest.mark.parametrize("is_async", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_batch_is_started_once_while_its_file_is_there(lab, server, is_async, is_deleted):
    async def done(reply):
        return (await reply if is_async else reply).id

    async def start():
        client = client_for(server, is_async=is_async)
        file = await done(client.files.create(file=upload(), purpose="batch"))
        server.deleted.update([file] * is_deleted)
        asked = {"endpoint": "/v1/responses", "completion_window": "24h"}
        return file, await done(client.batches.create(input_file_id=file, **asked))

    live, again = twice(lab, start)
    assert (live, again) == (("file_1", "batch_2"), ("file_3", "batch_4") if is_deleted else live)
    assert lab.rebuilt().lower_bound and "secret" not in repr(lab.spans())


def test_an_upload_that_fails_raises_the_sdks_error_and_is_not_kept(lab):
    replies = [httpx2.Response(400, json={}), httpx2.Response(200, json={"id": "file"})]
    client = durable(openai.OpenAI(**canned(*replies)))

    @step
    def main():
        return client.files.create(file=upload(), purpose="batch").id

    with pytest.raises(openai.BadRequestError):
        lab.run(main)
    assert lab.run(main) == "file"


def test_another_file_is_another_call(lab, server):
    client, files = client_for(server), iter([b"one", b"two"])
    first, second = twice(lab, lambda: hear(client, file=upload(next(files))).text)
    assert (first, second) == ("secret reply 1", "secret reply 2")


def test_sound_is_live_and_is_not_kept_if_it_is_cut(lab, server):
    client, heard, early = client_for(server), threading.Event(), []
    server.between = lambda: early.append(heard.wait(30)) or len(early) == 1

    @step
    def main():
        with client.audio.speech.with_streaming_response.create(**SAY) as sound:
            return b"".join(heard.set() or piece for piece in sound.iter_bytes())

    with pytest.raises(httpx2.RemoteProtocolError):
        lab.run(main)
    assert (lab.run(main)[-1:], early) == (b"2", [True, True])


def test_a_gateways_page_is_no_sound(lab):
    replies = [httpx2.Response(200, html="Sign in"), httpx2.Response(200, content=b"\xff")]
    client = durable(openai.OpenAI(**canned(*replies)))
    assert twice(lab, lambda: client.audio.speech.create(**SAY).content) == [b"Sign in", b"\xff"]


def test_capture_takes_the_text_and_no_file(lab, server):
    client = client_for(server)
    twice(lab, lambda: hear(client, prompt="Names: Oslo"), capture_content=True)
    (span,) = lab.spans("generate_content", attempt=1)
    assert "Names: Oslo" in span.attributes["gen_ai.input.messages"]
    assert "secret reply" in span.attributes["gen_ai.output.messages"]
    assert "secret file" not in repr(lab.spans())


def test_tokens_of_sound_get_no_list_price_of_text(lab):
    reply = {"text": "Hi", "usage": {"input_tokens": 10, "output_tokens": 5}}
    reach = canned(httpx2.Response(200, json=reply)) | {"base_url": "https://api.openai.com/v1"}
    client = durable(openai.OpenAI(**reach))
    twice(lab, lambda: hear(client, model="gpt-4o-transcribe"))
    assert (tokens(lab), lab.rebuilt().unpriced_calls) == ((10, 5), 1)


@pytest.mark.parametrize(("model", "warnings"), [("m", 0), ("unlisted", 1)])
def test_a_cost_budget_says_once_what_it_leaves_out(lab, server, caplog, model, warnings):
    @step
    def main():
        for _ in range(2):
            client_for(server).images.generate(model=model, prompt="A fjord")

    lab.run(main, budget=Budget(cost=1))
    assert caplog.text.count("The cost budget of run") == warnings
    assert (lab.rebuilt().usage.cost_usd is None) == bool(warnings)
