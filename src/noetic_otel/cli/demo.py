"""``demo``."""

from __future__ import annotations

import itertools
import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from noetic_otel.cli import terminal, words
from noetic_otel.cli.options import StoreOption
from noetic_otel.errors import UsageError


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(help="Text files to index. The default is Python's own asyncio package."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Run a real job, kill it with SIGKILL, resume it, and show what the trace says."""
    from noetic_otel.cli.demos import indexing
    from noetic_otel.cli.demos.victim import run_and_kill

    if folder is None:
        import asyncio

        folder, shown = Path(asyncio.__file__).parent, "Python's asyncio package"
    else:
        shown = str(folder)
    if next(indexing.text_files(folder), None) is None:
        problem = "holds no text file" if folder.is_dir() else "is not a folder"
        raise UsageError("DEMO_FOLDER", f"{shown} {problem}.", "Give a folder with text files.")
    run_id = _free_run_id(store)
    arguments = (store or "", run_id, str(folder.resolve()))

    _heading(f"1. Indexing {shown} in a child process, as run {run_id}")
    killed = run_and_kill(indexing.__name__, arguments)
    terminal.say(f"   Process {killed} was killed with SIGKILL in the third pass of its loop.")
    _heading("2. Resuming it: the same call, with the same run id")
    report = indexing.main(*arguments)
    sizes = (report.files, "file"), (report.lines, "line"), (report.words, "distinct word")
    terminal.say("   ", ", ".join(words.many(*size) for size in sizes), ".")
    terminal.say(f"   Most central: {', '.join(report.central)}.")
    _tell(store, run_id)


def _free_run_id(location: str | None) -> str:
    from noetic_otel.store import open_store

    with closing(open_store(location)) as store:
        if store.location == ":memory:":
            raise UsageError(
                "DEMO_STORE", "A store in memory would die with the kill.", "Give a file instead."
            )
        names = (f"demo-{number}" for number in itertools.count(1))
        return next(name for name in names if store.get_run(name) is None)


def _tell(store: str | None, run_id: str) -> None:
    from noetic_otel.cli.audit import print_audit
    from noetic_otel.cli.show import print_run
    from noetic_otel.cli.source import Source
    from noetic_otel.rebuild import audit_run

    with Source(store) as source:
        run = source.run(run_id)
        remote = source.open_store().remote
    # A database's URL may hold a password.
    where = "" if store is None else f" --store {'URL' if remote else shlex.quote(store)}"
    _heading(f"3. noetic-otel show {run_id}{where}")
    print_run(run)
    _heading(f"4. noetic-otel audit {run_id}{where}")
    print_audit(run, audit_run(run))
    _heading("Try next")
    suggestions = (
        (f"ledger {run_id} --at attempt:1{where}", "the ledger as the kill left it"),
        (f"export {run_id} -o run.jsonl{where}", "the trace as an OTLP file"),
        ("audit --from run.jsonl", "the same audit, from that file alone"),
        (f"report {run_id} -o run.html{where}", "the run as a page"),
    )
    width = max(len(command) for command, _ in suggestions)
    for command, purpose in suggestions:
        terminal.say(f"   noetic-otel {command:{width}}  ", (f"# {purpose}", "dim"))


def _heading(text: str) -> None:
    terminal.say_lines([(), [(text, "bold cyan")]])
