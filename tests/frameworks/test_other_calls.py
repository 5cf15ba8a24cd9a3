"""Google's and LiteLLM's calls that are no chat, a router's choices, and Bedrock's frames."""

import base64
import io
import itertools
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from noetic_otel import UsageError, current_run, step
from noetic_otel.integrations import durable
from tests.support import providers
from tests.support.media import MediaServer
from tests.support.providers import Answer, Fail
from tests.support.wires import WireServer

pytestmark = pytest.mark.frameworks
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def media():
    with MediaServer() as server:
        yield server


def twice(lab, work):
    """What ``work`` gave in an attempt that then failed, and in that run's resume."""
    answers = []

    @step
    async def main():
        answer = work()
        answers.append(await answer if hasattr(answer, "__await__") else answer)
        if current_run().attempt == 1:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        lab.run(main)
    lab.run(main)
    return answers


IMAGEN = "imagen-4.0-generate-001"
GOOGLE = {
    "embeddings": lambda c: c.models.embed_content(model="m", contents="secret").embeddings,
    "vertex embeddings": lambda c: (
        c.models.embed_content(model="text-embedding-005", contents="secret").embeddings
    ),
    "vertex image": lambda c: c.models.generate_images(model=IMAGEN, prompt="secret").images,
    "vertex video": lambda c: (
        c.models.generate_videos(model="veo", source={"prompt": "secret"}).name
    ),
    "interaction": lambda c: c.interactions.create(model="m", input="secret").steps,
    "interaction stream": lambda c: list(c.interactions.create(model="m", input="", stream=True)),
}


@pytest.mark.parametrize("name", GOOGLE)
def test_googles_calls_replay(lab, media, name):
    from google import genai

    reach = {"api_key": "unused", "http_options": {"base_url": media.url}}
    client = durable(genai.Client(vertexai="vertex" in name, **reach))
    live, replayed = twice(lab, lambda: GOOGLE[name](client))
    assert (live, len(media.requests)) == (replayed, 1)
    assert "secret" not in repr(lab.spans())
    if name in ("vertex embeddings", "interaction", "interaction stream"):
        assert lab.rebuilt().usage.input_tokens == 10


def sound():
    file = io.BytesIO(b"RIFF\x00\xff")
    file.name = "a.wav"
    return file


LITELLM = {
    "image_generation": ("openai/gpt-image-1", lambda: {"prompt": "secret"}, "data"),
    "image_edit": ("openai/gpt-image-1", lambda: {"prompt": "secret", "image": sound()}, "data"),
    "speech": ("openai/tts-1", lambda: {"input": "secret", "voice": "alloy"}, "content"),
    "transcription": ("openai/whisper-1", lambda: {"file": sound()}, "text"),
    "video_generation": ("openai/sora-2", lambda: {"prompt": "secret"}, "id"),
    "moderation": ("openai/omni-moderation-latest", lambda: {"input": "secret"}, "results"),
    "rerank": ("cohere/m", lambda: {"query": "secret", "documents": ["a"]}, "results"),
    "embedding": ("gemini/m", lambda: {"input": ["secret"]}, "data"),
}


@pytest.mark.parametrize("way", ["sync", "async", "router"])
@pytest.mark.parametrize("name", LITELLM)
def test_litellms_calls_replay(lab, media, name, way):
    import litellm

    if (name, way) == ("moderation", "router"):
        pytest.skip("The router gives this call neither its deployment's key nor its address.")
    model, arguments, field = LITELLM[name]
    base = media.url + "/v1" * (name != "rerank")
    reach = {"model": model, "api_base": base, "api_key": "unused"}

    async def call():
        if way == "sync":
            return getattr(durable(getattr(litellm, name))(**reach, **arguments()), field)
        if way == "async":
            return getattr(
                await durable(getattr(litellm, f"a{name}"))(**reach, **arguments()), field
            )
        router = durable(router_of(reach, reach | {"model": f"{model}-b"}))
        return getattr(await getattr(router, f"a{name}")(model="group", **arguments()), field)

    live, replayed = twice(lab, call)
    assert (live, len(media.requests)) == (replayed, 1)
    assert "secret" not in repr(lab.spans())


@pytest.mark.parametrize(
    ("name", "model"), [("rerank", "deepinfra/m"), ("speech", "elevenlabs/m"), ("ocr", "mistral/m")]
)
def test_one_that_could_not_be_recorded_is_refused(lab, media, name, model):
    import litellm

    @step
    async def main():
        await durable(getattr(litellm, f"a{name}"))(model, "text", api_base=media.url)

    with pytest.raises(UsageError, match="cannot record"):
        lab.run(main)
    assert media.requests == []


@pytest.fixture
def server():
    numbers = itertools.count()
    with WireServer(lambda body: Answer(f"Reply {next(numbers)}.")) as server:
        yield server


def deployment(server, model, **settings):
    path = {"openai": "/v1", "gemini": "/v1beta"}.get(model.partition("/")[0], "")
    return {"model": model, "api_base": server.url + path, "api_key": "unused", **settings}


def router_of(first, second):
    """It takes the first deployment in a run's first attempt, and then the second."""
    import litellm

    attempt = current_run().attempt
    listed = [
        {"model_name": "group", "litellm_params": each | {"weight": int(n == attempt)}}
        for n, each in enumerate([first, second], 1)
    ]
    return litellm.Router(model_list=listed)


async def said(reply):
    reply = await reply if hasattr(reply, "__await__") else reply
    if hasattr(reply, "choices"):
        return reply.model, reply.choices[0].message.content
    return "".join([each.choices[0].delta.content or "" async for each in reply])


