"""The tools. A class's fields are its arguments, and its docstring is what the agent is told."""

from __future__ import annotations

from contextlib import closing
from itertools import islice
from typing import Annotated, Any, ClassVar, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from noetic_otel._cli import diff, ledger, runs, show, sql, stats, why
from noetic_otel._cli.comparing import comparison
from noetic_otel._cli.filters import Filters
from noetic_otel._cli.mcp.pages import Rows
from noetic_otel._cli.options import parse_time
from noetic_otel._cli.source import Source
from noetic_otel._conventions import genai
from noetic_otel._conventions.wording import some
from noetic_otel._index import schema
from noetic_otel._index.content import without_content
from noetic_otel._index.totals import totals
from noetic_otel._rebuild import Node, Run, audit_run, exposure, rebuild_ledger
from noetic_otel._rebuild.failures import looks_like
from noetic_otel._rebuild.ledger import require_attempt
from noetic_otel._rebuild.refs import name_of
from noetic_otel._store.records import RunStatus
from noetic_otel._stored_values import StoredValues
from noetic_otel.errors import UsageError

QUERY_SECONDS = 20.0
"""Clients give up on a call after about a minute."""


def _says(description: str, **limits: Any) -> Meta:
    return Meta(description=description, **limits)


RunId = Annotated[str, _says("A run's id, as find_runs gives it, or a trace id.")]
_WHEN = "an age such as 90m or 7d, or an ISO 8601 time"


class Tool(Struct, kw_only=True, forbid_unknown_fields=True):
    has_content: ClassVar[bool] = False
    """Whether ``--content`` adds to its answer."""

    part: Annotated[
        str, _says("Only this part of the answer. A reply's `cut` names parts.", max_length=2000)
    ] = ""
    offset: Annotated[int, _says("To go on, that cut's `next_offset`.", ge=0, le=10**12)] = 0

    def answer(self, source: Source, content: bool) -> Any:
        """What the command prints with ``--json``."""
        raise NotImplementedError


class _Filtered(Tool, kw_only=True):
    status: Annotated[
        str | None,
        _says(
            f"One or more, joined by commas: {', '.join(get_args(RunStatus))}. An interrupted run's"
            " process was killed or shut down, and a parked run's died again and again."
        ),
    ] = None
    name: Annotated[str | None, _says("The workflow's name; * and ? are wildcards.")] = None
    session: Annotated[str | None, _says("A session's or conversation's id.")] = None
    label: Annotated[list[str] | None, _says("Labels that a run must have, as NAME=VALUE.")] = None
    since: Annotated[str | None, _says(f"Only runs active since then: {_WHEN}.")] = None
    until: Annotated[str | None, _says(f"Only runs that had started by then: {_WHEN}.")] = None

    def filters(self, source: Source) -> Filters:
        if self.since:
            source.since = parse_time(self.since, "--since")
        return Filters(
            status=[self.status.replace(" ", "")] if self.status else None,
            name=self.name or None,
            session=self.session or None,
            until=self.until or None,
            label=self.label or None,
        )


class FindRuns(_Filtered, kw_only=True):
    """List runs, the newest first, with id, workflow, status, time, tokens and cost. Start here
    when you have no run id, then call why. A completed run may still have had trouble, such as a
    tool that failed: to find those, query the table `troubles` with sql."""

    has_findings: Annotated[bool, _says("Only runs for which audit has findings.")] = False
    has_drops: Annotated[bool, _says("Only runs whose ledger refused or lost an entry.")] = False

    def answer(self, source: Source, content: bool) -> Rows:
        filters = self.filters(source)
        only = {"has_drops": self.has_drops, "has_findings": self.has_findings}

        def fetch(start: int, count: int) -> list[Any]:
            with closing(runs.find_runs(filters, source, start + count, **only)) as found:
                return list(islice(found, start, start + count))

        return Rows(fetch, 25)


