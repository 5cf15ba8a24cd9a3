"""What changed between two sets of runs, as one query, since Grafana can run nothing else.

A run is the unit of evidence: its steps rise and fall together, so counting them apart would make
noise look certain. Each measure is a figure for each run, 0 where the run has none. The figures go
into buckets 5% wide, and two tests that assume no distribution read those:

- Mann and Whitney's finds a shift of the whole. Its variance is not lowered for ties, which keeps
  it on the safe side.
- The G-test, with Yates's correction, of the share of runs above each bucket finds a change in a
  few runs, such as failures or a slow tail. The usual z-test would take one failure among ten new
  runs for proof.

Bonferroni's correction then covers both directions, and every bucket of every measure of every
step. After Tarone, it leaves out what is so rare that no split of it could be significant.
"""

from __future__ import annotations

FALSE_ALARMS = 0.01
"""The most often that a whole comparison of like runs may report any change."""
MOST_RUNS = 10_000
"""The latest so many of a workflow stand for a side, which bounds the time and the memory."""

# By measure, in the order of rank: the least relative and the least absolute change that matters.
_MEASURES = {
    "failed": (0.1, 0),
    "killed": (0.1, 0),
    "undelivered": (0.1, 0),
    "agent_stopped": (0.1, 0),
    "loop_limit": (0.1, 0),
    "repeated_call": (0.1, 0),
    "reply_cut_off": (0.1, 0),
    "retried": (0.1, 0),
    "waste_usd": (0.1, 0),
    "cost_usd": (0.1, 0),
    "tokens": (0.1, 0),
    "seconds": (0.2, 0.01),
}
_AMOUNTS = ("waste_usd", "cost_usd", "tokens", "seconds")
"""The other measures are the share of runs in which something happened."""
_OF_COMPLETED = "('cost_usd', 'tokens', 'seconds')"
"""A run that fails early is not cheap or quick, so these look at completed runs alone."""
_OF_PRICED = "('cost_usd', 'waste_usd')"
"""Nor is a model with no price free."""

_REAL = "DOUBLE PRECISION"


BEGUN = """(
  SELECT n.run_key, n.run_id, n.workflow, n.service, n.session_id, n.status, n.started_at,
    n.last_activity_at, n.seconds, n.cost_usd, n.unpriced_calls = 0 AS priced,
    CASE WHEN a.run_key IS NULL THEN n.version ELSE a.version END AS version,
    n.status = 'completed' AND n.complete IS NOT FALSE AND (
      a.run_key IS NULL OR a.outcome = 'completed' OR a.version IS NOT DISTINCT FROM n.version
    ) AS whole
  FROM runs n LEFT JOIN (
    SELECT run_key, version, outcome FROM attempts
    WHERE attempt = 1 AND run_key IN (SELECT run_key FROM runs WHERE attempts > 1)
  ) a ON a.run_key = n.run_key
)"""
"""The runs, each under the version that it began with.

A run that failed under one version and was resumed under the next is the first one's failure. One
that completed, and was asked for its result again after the deploy, is the first one's too.
"""
ENDED = f"""(
  SELECT * FROM {BEGUN} begun
  WHERE status IN ('completed', 'failed', 'interrupted', 'parked', 'cancelled')
) r"""


def sides_sql(before: str, after: str) -> str:
    """The runs that are compared. Keys sort by time."""
    return f"""
SELECT run_key, workflow, version, status, seconds, whole, priced, side FROM (
  SELECT *, row_number() OVER (PARTITION BY workflow, side ORDER BY run_key DESC) AS age FROM (
    SELECT r.run_key, r.workflow, r.version, r.status, r.seconds, r.whole, r.priced,
      CASE WHEN {after} THEN 1 ELSE 0 END AS side
    FROM {ENDED} WHERE ({before}) OR ({after})
  ) chosen
) numbered WHERE age <= {MOST_RUNS}"""


def comparison_sql(before: str, after: str) -> str:
    """One row for each change, the worst first.

    ``before`` and ``after`` are conditions on a run ``r``: its ``run_key``, ``run_id``,
    ``workflow``, ``service``, ``session_id``, ``status``, ``started_at``, ``last_activity_at``
    and ``version``.
    """
    measures = ", ".join(
        f"('{name}', {rank}, {ratio}, {least})"
        for rank, (name, (ratio, least)) in enumerate(_MEASURES.items())
    )
    return f"""
WITH sides AS MATERIALIZED ({sides_sql(before, after)}),
{_FIGURES},
measures (measure, place, ratio, least_change) AS (VALUES {measures}),
{_TESTS}
SELECT CASE WHEN sign > 0 THEN 'worse' ELSE 'better' END AS change, workflow, subject, name,
  measure, statistic, figure0 AS "before", figure1 AS "after",
  CAST(with0 AS BIGINT) AS before_count, CAST(n0 AS BIGINT) AS before_runs,
  CAST(with1 AS BIGINT) AS after_count, CAST(n1 AS BIGINT) AS after_runs,
  exp(-least(evidence, 700)) AS p_value
FROM judged
WHERE (with0 > 0 AND with1 > 0 OR measure NOT IN {_OF_COMPLETED} OR in_workflow)
  AND NOT (measure = 'tokens' AND in_cost)
ORDER BY sign DESC, place, subject = 'workflow', subject = 'model',
  abs(figure1 - figure0) * n1 DESC, workflow, name"""


