"""What a program creates at a provider keeps its id on a resume, while it is there."""

import io
import json

import pytest

from noetic_otel import step
from noetic_otel._integrations.creations import result_of
from noetic_otel.integrations import durable
from tests.frameworks.test_other_calls import twice
from tests.support import providers

pytestmark = pytest.mark.frameworks
FILE = {"object": "file", "bytes": 1, "created_at": 1, "filename": "a", "purpose": "batch"}
BATCH = {"object": "batch", "completion_window": "24h", "created_at": 1, "endpoint": "e"}


class Handler(providers._Handler):
    def do_POST(self):
        server, path = self.server.owner, self.path.partition("?")[0]
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        command = self.headers.get("x-goog-upload-command")
        if command == "start":
            return self._send_json(200, {}, {"x-goog-upload-url": f"{server.url}{path}"})
        server.requests.append((path, content))
        id = f"id{len(server.requests)}"
        made = {"id": id, "name": f"{path.rpartition('/')[2]}/{id}", "status": "completed"}
        if command:
            made = {"name": made["name"], "uri": id, "createTime": "2026-01-01T00:00:00Z"}
            made = {"file": made} if path.endswith("/files") else {"name": made["name"]}
        elif path.endswith("/items"):
            made = {
                "data": [{"id": f"{id}-{n}"} for n, _ in enumerate(json.loads(content)["items"])]
            }
        elif path.endswith("/v1/files"):
            made |= FILE | {"status": "processed"}
        elif path.endswith("/batches"):
            made |= BATCH | {"input_file_id": "f"}
        elif path.endswith(":batchGenerateContent"):
            made = {"name": f"batches/{id}"}
        return self._send_json(200, made, {"x-goog-upload-status": "final"})

    def do_GET(self):
        id = self.path.partition("?")[0].rpartition("/")[2]
        status, found = self.server.owner.gone.get(id, (200, {"id": id, "status": "completed"}))
        self._send_json(status, found, {})


@pytest.fixture
def server():
    with providers.ProviderServer(()) as server:
        server._http.RequestHandlerClass, server.gone = Handler, {}
        yield server


def openai_client(server, is_async=False):
    import openai

    sdk = openai.AsyncOpenAI if is_async else openai.OpenAI
    return durable(sdk(base_url=f"{server.url}/v1", api_key="unused"))


def google_client(server, is_async=False):
    from google import genai

    client = durable(genai.Client(api_key="unused", http_options={"base_url": server.url}))
    server.client = client
    return client.aio if is_async else client


def text(data=b"secret"):
    return {"file": io.BytesIO(data), "config": {"mime_type": "text/plain"}}


