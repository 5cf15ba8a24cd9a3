import os
import shutil
import socket
import sys

import pytest

from tests.support.command import command
from tests.support.processes import wait_until
from tests.support.traces import attempt, span, stored_spans, write_trace
from tests.viewer import jobs
from tests.viewer.harness import viewer

TOKEN = "correct-horse-battery"


def test_the_list_agrees_with_the_runs_command(served, store):
    listed = {run["run_id"]: run for run in served.listed()["runs"]}
    shared = "name", "status", "attempts", "spans", "session_id", "complete", "drops", "findings"
    for run in command("runs", "--store", store, "--json").json:
        assert all(listed[run["run_id"]][name] == run[name] for name in shared)
        assert listed[run["run_id"]]["cost"] == run["usage"].get("cost_usd")


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ({"q": "IMPORT rows"}, ["import-2", "import-1"]),
        ({"q": "ticket-88"}, ["turn-2", "turn-1"]),
        ({"q": "import", "status": "failed"}, ["import-2"]),
        ({"q": "import", "limit": 1}, ["import-2"]),
        ({"findings": 1}, ["demo-1", "batch-1"]),
        ({"drops": 1, "resumed": 1, "q": "batch"}, ["batch-1"]),
        ({"q": "import", "incomplete": 1}, []),
        ({"q": "import", "limit": 1, "page": 2}, ["import-1"]),
        ({"workflow": "import"}, []),
        ({"workflow": "import_rows", "sort": "spans"}, ["import-2", "import-1"]),
        ({"session": "ticket-88", "sort": "started", "range": "24h"}, ["turn-1", "turn-2"]),
        ({"q": "import", "until": "2001-01-01T00:00:00Z"}, []),
        ({"q": "'; -- % ? $9 \0"}, []),
    ],
)
def test_search_and_filters(served, search, found):
    assert served.run_ids(**search) == found


def test_the_audit_and_the_diff_are_the_commands(served, store):
    audit = command("audit", "demo-1", "--store", store, "--json").json
    assert served.api("run", run="demo-1")["audit"] == audit
    diff = command("diff", "import-1", "import-2", "--store", store, "--json").json
    assert served.api("diff", other="import-1", run="import-2").items() >= diff.items()
    why = command("why", "import-2", "--store", store, "--json").json
    assert served.api("why", run="import-2")["next"] == why["next"]


def test_a_run_that_has_not_changed_is_not_sent_again(served):
    version = served.api("run", run="demo-1")["version"]
    assert served.request("api/run?run=demo-1&version=" + version.replace(" ", "+")).status == 204


@pytest.mark.parametrize(
    ("path", "status", "code"),
    [
        ("api/run?run=nobody", 404, "UNKNOWN_RUN"),
        ("api/run", 400, "BAD_QUERY"),
        ("api/span?run=demo-1&span=00", 404, "UNKNOWN_SPAN"),
        ("api/exposure?run=demo-1&moment=soon", 400, "BAD_QUERY"),
        ("api/diff?run=demo-1&attempt_a=9", 404, "UNKNOWN_ATTEMPT"),
        ("api/runs?sort=1;", 400, "BAD_QUERY"),
    ],
)
def test_a_bad_question_gets_its_cause(served, path, status, code):
    reply = served.request(path)
    assert (reply.status, reply.json["code"]) == (status, code)


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_nothing_changes_a_run(served, method):
    assert served.request("api/run?run=demo-1", b"", method=method).status == 405


@pytest.mark.parametrize("path", ["", "api/runs", "nowhere"])
def test_every_reply_has_the_policy(served, path):
    headers = served.request(path).headers
    policy = headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9", 200),
        ("LOCALHOST.", 200),
        ("[::1]:9", 200),
        ("other.example", 421),
        ("localhost.other.example", 421),
        ("127.0.0.1.other.example", 421),
        ("other.example@localhost", 421),
        ("[", 421),
    ],
)
def test_the_host_header_is_checked(served, host, status):
    assert served.request("api/runs?q=none", headers={"Host": host}).status == status


def test_another_sites_page_cannot_send_spans(served):
    headers = {"Content-Type": "application/json", "Origin": "https://other.example"}
    assert served.request("v1/traces", b"{}", headers).status == 403


def test_a_token_guards_all_but_the_empty_page(tmp_path):
    with viewer(tmp_path, "--otlp", "--token", TOKEN, "--allow-host", "traces.example") as running:

        def statuses(**headers):
            headers |= {"Content-Type": "application/json", "Host": "traces.example"}
            asked = [("", None), ("api/runs", None), ("v1/traces", b"{}")]
            return [running.request(path, body, headers).status for path, body in asked]

        assert statuses() == [200, 401, 401]
        assert statuses(Authorization="Bearer wrong-é") == [200, 401, 401]
        assert statuses(Authorization=f"Bearer {TOKEN}") == [200, 200, 200]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--host", "0.0.0.0"], "TOKEN_REQUIRED"),
        (["--allow-host", "traces.example"], "TOKEN_REQUIRED"),
        (["--token", "short"], "BAD_TOKEN"),
        (["--received", "spans"], "NOT_RECEIVING"),
        (["--store", "misspelt.db"], "STORE_NOT_FOUND"),
        (["--from", "absent.jsonl"], "NO_SUCH_SOURCE"),
        (["--otlp", "--received", "file/spans"], "CANNOT_KEEP_SPANS"),
    ],
)
def test_bad_options_are_refused_before_it_serves(tmp_path, monkeypatch, arguments, code):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NOETIC_UI_TOKEN", raising=False)
    (tmp_path / "file").touch()
    result = command("ui", "--port", "0", *arguments)
    assert result.status == 2 and code in result.err
    assert os.listdir(tmp_path) == ["file"]


def test_a_port_in_use_is_named(store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("ui", "--store", store, "--port", taken.getsockname()[1])
    assert result.status == 2 and "in use" in result.err


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "noetic_otel._viewer.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = command("ui", "--port", "0")
    assert result.status == 2 and "MISSING_EXTRA" in result.err


@pytest.mark.slow
def test_the_default_store_is_awaited_and_a_kill_in_it_is_noticed(tmp_path):
    with viewer(tmp_path) as running:
        assert running.run_ids() == [] and os.listdir(tmp_path) == []
        assert running.request("v1/traces", b"{}").status == 404
        store = tmp_path / ".noetic" / "store.db"
        attempt(store, jobs.item, 1, run_id="a/b?c=#..")
        assert running.api("run", run="a/b?c=#..")["summary"]["status"] == "completed"
        attempt(store, jobs.batch, 2, kill=True)
        wait_until(lambda: running.run_ids(status="interrupted") == ["job"])
        assert running.api("run", run="job")["summary"]["complete"] is True

        shutil.rmtree(store.parent)
        attempt(store, jobs.item, 1, run_id="afresh")
        assert running.run_ids() == ["afresh"]


def test_files_are_read_again_when_they_change(tmp_path, store):
    with viewer(tmp_path, "--from", ".") as running:
        assert running.run_ids() == []
        write_trace(tmp_path / "a.jsonl", stored_spans(store, "import-1"))
        wait_until(lambda: running.run_ids() == ["import-1"])
        write_trace(tmp_path / "b.jsonl", [span(1)])
        wait_until(lambda: len(running.run_ids()) == 2)

        # What was read stays on show, with a warning, if the source goes bad.
        (tmp_path / "b.jsonl").write_text('{"resourceSpans": 1}\n{"resourceSpans": 1}\n')
        wait_until(lambda: running.listed()["warnings"])
        assert "import-1" in running.run_ids()
