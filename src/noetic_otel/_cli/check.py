"""``check``."""

from __future__ import annotations

from typing import Annotated

import typer
from msgspec.structs import replace

from noetic_otel._cli import terminal
from noetic_otel._cli.audit import FINDINGS, INCOMPLETE
from noetic_otel._cli.filters import Filters, RunsArgument, takes_filters
from noetic_otel._cli.options import JsonOption, panel
from noetic_otel._cli.source import Source, reads_index
from noetic_otel._conventions.wording import many
from noetic_otel._index.facts import EVIDENCE
from noetic_otel._rebuild import Rules, Violation
from noetic_otel._rebuild.checks import judge

_ANY_RUN = "*"
_rule = panel("Rules for each run")


@reads_index
@takes_filters
def check(
    filters: Filters,
    source: Source,
    run_ids: RunsArgument = None,
    no_findings: Annotated[
        bool, _rule("--no-findings", "The audit finds nothing. The default.")
    ] = False,
    no_reruns: Annotated[bool, _rule("--no-reruns", "No finished step ran again.")] = False,
    no_drops: Annotated[
        bool, _rule("--no-drops", "The ledger lost no entry but covered ones.")
    ] = False,
    completed: Annotated[bool, _rule("--completed", "The run completed.")] = False,
    no_trouble: Annotated[
        bool, _rule("--no-trouble", "`why` names no trouble. This covers the next five.")
    ] = False,
    no_tool_errors: Annotated[bool, _rule("--no-tool-errors", "No tool call failed.")] = False,
    no_retries: Annotated[bool, _rule("--no-retries", "Nothing was tried again.")] = False,
    no_limits: Annotated[
        bool, _rule("--no-limits", "No loop, agent or reply was ended by a limit.")
    ] = False,
    no_repeats: Annotated[bool, _rule("--no-repeats", "No agent kept making one call.")] = False,
    delivered: Annotated[bool, _rule("--delivered", "Each agent that had to deliver did.")] = False,
    max_cost: Annotated[
        float | None, _rule("--max-cost", "It cost at most this, over all attempts.", "USD")
    ] = None,
    max_tokens: Annotated[
        int | None,
        _rule("--max-tokens", "It used at most N tokens, input and output together.", "N"),
    ] = None,
    max_passes: Annotated[
        int | None, _rule("--max-passes", "No loop made more than N passes.", "N")
    ] = None,
    max_attempts: Annotated[
        int | None, _rule("--max-attempts", "It took at most N attempts, the first included.", "N")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Hold runs to rules and budgets, as a gate in CI.

    Exit status: 0 passed, 1 a rule is broken, 2 no run to check, 3 a trace cannot tell, or not yet.
    """
    rules = Rules(
        no_findings=no_findings,
        no_reruns=no_reruns,
        no_drops=no_drops,
        completed=completed,
        no_trouble=no_trouble,
        no_tool_errors=no_tool_errors,
        no_retries=no_retries,
        no_limits=no_limits,
        no_repeats=no_repeats,
        delivered=delivered,
        max_cost=max_cost,
        max_tokens=max_tokens,
        max_passes=max_passes,
        max_attempts=max_attempts,
    )
    runs = filters.select(source, EVIDENCE, run_ids)
    result = judge(runs, Rules(no_findings=True) if rules == Rules() else rules)
    if source.losses and not run_ids:
        # What could not be read may have been a whole run, and one that breaks the rules.
        unread = Violation(_ANY_RUN, "complete", source.losses[0])
        verdict = result.verdict if result.violations else "incomplete"
        result = replace(result, verdict=verdict, unproven=(*result.unproven, unread))
    if json:
        terminal.say_json(result)
    else:
        marked = (("broken  ", "red"), result.violations), (("unproven", "yellow"), result.unproven)
        terminal.say_lines(
            [mark, "  ", (it.run_id, "bold"), f"  {it.rule.replace('_', '-')}: {it.message}"]
            for mark, found in marked
            for it in found
        )
        bad = len({it.run_id for it in result.violations or result.unproven} - {_ANY_RUN})
        only_live = {it.rule for it in result.unproven} == {"running"} and not result.violations
        word = "running" if only_live else result.verdict
        style = {"passed": "green", "failed": "red", "running": "blue"}.get(word, "yellow")
        share = f"{bad:,} of " if bad else ""
        terminal.say((word, f"bold {style}"), f": {share}{many(result.runs, 'run')}")
    raise typer.Exit({"passed": 0, "failed": FINDINGS, "incomplete": INCOMPLETE}[result.verdict])
