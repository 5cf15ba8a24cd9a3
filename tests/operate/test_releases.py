"""A plain ``resume`` loads the code that last ran the run, when each release has its folder."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

APP = """
import os, signal, sys
from pathlib import Path
from noetic_otel import Runtime, conditional, step
from noetic_otel.agent import tool
from noetic_otel.workflow import Registry, workflow

def release():
    if os.environ["DOOMED"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return Path(__file__).parent.name

@step
def main(input=None) -> str:
    return release()

@tool(idempotent=True)
def which() -> str:
    "Names the release."
    return release()

flow, registry = conditional("flow", lambda _: main), Registry(tools=[which])

if __name__ == "__main__":
    runtime = Runtime()
    eval(sys.argv[1])
"""
DOCUMENT = {"version": 1, "root": {"kind": "invoke_tool", "id": "ask", "tool_name": "which"}}
COMMAND = "-m noetic_otel "


@pytest.fixture
def python(tmp_path):
    for release in ("v1", "v2"):
        (tmp_path / release).mkdir()
        (tmp_path / release / "app.py").write_text(APP)
        (tmp_path / release / "doc.json").write_text(json.dumps(DOCUMENT))

    def python(folder, line, doomed=False):
        settings = {"NOETIC_STORE": str(tmp_path / "store.db"), "DOOMED": "1" * doomed}
        done = subprocess.run(
            [sys.executable, *line.split()],
            cwd=tmp_path / folder, env=os.environ | settings, capture_output=True, text=True,
        )  # fmt: skip
        assert done.returncode == (-9 if doomed else 0), done.stderr
        return done.stdout.strip()

    return python


@pytest.mark.parametrize(
    ("root", "attempt"),
    [
        ("app:main", COMMAND + "resume r --step app.py:main"),
        ("app:main", "app.py runtime.run_sync(main,'x',run_id='r')"),
        ("app:flow", COMMAND + "worker app --until-idle"),
        ("app:flow", "app.py runtime.resume_sync('r',flow)"),
        ("doc.json --registry app.py", COMMAND + "resume r --step doc.json"),
    ],
)
def test_a_run_remembers_the_release_that_last_ran_it(python, root, attempt):
    python("v1", f"{COMMAND}submit {root} x --run-id r")
    python("v2", attempt, doomed=True)
    assert python("v1", COMMAND + "resume r") == '"v2"'


def test_a_document_keeps_its_registry_when_python_runs_the_same_file(python):
    python("v1", f"{COMMAND}submit doc.json --registry app.py x --run-id r")
    attempt = "app.py runtime.resume_sync('r',workflow(Path('doc.json'),registry,id='doc'))"
    python("v1", attempt, doomed=True)
    assert python("v2", COMMAND + "resume r") == '"v1"'