def _buckets(rows: str, subject: str, name: str, measure: str, figure: str) -> str:
    """PostgreSQL sorts to group these, which is quickest with the numbers before the texts."""
    return f"""
  SELECT workflow, {subject} AS subject, {name} AS name, {measure} AS measure, side,
    floor(20 * ln(CAST({figure} AS {_REAL}))) AS bucket, count(*) AS runs,
    sum(CAST({figure} AS {_REAL})) AS total
  FROM {rows} WHERE {figure} > 0 GROUP BY 6, 5, 3, 1, 2, 4"""


def _spending(rows: str, subject: str, name: str) -> list[str]:
    return [
        _buckets(rows, subject, name, f"'{column}'", column)
        for column in ("waste_usd", "cost_usd", "tokens")
    ]


def _of_runs(table: str) -> str:
    return f"{table} t JOIN sides r ON r.run_key = t.run_key"


def _times(table: str, name: str, seconds: str, condition: str) -> str:
    return f"""SELECT r.workflow, r.side, 'step', t.{name}, sum(t.{seconds})
  FROM {_of_runs(table)} WHERE r.whole AND {condition} GROUP BY r.run_key, 1, 2, 4"""


_SAME_VERSION = "t.version IS NOT DISTINCT FROM r.version"
_TOKENS = "coalesce(t.input_tokens, 0) + coalesce(t.output_tokens, 0)"
_SUMS = "sum(waste_usd) AS waste_usd, sum(cost_usd) AS cost_usd, sum(tokens) AS tokens"
_COUNTED = [
    _buckets("events", "subject", "name", "measure", "1"),
    _buckets("times", "subject", "name", "'seconds'", "seconds"),
    *_spending("spent", "subject", "name"),
]
_FIGURES = f"""
events AS (
  SELECT r.run_key, r.workflow, r.side, 'workflow' AS subject, r.workflow AS name,
    CASE WHEN t.outcome = 'failed' THEN 'failed' ELSE 'killed' END AS measure
  FROM {_of_runs("attempts")}
  WHERE (t.outcome = 'failed' OR t.interrupted_by IN ('kill', 'exit')) AND {_SAME_VERSION}
  UNION SELECT run_key, workflow, side, 'workflow', workflow, 'failed'
  FROM sides WHERE status = 'failed' AND run_key NOT IN (SELECT run_key FROM attempts)
  UNION SELECT r.run_key, r.workflow, r.side, 'step', t.caller,
    CASE WHEN t.outcome = 'interrupted' THEN 'killed' ELSE 'failed' END
  FROM {_of_runs("steps")} WHERE t.at_fault AND {_SAME_VERSION}
  UNION SELECT r.run_key, r.workflow, r.side, 'step', t.caller,
    CASE WHEN t.kind IN ('tool_failed', 'step_failed') THEN 'failed' ELSE t.kind END
  FROM {_of_runs("troubles")} WHERE {_SAME_VERSION}
  UNION SELECT r.run_key, r.workflow, r.side, 'model', t.model, 'failed'
  FROM {_of_runs("model_calls")} WHERE t.outcome = 'failed' AND {_SAME_VERSION}
),
times AS (
  SELECT workflow, side, 'workflow' AS subject, workflow AS name, seconds FROM sides WHERE whole
  UNION ALL {_times("steps", "caller", "own_seconds", "t.kind <> 'wait'")}
  UNION ALL {_times("tool_calls", "tool", "seconds", "t.attempt = 0")}
  UNION ALL {_times("model_calls", "caller", "seconds", "t.attempt = 0")}
),
calls AS MATERIALIZED (
  SELECT r.run_key, r.workflow, r.side, t.caller, t.model,
    sum(CASE WHEN r.priced AND t.waste IS NOT NULL THEN t.cost_usd END) AS waste_usd,
    sum(CASE WHEN r.priced AND r.whole THEN t.cost_usd END) AS cost_usd,
    sum(CASE WHEN r.whole THEN {_TOKENS} END) AS tokens
  FROM {_of_runs("model_calls")} WHERE {_SAME_VERSION} GROUP BY 1, 2, 3, 4, 5
),
spent AS MATERIALIZED (
  SELECT workflow, side, 'workflow' AS subject, workflow AS name, {_SUMS}
  FROM calls GROUP BY run_key, workflow, side
  UNION ALL SELECT workflow, side, 'step', caller, {_SUMS}
  FROM calls GROUP BY run_key, workflow, side, caller
  UNION ALL SELECT workflow, side, 'model', model, {_SUMS}
  FROM calls GROUP BY run_key, workflow, side, model
),
counted AS MATERIALIZED ({" UNION ALL".join(_COUNTED)})"""


def _g(seen: str, expected: str) -> str:
    return f"({seen}) * ln(greatest({seen}, 1e-9) / greatest({expected}, 1e-9))"