@pytest.mark.parametrize("way", ["sync", "async", "stream"])
@pytest.mark.parametrize("first", ["openai/a", "anthropic/a", "gemini/a", "openai/b"])
def test_a_resume_goes_where_the_router_had_sent_the_call(lab, server, first, way):
    def ask():
        # The key is new in each attempt, and with it LiteLLM's id for the deployment.
        chosen = deployment(server, first, temperature=0.5, api_key=str(current_run().attempt))
        router = durable(router_of(chosen, deployment(server, "openai/b")))
        call = router.completion if way == "sync" else router.acompletion
        return said(call("group", ASKED, stream=way == "stream"))

    live, replayed = twice(lab, ask)
    assert (live, len(server.requests)) == (replayed, 1)


def test_equal_calls_each_keep_their_own_deployment(lab, server):
    import litellm

    models = ["openai/a", "anthropic/b", "gemini/c"]
    listed = [{"model_name": "group", "litellm_params": deployment(server, m)} for m in models]
    router = durable(litellm.Router(model_list=listed))

    def ask(_):
        return router.completion("group", ASKED).choices[0].message.content

    def work():
        with ThreadPoolExecutor(4) as pool:
            return [ask(n) for n in range(6)], list(pool.map(ask, range(8)))

    live, replayed = twice(lab, work)
    assert (live, len(server.requests)) == (replayed, 14)


@pytest.mark.parametrize("way", ["router", "wildcard", "sync", "async"])
def test_a_fallbacks_reply_replays_though_the_first_choice_is_back(lab, server, way):
    import litellm

    server.script = [Fail(400, {}), Answer("From the second."), Answer("From the first.")]
    first, second = deployment(server, "openai/a"), deployment(server, "anthropic/b")

    def ask():
        if way in ("sync", "async"):
            call = durable(litellm.completion if way == "sync" else litellm.acompletion)
            return said(call(**first, messages=ASKED, fallbacks=[second]))
        listed = [{"model_name": "one", "litellm_params": first}]
        if way == "wildcard":
            listed += [{"model_name": "two/*", "litellm_params": second | {"model": "anthropic/*"}}]
        else:
            listed += [{"model_name": "two/b", "litellm_params": second}]
        router = litellm.Router(model_list=listed, fallbacks=[{"one": ["two/b"]}], num_retries=0)
        return said(durable(router).acompletion("one", ASKED))

    live, replayed = twice(lab, ask)
    assert (live[1], replayed, len(server.requests)) == ("From the second.", live, 2)


def test_a_batch_in_litellms_own_threads_replays(lab, server):
    import litellm

    def ask():
        asked = [[{"role": "user", "content": word}] for word in ("One", "Two")]
        replies = durable(litellm.batch_completion)(
            **deployment(server, "openai/a"), messages=asked
        )
        return [each.choices[0].message.content for each in replies]

    live, replayed = twice(lab, ask)
    assert (live, len(server.requests)) == (replayed, 2)


def frame(payload, **headers):
    head = b"".join(
        bytes([len(name) + 1]) + f":{name}".replace("_", "-").encode()
        + struct.pack(">BH", 7, len(text)) + text.encode()
        for name, text in headers.items()
    )  # fmt: skip
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    whole = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return whole + struct.pack(">I", zlib.crc32(whole))


class Bedrock(providers._Handler):
    def do_POST(self):
        server = self.server.owner
        server.requests.append(self.rfile.read(int(self.headers["content-length"])))
        answer = server.script.pop(0)
        events = list(providers._anthropic_chunks(answer, {"model": "m"}))
        if self.path.endswith("/invoke"):
            said = {"content": [{"type": "text", "text": answer.text}]}
            return self._send_json(200, events[0]["message"] | said, {})
        chunks = [{"bytes": base64.b64encode(json.dumps(e).encode()).decode()} for e in events]
        sent = [frame(c, event_type="chunk", message_type="event") for c in chunks][: answer.cut]
        if answer.cut:
            failed = {"message_type": "exception", "exception_type": "throttlingException"}
            sent.append(frame({"message": "Slow down."}, **failed))
        self.send_response(200)
        self.send_header("content-type", "application/vnd.amazon.eventstream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        data = b"".join(sent)
        for piece in [*(data[at : at + 7] for at in range(0, len(data), 7)), b""]:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        return None


def test_anthropics_client_for_bedrock_replays_all_but_a_stream_that_broke(lab, server):
    import anthropic

    server._http.RequestHandlerClass = Bedrock
    server.script = [Answer("Whole."), Answer("Broken.", cut=3), Answer("Streamed.")]
    keys = {"aws_access_key": "a", "aws_secret_key": "secret", "aws_region": "eu-west-1"}
    client = durable(anthropic.AnthropicBedrock(base_url=server.url, max_retries=0, **keys))
    asked = {"model": "eu.anthropic.m-v1:0", "messages": ASKED, "max_tokens": 9}

    @step
    def main():
        whole = client.messages.create(**asked).content[0].text
        with client.messages.stream(**asked) as stream:
            streamed = stream.get_final_text()
        lab.die()
        return whole, streamed

    with pytest.raises(Exception, match="Slow down"):
        lab.run(main)
    lab.kill(main)
    assert (lab.run(main), len(server.requests)) == (("Whole.", "Streamed."), 3)
    assert set(lab.values("gen_ai.provider.name", "chat eu.anthropic.m-v1:0")) == {"aws.bedrock"}
    assert lab.rebuilt().usage.input_tokens == 30