ITEM = {"role": "user", "content": "secret"}
STORE = {"file_search_store_name": "fileSearchStores/s"}
OPENAI = {
    "store": lambda c: c.vector_stores.create(name="secret"),
    "store's file": lambda c: c.vector_stores.files.upload_and_poll(vector_store_id="v", file=b"a"),
    "store's files": lambda c: c.vector_stores.file_batches.create("v", file_ids=["f"]),
    "conversation": lambda c: c.conversations.create(),
    "items": lambda c: c.conversations.items.create("c", items=[ITEM]),
    "container": lambda c: c.containers.create(name="secret"),
    "container's file": lambda c: c.containers.files.create("c", file=b"secret"),
    "skill": lambda c: c.skills.create(files=[("SKILL.md", b"secret")]),
}
GOOGLE = {
    "cache": lambda c: c.caches.create(model="m", config={"contents": "secret"}),
    "upload": lambda c: c.files.upload(**text()),
    "search store": lambda c: c.file_search_stores.create(),
    "import": lambda c: c.file_search_stores.import_file(**STORE, file_name="files/f"),
    "store's upload": lambda c: c.file_search_stores.upload_to_file_search_store(**STORE, **text()),
    "batch": lambda c: c.batches.create(model="m", src="files/f"),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", OPENAI | GOOGLE)
def test_it_is_created_once(lab, server, name, is_async):
    client, sent = (openai_client if name in OPENAI else google_client), []

    async def create():
        made = await result_of((OPENAI | GOOGLE)[name](client(server, is_async)))
        sent.append(len(server.requests))
        return made.model_dump(exclude={"sdk_http_response"}, warnings=False)

    live, replayed = twice(lab, create)
    assert (replayed, sent[1]) == (live, sent[0])
    assert "id" in repr(live) and "secret" not in repr(lab.spans())


def test_the_calls_that_name_it_are_not_paid_again_after_a_kill(lab, server, tmp_path):
    @step
    def main():
        openai, google = openai_client(server), google_client(server)
        (path := tmp_path / f"{lab.doomed}.txt").write_text("Under another name each time.")
        file = google.files.upload(file=path)
        cache = google.caches.create(model="m", config={"contents": file.uri})
        reply = openai.responses.create(
            model="m", input=cache.name, conversation=openai.conversations.create().id
        )
        lab.die()
        return reply.id

    lab.kill(main)
    assert (lab.run(main), len(server.requests), lab.findings()) == ("id4", 4, [])


@pytest.mark.parametrize(
    ("name", "answer", "is_made_again"),
    [
        ("store", (404, {}), True),
        ("store", (200, {"status": "expired"}), True),
        ("store", (403, {}), False),
        ("cache", (403, {}), True),
        ("upload", (403, {}), True),
        ("upload", (409, {}), False),
    ],
)
def test_what_is_gone_is_made_again(lab, server, name, answer, is_made_again):
    client = (openai_client if name in OPENAI else google_client)(server)
    server.gone["id1"] = answer
    live, again = twice(lab, lambda: (OPENAI | GOOGLE)[name](client).name)
    assert (live != again, len(server.requests)) == (is_made_again, 1 + is_made_again)


def test_a_conversation_that_is_gone_does_not_take_the_next_ones_place(lab, server):
    client, server.gone["id1"] = openai_client(server), (404, {})
    made = twice(lab, lambda: [client.conversations.create().id for _ in range(2)])
    assert made == [["id1", "id2"], ["id3", "id2"]]


def test_items_are_not_added_again_while_one_remains(lab, server):
    client, server.gone["id1-0"] = openai_client(server), (404, {})
    twice(lab, lambda: client.conversations.items.create("c", items=[ITEM, ITEM]))
    assert len(server.requests) == 1


def test_another_file_is_another_upload_to_google(lab, server):
    client, contents = google_client(server), iter([b"one", b"two"])
    assert twice(lab, lambda: client.files.upload(**text(next(contents))).uri) == ["id1", "id2"]
    assert [content for _, content in server.requests] == [b"one", b"two"]


@pytest.mark.parametrize("way", ["router", "functions"])
def test_litellms_file_batch_and_store_are_created_once(lab, server, way, monkeypatch):
    import litellm

    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    reach = {"api_base": f"{server.url}/v1", "api_key": "unused"}
    line = json.dumps({"custom_id": "1", "body": {"model": "group"}}).encode()

    async def create():
        if way == "router":
            listed = [{"model_name": "group", "litellm_params": reach | {"model": "openai/m"}}]
            router, given = durable(litellm.Router(model_list=listed)), {"model": "group"}
            calls = router.acreate_file, router.acreate_batch, router.avector_store_create
        else:
            plain = litellm.acreate_file, litellm.acreate_batch, litellm.vector_stores.acreate
            calls, given = [durable(each) for each in plain], reach
        file = await calls[0](file=("a.jsonl", line), purpose="batch", **given)
        asked = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
        batch = await calls[1](input_file_id=file.id, **asked, **given)
        store = await calls[2](name="s", custom_llm_provider="openai", **given)
        return file.id, batch.id, store["id"]

    live, replayed = twice(lab, create)
    assert (replayed, len(server.requests)) == (live, 3)