def _evidence(z_squared: str) -> str:
    """Minus the logarithm of a bound on the normal tail. PostgreSQL 15 has no ``erfc``."""
    return f"({z_squared} / 2 + ln(greatest(6.283 * {z_squared}, 1)) / 2)"


_OF_SHIFT = _evidence("power(greatest(sign * shift, 0), 2)")
_OF_CUT = _evidence("greatest(sign * most, sign * fewest, 0)")
_KEY = "workflow, subject, name, measure"
# Names end in 0 for the runs before and in 1 for those after.
_TESTS = f"""
sizes AS (
  SELECT workflow, measure,
    CAST(sum(runs * (1 - side)) AS {_REAL}) AS n0, CAST(sum(runs * side) AS {_REAL}) AS n1
  FROM (SELECT workflow, side, whole, priced, count(*) AS runs FROM sides GROUP BY 1, 2, 3, 4) alike
  CROSS JOIN measures
  WHERE (whole OR measure NOT IN {_OF_COMPLETED}) AND (priced OR measure NOT IN {_OF_PRICED})
  GROUP BY 1, 2 HAVING min(side) < max(side)
),
buckets AS (
  SELECT {_KEY}, n0, n1, bucket,
    CAST(sum(runs * (1 - side)) AS {_REAL}) AS in0, CAST(sum(runs * side) AS {_REAL}) AS in1,
    sum(total * (1 - side)) AS total0, sum(total * side) AS total1
  FROM counted JOIN sizes USING (workflow, measure) WHERE name IS NOT NULL
  GROUP BY {_KEY}, n0, n1, bucket
),
tails AS (
  SELECT *, sum(in0) OVER down AS over0, sum(in1) OVER down AS over1 FROM buckets
  WINDOW down AS (PARTITION BY {_KEY} ORDER BY bucket DESC)
),
excesses AS (
  SELECT *, (over0 + over1) / (n0 + n1) AS share,
    over1 - n1 * (over0 + over1) / (n0 + n1) AS excess FROM tails
),
corrected AS (SELECT *, sign(excess) * least(abs(excess), 0.5) AS yates FROM excesses),
cuts AS (
  SELECT *, sign(excess) * 2 * greatest(0,
    {_g("over1 - yates", "n1 * share")} + {_g("n1 - over1 + yates", "n1 * (1 - share)")}
    + {_g("over0 + yates", "n0 * share")} + {_g("n0 - over0 - yates", "n0 * (1 - share)")}
  ) AS g FROM corrected
),
tested AS (
  SELECT {_KEY}, n0, n1, sum(in0) AS with0, sum(in1) AS with1, count(*) AS cuts,
    sum(total0) / n0 AS mean0, sum(total1) / n1 AS mean1,
    coalesce(max(CASE WHEN 2 * over0 > n0 AND in0 > 0 THEN total0 / in0 END), 0) AS median0,
    coalesce(max(CASE WHEN 2 * over1 > n1 AND in1 > 0 THEN total1 / in1 END), 0) AS median1,
    max(g) AS most, min(g) AS fewest,
    (sum(in1 * (n0 - over0 + in0 / 2)) + (n1 - sum(in1)) * (n0 - sum(in0)) / 2 - n0 * n1 / 2)
      / sqrt(n0 * n1 * (n0 + n1 + 1) / 12) AS shift,
    count(*) OVER () AS tests
  FROM cuts GROUP BY {_KEY}, n0, n1
  HAVING sum(in0 + in1) * ln((n0 + n1) / least(n0, n1)) > -ln({FALSE_ALARMS})
),
weighed AS (
  SELECT *, CASE WHEN measure IN {_AMOUNTS}
      THEN greatest({_OF_SHIFT}, {_OF_CUT} - ln(CAST(cuts AS {_REAL}))) - ln(2.0) ELSE {_OF_CUT}
    END - ln(CAST(2 * tests AS {_REAL})) AS evidence,
    sign * (mean1 - mean0) >= greatest(ratio * least(mean0, mean1), least_change) AS in_mean
  FROM tested JOIN measures USING (measure) CROSS JOIN (VALUES (1), (-1)) AS signs (sign)
),
changes AS (
  SELECT *,
    CASE WHEN measure NOT IN {_AMOUNTS} THEN 'share' WHEN in_mean THEN 'mean' ELSE 'median' END
      AS statistic,
    CASE WHEN in_mean THEN mean0 ELSE median0 END AS figure0,
    CASE WHEN in_mean THEN mean1 ELSE median1 END AS figure1
  FROM weighed WHERE evidence > -ln({FALSE_ALARMS}) AND (in_mean OR measure IN {_AMOUNTS})
),
judged AS (
  SELECT *,
    bool_or(subject = 'workflow') OVER (PARTITION BY workflow, measure, sign) AS in_workflow,
    bool_or(measure = 'cost_usd') OVER (PARTITION BY workflow, subject, name, sign) AS in_cost
  FROM changes WHERE sign * (figure1 - figure0) > 0
    AND sign * (figure1 - figure0) >= greatest(ratio * least(figure0, figure1), least_change)
)"""
