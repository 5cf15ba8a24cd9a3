"""The package as a user gets it: built, and installed with no extra, away from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.support.pins import PINS

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd, status=0):
    done = subprocess.run(arguments, cwd=cwd, env=os.environ | PINS, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, cwd=folder)
        (source,) = folder.glob("*.whl")
    venv.create(folder / "env", with_pip=True)
    run(folder / "env/bin/python", "-m", "pip", "install", "--quiet", source, cwd=folder)
    return folder / "env/bin"


def test_the_demos_the_stack_and_the_report_work(installed, tmp_path):
    program = installed / "noetic-otel"

    assert "SIGKILL" in run(program, "demo", cwd=tmp_path)
    run(program, "report", "demo-1", "-o", "run.html", cwd=tmp_path)
    assert "SIGKILL" in run(program, "demo", "--agent", cwd=tmp_path)
    run(program, "stack", "init", "stack", cwd=tmp_path)

    assert "build_index" in (tmp_path / "run.html").read_text()
    assert len(list((tmp_path / "stack/dashboards").rglob("*.json"))) == 5
    assert list(installed.parent.rglob("noetic_otel/py.typed"))


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("ui", "from noetic_otel._cli import main; main(['ui', '--otlp'])"),
        ("postgres", "import noetic_otel as n; n.Runtime('postgresql://127.0.0.1:1/none')"),
        ("openai", "from noetic_otel.models import OpenAIModel; OpenAIModel('m', api_key='k')"),
        (
            "anthropic",
            "from noetic_otel.models import AnthropicModel; AnthropicModel('m', api_key='k')",
        ),
    ],
)
def test_a_missing_extra_names_its_install_command(installed, tmp_path, extra, use):
    said = run(installed / "python", "-c", use, cwd=tmp_path, status=2 if extra == "ui" else 1)
    assert f"pip install 'noetic-otel[{extra}]'" in said


def test_the_command_that_make_demo_prints_opens_the_viewer(tmp_path):
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        if not name.startswith(("tests/", "docs/")):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    made = subprocess.run(
        ["make", "demo", f"PYTHON={sys.executable}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert made.returncode == 0, made.stdout + made.stderr
    printed = [line for line in made.stdout.splitlines() if not line.startswith("make")][-1]

    os.mkfifo(opened := tmp_path / "opened")
    (browser := tmp_path / "xdg-open").write_text(f'#!/bin/sh\nprintf %s "$1" > "{opened}"\n')
    browser.chmod(0o700)
    # Its usual port may be taken on a machine that others use.
    command = [*shlex.split(printed), "--port", "0"]
    environment = os.environ | {"BROWSER": str(browser), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as ui:
        try:
            address = opened.read_text()
            assert address.startswith("http://127.0.0.1:")
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            with get(address) as page, get(urllib.parse.urljoin(address, "api/runs")) as runs:
                assert page.headers.get_content_type() == "text/html"
                assert b"demo-1" in runs.read()
        finally:
            ui.terminate()
