"""A gate over runs, for CI."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from noetic_otel._conventions import attrs
from noetic_otel._conventions.wording import tally
from noetic_otel._rebuild.audit import Audit, audit_run
from noetic_otel._rebuild.commits import drops
from noetic_otel._rebuild.node import count
from noetic_otel._rebuild.run import Run
from noetic_otel._rebuild.troubles import Trouble, find_troubles, may_hide_repeats
from noetic_otel.errors import UsageError

_TROUBLE_RULES: dict[str, Callable[[Trouble], bool]] = {
    "no_trouble": lambda it: True,
    "no_tool_errors": lambda it: it.kind == "tool_failed",
    "no_retries": lambda it: it.kind == "retried",
    "no_limits": lambda it: it.kind == "loop_limit" or it.cause in ("max_turns", "max_tokens"),
    "no_repeats": lambda it: it.kind == "repeated_call",
    "delivered": lambda it: it.kind == "undelivered",
}


class Rules(Struct, frozen=True, kw_only=True):
    """What each run must meet. A budget is for one run, over all of its attempts."""

    no_findings: bool = False
    no_reruns: bool = False
    no_drops: bool = False
    """The eviction of a covered entry loses nothing, and is allowed."""
    completed: bool = False
    no_trouble: bool = False
    """Of any kind. The next five each forbid a part."""
    no_tool_errors: bool = False
    no_retries: bool = False
    no_limits: bool = False
    """No loop, agent or reply was ended by a limit."""
    no_repeats: bool = False
    delivered: bool = False
    max_cost: float | None = None
    max_tokens: int | None = None
    """Input and output together."""
    max_passes: int | None = None
    """For any one loop."""
    max_attempts: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_cost", "max_tokens", "max_passes", "max_attempts"):
            if (budget := getattr(self, name)) is not None and not budget >= 0:
                raise UsageError("BAD_BUDGET", f"{name} is {budget!r}.", "Give 0 or more.")


class Violation(Struct, frozen=True):
    """A rule that a run broke, or that its trace could not prove."""

    run_id: str
    rule: str
    message: str


class Check(Struct, frozen=True):
    """Whether some runs kept to the rules, and which did not."""

    verdict: Literal["passed", "failed", "incomplete"]
    runs: int
    violations: tuple[Violation, ...]
    unproven: tuple[Violation, ...]
    """Rules that a run's trace holds too little to judge."""


class Evidence(Struct, frozen=True, array_like=True, gc=False):
    """All that any rule asks of a run. The index keeps it, so that no span is read again."""

    run_id: str
    broken: dict[str, str]
    """What the run has done against each rule that takes no figure."""
    cost_usd: float
    tokens: float
    passes: tuple[int, str]
    """The most that one loop made, and its path."""
    attempts: int
    gap: str | None
    is_foreign: bool
    calls: int
    unpriced: int
    unmetered: int
    may_hide_repeats: bool
    live: bool = False


def check_runs(runs: Iterable[Run], rules: Rules) -> Check:
    """Judge runs by the rules, as ``noetic-otel check`` does."""
    return judge(map(evidence_of, runs), rules)


def evidence_of(
    run: Run, audit: Audit | None = None, troubles: list[Trouble] | None = None
) -> Evidence:
    troubles = find_troubles(run) if troubles is None else troubles
    loops = (
        (count(node.span.attributes, attrs.LOOP_ITERATION) or 0, node.above)
        for node in run.nodes
        if not node.kind
    )
    return Evidence(
        run_id=run.run_id,
        broken=dict(_faults(run, audit or audit_run(run))) | dict(_troubled(troubles)),
        cost_usd=run.usage.cost_usd or 0.0,
        tokens=float((run.usage.input_tokens or 0) + (run.usage.output_tokens or 0)),
        passes=max(loops, default=(0, "")),
        attempts=run.through_attempt,
        gap=run.gaps[0].message if run.gaps else None,
        is_foreign=bool(run.nodes) and not run.attempts,
        calls=len(run.calls),
        unpriced=run.unpriced_calls,
        unmetered=len(run.unmetered),
        may_hide_repeats=may_hide_repeats(run),
        live=run.live,
    )


