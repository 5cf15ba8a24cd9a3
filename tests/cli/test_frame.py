"""What every command shares: help, errors, pipes and safe output."""

import os
import re
import subprocess
import sys

import pytest

from noetic_otel._cli import COMMANDS, words
from scripts.reference import commands, spellings
from tests.support.command import command
from tests.support.traces import span, write_trace

PROGRAM = [sys.executable, "-m", "noetic_otel"]
HOSTILE = "\x1b[2J\x9b31m\r\n\u202e[bold]é"


def test_version_and_help():
    assert re.fullmatch(r"noetic-otel \d+\.\d+\S*\n", command("--version").out)
    listed = command("--help").out
    assert all(name in listed for name in COMMANDS)


def test_every_help_fits_80_columns_and_cuts_nothing_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name, found in commands():
        shown = command(*name.split()[1:], "--help")
        assert shown.status == 0
        assert max(map(len, shown.out.splitlines())) <= 80, name
        assert not re.search(r"<\w+|\[\[|\{[A-Z]|\*\*|\.{4}", shown.out), name
        unwrapped = "".join(shown.out.split())
        for parameter in (it for it in found.params if not it.hidden):
            assert parameter.help, (name, parameter.name)
            for text in (parameter.help, *spellings(parameter)):
                assert "".join(text.split()).rstrip(".") in unwrapped, (name, text)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("runs", "--store", "absent.db"), "STORE_NOT_FOUND"),
        (("runs", "--store", "trace.jsonl"), "NOT_A_STORE"),
        (("runs", "--store", "a", "--from", "b"), "TWO_SOURCES"),
        (("runs", "--since", "last week"), "BAD_TIME"),
        (("runs", "--status", "done"), "BAD_STATUS"),
        (("runs", "--timeout", "0"), "BAD_TIMEOUT"),
        (("runs", "--header", "Bearer secret"), "BAD_HEADER"),
        (("show", "absent", "--from", "trace.jsonl"), "UNKNOWN_RUN"),
        (("show", "--from", "trace.jsonl"), "RUN_REQUIRED"),
        (("ledger", "--stored", "--from", "trace.jsonl"), "STORED_NEEDS_STORE"),
        (("ledger", "--at", "soon"), "BAD_MOMENT"),
        (("check", "--max-cost", "nan"), "BAD_BUDGET"),
        (("export", "--all", "--from", "trace.jsonl", "-o", "no/folder"), "CANNOT_WRITE"),
    ],
)
def test_bad_input_gets_a_cause_and_a_next_step(arguments, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_trace("trace.jsonl", [span(1), span(1, trace="cd" * 16)])
    result = command(*arguments)
    cause, next_step = result.err.splitlines()
    assert (result.status, result.out) == (2, "")
    assert cause.startswith("error: ")
    assert code in cause
    assert next_step
    assert "secret" not in result.err
    assert os.listdir() == ["trace.jsonl"]


@pytest.mark.parametrize("name", ["runs", "show", "audit"])
@pytest.mark.parametrize("colour", ["", "1"])
def test_a_traces_text_cannot_drive_the_terminal(name, colour, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", colour)
    trace = write_trace(tmp_path / "t", [span(1, None, HOSTILE, status=2, status_message=HOSTILE)])
    out = command(name, "--from", trace).out
    assert r"\x1b[2J\x9b31m\r\n\u202e[bold]é" in out
    assert re.sub(r"\x1b\[[\d;]+m|\n", "", out).isprintable()


def test_json_escapes_such_text_and_keeps_it(tmp_path):
    trace = write_trace(tmp_path / "t", [span(1, None, HOSTILE)])
    result = command("show", "--from", trace, "--json")
    assert result.out.replace("\n", "").isprintable()
    assert result.json["name"] == HOSTILE


def test_output_is_utf8_whatever_the_locale(tmp_path):
    trace = write_trace(tmp_path / "t", [span(1, None, "é😀"), span(2, 1)])
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    out = subprocess.check_output([*PROGRAM, "show", "--from", trace], env=environment)
    assert "└─ ✓ é😀" in out.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_json_names_a_file_whose_name_is_not_unicode(tmp_path):
    trace, output = write_trace(tmp_path / "t", [span(1)]), tmp_path / "caf\udce9"
    assert command("export", "--from", trace, "-o", output, "--json").json["to"].endswith("caf?")
    assert output.exists()


def test_a_closed_pipe_is_quiet_and_is_not_taken_for_findings(tmp_path):
    trace = write_trace(tmp_path / "t", [span(1)])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*PROGRAM, "audit", "--from", trace], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_shows_on_a_terminal_only():
    pty = pytest.importorskip("pty")
    script = (
        "from noetic_otel._cli.terminal import progress\n"
        "with progress('Reading', after=0) as advance: advance(1, 2)"
    )
    ours, theirs = pty.openpty()
    environment = {"PATH": os.defpath, "TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=environment, check=True)
    assert b"50%" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


def test_figures():
    seconds = (0, 0.0042, 0.25, 59.96, 3700, 90_000)
    assert [words.duration(figure) for figure in seconds] == [
        "<0.1 ms", "4.2 ms", "250 ms", "1 min 0 s", "1 h 1 min", "1 d 1 h",
    ]  # fmt: skip
    assert [words.money(usd) for usd in (0.02, 1234.5, 0.000123, 0)] == [
        "$0.02", "$1,234.50", "$0.000123", "$0.00",
    ]  # fmt: skip


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_output(tmp_path):
    trace = write_trace(tmp_path / "t", [span(1)])
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*PROGRAM, "show", "--from", trace], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert done.stderr.startswith(b"error: The output cannot be written")
