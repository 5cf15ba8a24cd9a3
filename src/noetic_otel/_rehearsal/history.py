"""What earlier resumes have already left behind. Rows do not say who claimed them, but spans do."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from noetic_otel._conventions import genai
from noetic_otel._rebuild.audit import audit_run
from noetic_otel._rebuild.paths import PathHistory
from noetic_otel._rebuild.run import Run
from noetic_otel._store.records import Start
from noetic_otel._store.states import StepState


def left_behind(run: Run, starts: Sequence[Start]) -> list[str]:
    """The calls whose places others have taken, and all that a completed run did without."""
    history, completed = PathHistory(run.commits), run.status == "completed"
    paths = {node.span.span_id: node.path for node in run.nodes}
    replaced = {
        earlier
        for finding in audit_run(run).findings
        if finding.kind == "rerun" and finding.earlier_span_id in paths
        if (earlier := paths[finding.earlier_span_id]) != finding.path
    }
    replaced.update(_asked_anew(history, starts))
    agents = {start.path for start in starts if start.kind in genai.PROMPTED_KINDS}
    # An agent that has started a new conversation never comes back to the old one.
    replaced.update(
        n.path for n in history.called.values() if n.above in agents and history.unclaimed(n)
    )
    is_left = history.at_or_under(
        lambda node: node.path in replaced or (completed and history.unclaimed(node))
    )
    # A run that goes on still owes a call to each side effect, until a person lets it off.
    free = (start for start in starts if completed or not (start.guarded and start.runs))
    return [start.path for start in free if is_left(start.path)]


def _asked_anew(history: PathHistory, starts: Sequence[Start]) -> Iterator[str]:
    """Each call that waited for a person, until an attempt made another in its place."""
    alike: defaultdict[tuple[str, str], list[Start]] = defaultdict(list)
    for start in starts:
        if start.path in history.called:
            alike[start.parent, start.step_id].append(start)
    for calls in alike.values():
        calls.sort(key=lambda start: start.born)
        latest = max(history.called[start.path].attempt for start in calls)
        waiting: deque[Start] = deque()
        for new in calls:
            if waiting and waiting[0].born < new.born:
                yield waiting.popleft().path
            is_dropped = history.called[new.path].attempt < latest
            if is_dropped and new.state is StepState.PAUSED and not new.runs:
                waiting.append(new)