def _faults(run: Run, audit: Audit) -> Iterator[tuple[str, str]]:
    reruns = [finding for finding in audit.findings if finding.kind == "rerun"]
    for rule, findings in (("no_findings", audit.findings), ("no_reruns", reruns)):
        if findings:
            causes = tally(Counter(f"{f.kind} ({f.cause})" for f in findings))
            yield rule, f"{causes}; the first is {findings[0].path}"
    lost: Counter[str] = Counter()
    for node in run.commits:
        for drop in drops(node) if node.span.events else ():
            if not (drop.reason == "evicted" and drop.covered):
                lost[drop.reason] += drop.entries
    if lost:
        yield "no_drops", f"ledger entries were lost: {tally(lost)}"
    if run.status not in ("completed", "unknown"):
        yield "completed", f"its status is {run.status}"


def _troubled(troubles: list[Trouble]) -> Iterator[tuple[str, str]]:
    for rule, forbids in _TROUBLE_RULES.items():
        if found := [trouble.message for trouble in troubles if forbids(trouble)]:
            yield rule, "; ".join(found[:3]) + f"; and {len(found) - 3:,} more" * (len(found) > 3)


def judge(runs: Iterable[Evidence], rules: Rules) -> Check:
    seen, violations, unproven = 0, list[Violation](), list[Violation]()
    for run in runs:
        seen += 1
        violations += [Violation(run.run_id, *pair) for pair in _broken(run, rules)]
        unproven += [Violation(run.run_id, *pair) for pair in _unproven(run, rules)]
    if not seen:
        raise UsageError(
            "NO_RUNS", "There is no run to check.", "Check the source and the filters."
        )
    return Check(
        "failed" if violations else "incomplete" if unproven else "passed",
        seen,
        tuple(violations),
        tuple(unproven),
    )


def _broken(run: Evidence, rules: Rules) -> Iterator[tuple[str, str]]:
    for rule, message in run.broken.items():
        if getattr(rules, rule) and not (rule == "no_reruns" and rules.no_findings):
            yield rule, message
    if rules.max_cost is not None and run.cost_usd > rules.max_cost:
        yield "max_cost", f"it cost ${run.cost_usd:g}, over the budget of ${rules.max_cost:g}"
    if rules.max_tokens is not None and run.tokens > rules.max_tokens:
        budget = f"the budget of {rules.max_tokens:,}"
        yield "max_tokens", f"it used {run.tokens:,.0f} tokens, over {budget}"
    passes, path = run.passes
    if rules.max_passes is not None and passes > rules.max_passes:
        yield "max_passes", f"{path} made {passes:,} passes, over {rules.max_passes:,}"
    if rules.max_attempts is not None and run.attempts > rules.max_attempts:
        yield "max_attempts", f"it took {run.attempts} attempts, over {rules.max_attempts}"


def _unproven(run: Evidence, rules: Rules) -> Iterator[tuple[str, str]]:
    if run.gap is not None:
        yield "running" if run.live else "complete", run.gap
    if run.is_foreign:
        for rule in ("no_findings", "no_reruns", "no_drops", "max_passes", "max_attempts"):
            if (asked := getattr(rules, rule)) is not None and asked is not False:
                yield rule, "another framework's trace has no attempts, loops or ledger to check"
        for rule in ("no_limits", "delivered"):
            if getattr(rules, rule) and rule not in run.broken:
                yield rule, "another framework's trace does not say how its agents ended"
    if (rules.no_repeats or rules.no_trouble) and run.may_hide_repeats:
        rule = "no_repeats" if rules.no_repeats else "no_trouble"
        yield rule, "without the arguments of its tool calls, a repeat cannot be told"
    if rules.max_cost is not None and run.unpriced:
        yield "max_cost", f"{run.unpriced:,} of its {run.calls:,} model calls have no price"
    budgeted = rules.max_tokens is not None or rules.max_cost is not None
    if budgeted and run.unmetered:
        rule = "max_cost" if rules.max_tokens is None else "max_tokens"
        yield rule, f"{run.unmetered:,} of its model calls were cut short or report no usage"
