"""One store of runs in flight, one deploy, and what a rehearsal says of each run."""

import http.server
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

from noetic_otel import Runtime, UsageError, rehearse, step
from noetic_otel.testing import assert_replays
from tests.rehearsal.deploys import ROOT, Deploy, fates

PROGRAM = '''
import ctypes, socket, subprocess, time, urllib.request
from noetic_otel.agent import Agent, tool
from noetic_otel.models import Reply, ScriptedModel

def runtime():
    return Runtime("store.db")

@step
def price(item, currency="EUR"):
    note("price")
    current_run().record_usage("m", input_tokens=100, output_tokens=10, cost_usd=0.25)
    return 40

@step
def edited(item):
    note("edited")
    current_run().record_usage("m", input_tokens=100, output_tokens=10, cost_usd=0.5)
    return «1→2»

@step
async def fetch(page):
    note("fetch")
    await asyncio.sleep(0.2 if page == 0 else 0)
    die(page == 0)
    return page

@step(idempotent=False)
def charge(order, amount):
    note("charge")
    die(order == "cut")
    return "paid"

@step(idempotent=False, needs_approval=True)
def refund(order, amount):
    note("refund")

@step
def last():
    note("last")
    die()

@step(subprocess=True)
def isolated():
    price("a")
    last()

@step
def unchanged():
    charge("A", price("a"))
    last()

@step
def rewritten():
    price("a")
    edited("a")
    price("b")
    last()

@step
def other_argument(item):
    price(«item→item.upper()», "EUR")
    last()

@step
def other_amount():
    charge("A", price("a") + «0→5»)
    last()

@step
def cut_in_payment():
    charge("cut", 1)

@step
def inserted():
    «pass→edited("new")»
    price("a")
    last()

@step
def part():
    price("a")
    «edited("a")→pass»
    die()

@step
def removed():
    part()
    last()

@step
def awaits_approval():
    refund("A", price("a"))

@step
def approval_lost():
    refund("A", price("a") - «0→1»)

@step
def approved():
    refund("B", price("a"))

@step
async def concurrent():
    await asyncio.gather(*(fetch(page) for page in range(4)))

@step
def «root_renamed→another_name»():
    last()

@step
def root_gains(«→required»):
    last()

@step
def evicted():
    [price(item) for item in "abc"]
    last()

@step
def calls_out(url):
    price("a")
    try:
        «pass→urllib.request.urlopen(url)»
    except OSError:
        pass
    last()

@step
def calls_out_from_c(port):
    price("a")
    plain, address = socket.socket(), b"\\2\\0" + port.to_bytes(2) + bytes([127, 0, 0, 1, *[0] * 8])
    if «False→ctypes.CDLL(None).connect(plain.fileno(), address, 16) != 0»:
        raise ConnectionError
    last()

@step
def starts_a_program():
    price("a")
    «pass→subprocess.run(["touch", "touched"])»
    last()

@step
def starts_a_run():
    price("a")
    «pass→runtime().run_sync(charge, "inner", 1)»
    last()

@step
def raises():
    price("a")
    «pass→{}["missing"]»
    last()

@step
def fails_as_before():
    price("a")
    raise ConnectionError

@step
def exits():
    price("a")
    «pass→os._exit(3)»
    last()

@step
def done_hangs():
    «pass→time.sleep(600)»
    price("b")

webhook = channel("webhook", mode="queue", external=True)

@step
async def waits():
    price("a")
    die()
    await webhook.recv()

@tool(idempotent=True)
def stock(item: str) -> int:
    """How many there are."""
    note("stock")
    die(item == "cut")
    return 40

def script(item):
    return ScriptedModel([Reply(calls=[("stock", {"item": item})]), "We have 40."])

clerk = Agent("clerk", script("bolts"), instructions="«Be brief.→Be kind.»", tools=[stock])
busy = Agent("busy", script("cut"), instructions="«Be brief.→Be kind.»", tools=[stock])

@step
async def after_agent():
    await clerk("Any bolts?")
    last()

@step
def subtotal(items):
    return sum(price(item) for item in items) + «0→1»

@step
def done_differs():
    return subtotal(["a", "b"])

@step
def done_same():
    # «→Only a leaf is edited.»
    return charge("A", price("a") + edited("a"))

@step
def done_other_call():
    return price("«a→b»")

@step
async def done_agent():
    return (await clerk("Any bolts?")).text
'''

