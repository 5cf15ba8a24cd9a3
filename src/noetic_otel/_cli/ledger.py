"""``ledger``."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from noetic_otel._cli import terminal, words
from noetic_otel._cli.options import JsonOption, RunArgument, parse_time
from noetic_otel._cli.source import Source, reads_runs
from noetic_otel._conventions.wording import many, tally
from noetic_otel._rebuild import At, Entry, Exposure, Gap, Ledger, Stats, exposure, rebuild_ledger
from noetic_otel._stored_runs import find_run
from noetic_otel._units import format_bytes
from noetic_otel.errors import UsageError

if TYPE_CHECKING:
    from noetic_otel._store.protocol import Store

_ROWS = 30


@reads_runs
def ledger(
    source: Source,
    run_id: RunArgument = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="MOMENT",
            help="`attempt:2`, `seq:40` (or `40`), a time, or `end`. Adds the exposure to --json.",
        ),
    ] = None,
    stored: Annotated[
        bool, typer.Option("--stored", help="Read the ledger's own rows, not the spans.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every entry.")] = False,
    json: JsonOption = False,
) -> None:
    """Rebuild the ledger from spans, and say what a resume would run again."""
    exposed, live = None, False
    if stored and (source.origins or at):
        raise UsageError(
            "STORED_NEEDS_STORE",
            "--stored reads a store's rows as they are now, so it takes neither --from nor --at.",
            "Leave out --stored to rebuild the ledger from spans.",
        )
    if stored:
        book = stored_ledger(source.open_store(), find_run(source.open_store(), run_id).run_id)
    else:
        moment = parse_moment(at or "end")
        run = source.run(run_id)
        book, live = rebuild_ledger(run, moment), run.live
        exposed = exposure(run, moment) if at or not json else None
    if json:
        terminal.say_json(as_json(book, exposed))
        return
    origin = "as stored" if stored else f"at {at}" if at else "from its spans"
    _print(book, origin, everything, live)
    if exposed is not None and book.through_attempt:
        _print_exposure(exposed, everything)
    terminal.say_lines(words.gap_lines(book.gaps, live))


def as_json(book: Ledger, exposed: Exposure | None) -> dict[str, Any]:
    return msgspec.structs.asdict(book) | ({} if exposed is None else {"exposure": exposed})


def stored_ledger(store: Store, run_id: str) -> Ledger:
    """The ledger from its own rows, in the shape that ``rebuild_ledger`` gives."""
    snapshot, row = store.snapshot(run_id), store.get_run(run_id)
    totals = snapshot.tally
    gaps = tuple(
        Gap("damaged", f"Entry {seq} ({path}) cannot be read. The next attempt will drop it.")
        for seq, path in snapshot.corrupt_entries
    )
    return Ledger(
        run_id,
        not gaps,
        row.attempt if row else 0,
        totals.recorded,
        snapshot.entries[0].seq if snapshot.entries else totals.recorded,
        tuple(
            Entry(entry.seq, entry.path, entry.step_id, entry.kind, entry.size, entry.output_digest)
            for entry in snapshot.entries
        ),
        Stats(
            totals.recorded, totals.dropped_oversize, totals.dropped_unserialisable, totals.evicted
        ),
        gaps,
    )


def parse_moment(text: str) -> At | None:
    if text == "end":
        return None
    if match := re.fullmatch(r"(?:(attempt|seq)[:= ])?(\d{1,18})", text):
        return At(attempt=int(match[2])) if match[1] == "attempt" else At(seq=int(match[2]))
    try:
        return At(time_ns=round(parse_time(re.sub("^time[:=]", "", text), "--at") * 1e6) * 1000)
    except UsageError:
        raise UsageError(
            "BAD_MOMENT",
            f"--at got {text!r}, which names no moment.",
            "Give attempt:2, seq:40, a time such as 2026-01-31T09:00:00Z or 5m, or end.",
        ) from None


def _print(book: Ledger, origin: str, everything: bool, live: bool) -> None:
    if not book.through_attempt and not book.next_seq:
        terminal.say((book.run_id, "bold"), " has no ledger here: no attempt of a durable run.")
        return
    terminal.say(
        (book.run_id, "bold"),
        f"  ledger {origin}, through attempt {book.through_attempt}",
        "" if book.complete else (", running", "blue") if live else (", incomplete", "yellow"),
    )
    rows: list[terminal.Line] = [
        [
            str(entry.seq),
            f"{entry.bytes:,}",
            entry.kind,
            (entry.output_digest[:12], "dim"),
            entry.path,
        ]
        for entry in book.entries
    ]
    if len(rows) > _ROWS + 1 and not everything:
        note = f"{len(rows) - _ROWS:,} more; --all lists them."
        rows[_ROWS // 2 : -_ROWS // 2] = [[("…", "dim"), "", "", "", (note, "dim")]]
    terminal.say()
    if rows:
        terminal.say_table([">SEQ", ">BYTES", "KIND", "OUTPUT", "PATH"], rows)
        terminal.say()
    stats, held = book.stats, sum(entry.bytes for entry in book.entries)
    terminal.say(
        f"{len(book.entries):,} held ({format_bytes(held)}) of {stats.recorded:,} recorded;"
        f" {stats.evicted:,} evicted, {stats.dropped_oversize:,} oversize,"
        f" {stats.dropped_unserialisable:,} unserialisable."
    )


def _print_exposure(exposed: Exposure, everything: bool) -> None:
    if not exposed.steps:
        terminal.say(("exposure: none", "green"), ". A resume would repeat no finished step.")
        return
    causes = Counter(step.cause for step in exposed.steps)
    terminal.say(
        ("exposure: ", "bold red"),
        f"a resume would repeat {many(len(exposed.steps), 'finished step')}",
        f" ({tally(causes)}):",
        f" {words.cost(exposed.cost)}.",
    )
    listed = exposed.steps if everything else exposed.steps[:10]
    terminal.say_lines(
        ["  ", step.path, (f"  {step.cause}, {words.cost(step.cost)}", "dim")] for step in listed
    )
    if len(listed) < len(exposed.steps):
        terminal.say((f"  … {len(exposed.steps) - len(listed):,} more; --all lists them.", "dim"))