class Why(Tool, kw_only=True):
    """Explain one run: why it failed, was killed, waits, or was slow or costly, and what went wrong
    in it even if it completed. Call this first for any question about one run. Read `lines`, the
    account in sentences. `stops` and `troubles` have the step, span id, error type, HTTP status and
    the user's source lines. `next` has shell commands to suggest to the user."""

    has_content = True
    run_id: RunId

    def answer(self, source: Source, content: bool) -> dict[str, Any]:
        found = why.explanation(source, _read(source, self.run_id, content), private=content)
        answer = why.as_json(found, source)
        return {"lines": answer["lines"]} | answer


class Step(Tool, kw_only=True):
    """Look at one step, model call, tool call or other span of a run: its failure, input and
    output, attributes, events, usage and direct children. Use it on a path or span id that why,
    audit, diff or sql gave. Leave out `step` to walk down from the top. It gives every match, the
    latest attempt's first."""

    has_content = True
    run_id: RunId
    step: Annotated[
        str, _says("A span id, a path such as /main#0/charge#1, a step's id, or a span's name.")
    ] = ""
    attempt: Annotated[int | None, _says("Only this attempt, from 1.")] = None

    def answer(self, source: Source, content: bool) -> Rows:
        run = _read(source, self.run_id, content)
        if self.attempt is not None:
            require_attempt(run, self.attempt)
        nodes = [node for node in run.nodes if self.attempt in (None, node.attempt)]
        found = sorted(filter(self._matches, nodes), key=lambda node: -node.attempt)
        if self.step and not found:
            known = list(dict.fromkeys(node.path or node.span.name for node in nodes if node.depth))
            example = f", such as {some(known, 3)}" if known else ""
            raise UsageError(
                "UNKNOWN_STEP",
                f"The run {run.run_id!r} has no step {self.step!r}.",
                f"Give a path, an id or a name{example}. Leave out `step` to start at the top.",
            )
        values = StoredValues(source.open_store(), run) if content and not source.origins else None

        def fetch(start: int, count: int) -> list[dict[str, Any]]:
            return [_detail(run, node, values, content) for node in found[start : start + count]]

        return Rows(fetch, 10)

    def _matches(self, node: Node) -> bool:
        if not self.step:
            return node.parent < 0
        names = node.span.span_id, node.path, node.kind and node.step_id, node.span.name
        return self.step in names or self.step == name_of(node)


class Audit(Tool, kw_only=True):
    """Check whether resuming a run repeated or lost finished work. Each of `findings` is a step
    that ran again, gave another value, was discarded or came from other code, or an orphaned side
    effect, with its cause, cost and remedy. For why a run failed, call why instead."""

    run_id: RunId

    def answer(self, source: Source, content: bool) -> Any:
        return audit_run(source.run(self.run_id))


class Ledger(Tool, kw_only=True):
    """List the finished steps whose results a run's ledger holds for replay, with sizes and digests
    but no values, and count those evicted or refused. `exposure` is what a resume would run again.
    Use it before a resume, or to see why audit found a step that ran twice."""

    run_id: RunId
    at: Annotated[str, _says(f"The moment: end, attempt:2, seq:40, {_WHEN}.")] = "end"

    def answer(self, source: Source, content: bool) -> dict[str, Any]:
        moment, run = ledger.parse_moment(self.at or "end"), source.run(self.run_id)
        return ledger.as_json(rebuild_ledger(run, moment), exposure(run, moment))


class Diff(Tool, kw_only=True):
    """Align two runs, or two attempts of one, step by step. `first_divergence` is the first step
    whose code, input, outcome or output differs. Use it when one run worked and a like one did not.
    To compare many runs, as before and after a deploy, call stats with `compare`."""

    a: Annotated[str, _says("A run's id, or ID@N for its attempt N.")]
    b: Annotated[str, _says("The same; @N alone is an attempt of a's run.")]
    only_changed: Annotated[bool, _says("Leave the steps that are alike out of `steps`.")] = False

    def answer(self, source: Source, content: bool) -> Any:
        found = diff.diff_of(source, self.a, self.b)
        if not self.only_changed:
            return found
        steps, first = tuple(diff.changed_steps(found)), found.first_divergence
        if first is not None:
            place = next((at for at, it in enumerate(steps) if it is found.steps[first.step]), 0)
            first = replace(first, step=place)
        return replace(found, steps=steps, first_divergence=first)