PLAIN = """unchanged rewritten other_amount cut_in_payment inserted removed awaits_approval isolated
approval_lost approved concurrent root_renamed root_gains starts_a_program starts_a_run raises exits
fails_as_before waits after_agent done_differs done_same done_other_call done_agent""".split()  # noqa: SIM905
COMPLETED = [name for name in PLAIN if name.startswith("done_")]


class Counting(http.server.ThreadingHTTPServer):
    connections = 0

    def verify_request(self, request, client_address):
        self.connections += 1
        return False


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    deploy = Deploy(tmp_path_factory.mktemp("deploy"), PROGRAM)
    with Counting(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as deploy.server:
        threading.Thread(target=deploy.server.serve_forever, daemon=True).start()
        port = deploy.server.server_port
        runs = {name: (name, [], {}) for name in PLAIN} | {
            "other_argument": ("other_argument", ["bolt"], {"capture_values": True}),
            "evicted": ("evicted", [], {"max_entries": 2}),
            "calls_out": ("calls_out", [f"http://127.0.0.1:{port}/"], {}),
            "calls_out_from_c": ("calls_out_from_c", [port], {}),
            "done_hangs": ("done_hangs", [], {}),
            "busy": ("busy", ["Any bolts?"], {}),
        }
        deploy.run(runs, doomed=True)
        with Runtime(deploy.store) as runtime:
            runtime.approve(runtime.pending("approved")[0].id)
        deploy.check_out(2)
        deploy.before = deploy.notes, deploy.stored_bytes()
        deploy.reports = deploy.rehearse("--store", "store.db")
        deploy.completed = deploy.rehearse("--store", "store.db", *COMPLETED)
        deploy.after = deploy.notes, deploy.stored_bytes()
        yield deploy
        deploy.server.shutdown()


@pytest.mark.slow
def test_each_run_gets_its_verdict_and_nothing_is_done(deploy):
    found = {run_id: (r["verdict"], r["cause"]) for run_id, r in deploy.reports.items()}
    replaying = "unchanged awaits_approval approved concurrent fails_as_before waits busy isolated"
    assert found == dict.fromkeys(replaying.split(), ("replays", None)) | {
        "rewritten": ("repeats", "code_changed"),
        "other_argument": ("repeats", "input_changed"),
        "evicted": ("repeats", "evicted"),
        "removed": ("repeats", "unclaimed"),
        "after_agent": ("repeats", "code_changed"),
        "other_amount": ("pauses", "unmatched"),
        "cut_in_payment": ("pauses", "interrupted"),
        "approval_lost": ("pauses", "approval"),
        "root_renamed": ("refused", "UNKNOWN_STEP"),
        "root_gains": ("refused", "RUN_ARGUMENTS_CHANGED"),
        "inserted": ("unknown", "new_work"),
        "calls_out": ("unknown", "blocked"),
        "calls_out_from_c": ("unknown", "blocked"),
        "starts_a_program": ("unknown", "blocked"),
        "starts_a_run": ("unknown", "blocked"),
        "raises": ("unknown", "raised"),
        "exits": ("unknown", "crashed"),
    }
    assert deploy.after == deploy.before
    assert deploy.server.connections == 0
    assert not (deploy.folder / "touched").exists()

    rewritten = deploy.reports["rewritten"]
    assert [(step["path"], step["fate"]) for step in rewritten["steps"]] == [
        ("/rewritten#0", "entered"),
        ("/rewritten#0/price#0", "replayed"),
        ("/rewritten#0/edited#0", "repeated"),
        ("/rewritten#0/price#1", "unreached"),
    ]
    assert (rewritten["cost"]["cost_usd"], rewritten["at_risk"]["cost_usd"]) == (0.5, 0.25)
    assert len(fates(deploy.reports["concurrent"], "replayed")) == 3

    def differences(report):
        steps = report["steps"]
        return [tuple(each.values()) for step in steps for each in step["differences"]]

    assert differences(deploy.reports["other_argument"]) == [("item", '"bolt"', '"BOLT"')]
    assert differences(deploy.reports["other_amount"]) == [("amount", "40", "45")]
    assert differences(deploy.reports["approval_lost"]) == [("amount", "40", "39")]
    assert deploy.reports["after_agent"]["path"].startswith("/chat#key:")
    assert deploy.reports["after_agent"]["cost"]["input_tokens"] > 0

    found = {run_id: (r["verdict"], r["path"]) for run_id, r in deploy.completed.items()}
    assert found.pop("done_agent")[1].startswith("/chat#key:")
    assert found == {
        "done_same": ("replays", None),
        "done_differs": ("repeats", "/done_differs#0/subtotal#0"),
        "done_other_call": ("repeats", "/done_other_call#0/price#1"),
    }
    assert differences(deploy.completed["done_differs"])[-1] == ("result", "80", "81")

    hung = deploy.rehearse("done_hangs", "--store", "store.db", "--patience", "0.2")
    assert hung["done_hangs"]["cause"] == "timeout"
    check_summary(deploy)
    check_trace(deploy)
    check_fixture(deploy)


def check_summary(deploy):
    done = deploy.command("rehearse", "rewritten", "other_argument", "unchanged", *IN_STORE)
    assert done.returncode == 1
    assert "repeats: 1 run (code_changed at edited)" in done.stdout
    assert 'item was "bolt" and is now "BOLT"' in done.stdout
    assert "3 runs rehearsed: 2 repeats, 1 replays." in done.stdout and "$0.75" in done.stdout


IN_STORE = "--step", "app", "--store", "store.db"


def check_trace(deploy):
    for run_id in ("other_argument", "unchanged"):
        deploy.command("export", run_id, "--store", "store.db", "-o", f"{run_id}.jsonl")
    traced = deploy.rehearse("--from", "other_argument.jsonl", "--from", "unchanged.jsonl")
    assert traced["other_argument"] == deploy.reports["other_argument"]
    assert (traced["unchanged"]["verdict"], traced["unchanged"]["cause"]) == (
        "unknown",
        "NO_VALUES",
    )


def check_fixture(deploy):
    app, fixture = deploy.folder / "app.py", deploy.folder / "runs" / "total.json"
    deploy.check_out(1)
    done = deploy.command("rehearse", "done_differs", *IN_STORE, "--save", str(fixture))
    assert done.returncode == 0 and "holds content" in done.stderr
    assert '"key":null,"seals"' in fixture.read_text()

    assert assert_replays(fixture, f"{app}:done_differs").verdict == "replays"
    deploy.check_out(2)
    with pytest.raises(AssertionError, match=r"subtotal#0 gives another .*\nresult was 80 and is"):
        assert_replays(fixture, f"{app}:done_differs")


@step
def double(number):
    return 2 * number


@step
def quadruple(number):
    return double(double(number))


def test_a_store_of_the_release_that_is_still_live_is_not_migrated(tmp_path):
    store = shutil.copy(ROOT / "tests/compat/samples/0.1.0/store.db", tmp_path)
    reports = rehearse(step=f"{__file__}:quadruple", store=store)
    assert reports and {report.cause for report in reports} == {"UNKNOWN_STEP"}
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT version FROM noetic_meta").fetchall() == [(1,)]


def test_what_cannot_be_rehearsed_is_refused_with_its_reason(tmp_path):
    @step
    def local():
        pass

    with pytest.raises(UsageError, match="top level of a module"):
        rehearse(step=local, store=tmp_path / "none.db")
    (tmp_path / "fixture.json").write_text("{}")
    with pytest.raises(UsageError, match="cannot be read as a fixture"):
        assert_replays(tmp_path / "fixture.json", "app:main")


@step
def fails_after(number):
    quadruple(number)
    raise ConnectionError


@pytest.mark.slow
def test_many_runs_are_shared_among_processes_and_reported_in_order(tmp_path):
    run_ids = [f"run-{number}" for number in range(200)]
    with Runtime(tmp_path / "store.db") as runtime:
        for number, run_id in enumerate(run_ids):
            with pytest.raises(ConnectionError):
                runtime.run_sync(fails_after, number, run_id=run_id)
    reports = rehearse(step=f"{__file__}:fails_after", store=tmp_path / "store.db")
    assert [(each.run_id, each.verdict) for each in reports] == [(i, "replays") for i in run_ids]