class Stats(_Filtered, kw_only=True):
    """Add up runs, failures, retries, time, tokens, cost and waste across runs, in groups. Or, with
    `compare`, say what got worse or better between two versions or periods, beyond what chance
    explains. Prefer it to sql for where money goes, what fails most, and what a deploy changed.
    With `since` or `until`, the totals are of the calls and steps that started in that period."""

    by: Annotated[
        list[str] | None,
        _says(
            "workflow (the default), step, model, version, service, run, session, resource, or a"
            " label's name."
        ),
    ] = None
    compare: Annotated[
        list[str] | None,
        _says(
            'Two versions; two periods, as in ["2d..1d", "1d.."]; one version or time, against what'
            " came before it; or [] for the two latest versions. Not with `by`."
        ),
    ] = None

    def answer(self, source: Source, content: bool) -> Any:
        if self.by and self.compare is not None:
            hint = "Give one of them: a comparison covers every workflow, step and model."
            raise UsageError("BY_IN_COMPARISON", "`by` does not go with `compare`.", hint)
        filters, index = self.filters(source), source.index()
        chosen = filters.condition(source, index)
        if self.compare is not None:
            return comparison(index, chosen, self.compare)
        keys = stats.parse_keys(index, self.by or ["workflow"])
        period = filters.period(source)
        return Rows(lambda at, count: totals(index, keys, *chosen, period, at + count)[at:], 25)


class Sql(Tool, kw_only=True):
    """Run one read-only SELECT (DuckDB) over all runs, for what the other tools do not answer. The
    tables are {tables}. Each has run_id and workflow; join on run_key. `DESCRIBE steps` lists a
    table's columns. Example: SELECT run_id, kind, message FROM troubles ORDER BY started_at DESC.
    Each page runs the query again, so give it an ORDER BY."""

    has_content = True
    query: Annotated[str, _says("One SELECT, or DESCRIBE and a table.")]

    def answer(self, source: Source, content: bool) -> Rows:
        from noetic_otel._index.embedded import EmbeddedIndex, Window

        # An index without content is a file of its own, so no query can find any.
        index, query = source.index(content=content), sql.cleaned(self.query)
        assert isinstance(index, EmbeddedIndex)

        def fetch(start: int, count: int) -> list[dict[str, Any]]:
            return sql.as_json(index.query(query, window=Window(start, count, QUERY_SECONDS)))

        return Rows(fetch, 200)


TOOLS: dict[str, type[Tool]] = {
    "find_runs": FindRuns,
    "why": Why,
    "step": Step,
    "audit": Audit,
    "ledger": Ledger,
    "diff": Diff,
    "stats": Stats,
    "sql": Sql,
}


def tables(content: bool) -> str:
    return ", ".join(it.name for it in schema.PER_RUN if content or it is not schema.CONTENT)


def _read(source: Source, run_id: str, content: bool) -> Run:
    """Without ``content`` its spans keep only what the index would, so nothing can quote more."""
    run = source.run(run_id, private=content)
    if not content:
        spans = without_content([node.span for node in run.nodes])
        for node, span in zip(run.nodes, spans, strict=True):
            node.span = span
    return run


def _detail(run: Run, node: Node, values: StoredValues | None, content: bool) -> dict[str, Any]:
    found = show.span_as_json(node, values)
    if not content:
        # What stands in for these is a hash with no key, from which a short value can be guessed.
        hashed = genai.TOOL_ARGUMENTS, genai.TOOL_RESULT
        found["attributes"] = {k: v for k, v in found["attributes"].items() if k not in hashed}
    children = [
        {"span_id": it.span.span_id, "name": name_of(it), "outcome": looks_like(it)}
        | {"seconds": it.seconds, "spans": it.end - it.index}
        for it in run.children(node)
    ]
    return found | {"children": children}
