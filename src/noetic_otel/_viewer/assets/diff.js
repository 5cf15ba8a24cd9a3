// Two runs, or two attempts of one, side by side. The run on show is B, on the right.

import { embedded, isReport, useAnswer, usePart } from "./data.js";
import { component, computed, el, ref, shortcuts, watch } from "./dom.js";
import { spanName } from "./lines.js";
import { virtualList } from "./list.js";
import {
  badge,
  chip,
  empty,
  failure,
  focusSearch,
  icon,
  loading,
  lookOf,
  notice,
  searchBox,
  select,
  toggle,
} from "./parts.js";
import { amend, go, href, route, within } from "./route.js";
import { cost, costParts, joined, many, moment } from "./words.js";

const CHANGES = {
  only_a: "only on the left",
  only_b: "only on the right",
  definition: "other definition",
  code: "other code",
  input: "other input",
  outcome: "other outcome",
  verdict: "other verdict",
  output: "other output",
};
const CONTEXT = 2;

const numberOf = (text) => Number.parseInt(text) || undefined;

const OFFERED = 50;
const THIS_RUN = "this";

/** A report offers the comparisons that it holds, and no others. */
function useHeldPair() {
  const held = embedded("diffs").map(({ a, b }) => ({
    label: a.attempt ? `attempt ${a.attempt} with attempt ${b.attempt}` : `${a.run_id} with this run`,
    fields: a.attempt ? { a: String(a.attempt), b: String(b.attempt) } : { with: a.run_id },
    query: { attempt_a: a.attempt, attempt_b: b.attempt, other: a.attempt ? undefined : a.run_id },
  }));
  const fits = ({ fields }) => Object.entries(fields).every(([it, is]) => route.value[it] === is);
  const chosen = () => held.find(fits) ?? held.at(-1);
  const options = held.map((it, at) => [String(at), it.label]);
  const choose = (at) => go(within("diff", held[at].fields));
  return {
    pair: () => chosen()?.query,
    pickers: () =>
      held.length > 0 && [
        "Compare",
        select("Comparison", String(held.indexOf(chosen())), options, choose),
      ],
    hint: "Write the report with --against RUN to add one.",
  };
}

/** Unless the address says otherwise: the last two attempts, or else another run of this name. */
function useChosenPair(run) {
  const words = ref("");
  const search = (query) => ({ ...query, limit: OFFERED });
  const alike = useAnswer("runs", () => search({ workflow: run().summary.name }));
  const found = useAnswer("runs", () => search({ q: words.value }), { delay: 150 });
  const othersIn = ({ value }) => (value.value?.runs ?? []).filter((it) => it.key !== run().key);
  shortcuts({ "/": focusSearch });

  function pair() {
    const { with: other, with_key, a, b } = route.value;
    const [attempt_a, attempt_b] = [a, b].map(numberOf);
    if (other && (with_key ? with_key !== run().key : other !== run().summary.run_id)) {
      return { other, other_key: with_key, attempt_a, attempt_b };
    }
    const numbers = run().attempts.map((attempt) => attempt.number);
    if (numbers.length > 1) {
      return { attempt_a: attempt_a ?? numbers.at(-2), attempt_b: attempt_b ?? numbers.at(-1) };
    }
    const [twin] = othersIn(alike);
    return twin && { other: twin.run_id, other_key: twin.key };
  }

  function pickers() {
    const { other, other_key, attempt_a, attempt_b } = pair() ?? {};
    const listed = [...(words.value ? [] : othersIn(alike)), ...othersIn(found)];
    const offered = new Map(listed.map((it) => [it.key, it]));
    const runs = Array.from(offered, ([key, it]) => [key, labelOf(it)]);
    const attempts = run().attempts.map(({ number }) => [String(number), `attempt ${number}`]);
    if (attempts.length > 1) runs.unshift([THIS_RUN, "this run"]);
    const current = other ? (other_key ?? "") : attempt_a ? THIS_RUN : "";
    if (!runs.some(([key]) => key === current)) runs.unshift([current, other ?? "choose a run…"]);
    function choose(key) {
      const fields = offered.has(key) && { with: offered.get(key).run_id, with_key: key };
      if (key !== current) go(within("diff", fields || {}));
    }
    const attemptPicker = (side, value) =>
      select(`Attempt on the ${side === "a" ? "left" : "right"}`, String(value), attempts, (it) =>
        amend({ a: String(attempt_a), b: String(attempt_b), [side]: it }),
      );
    const settled = words.value && found.value.asked?.q === words.value;
    return [
      "Compare",
      select("Run to compare", current, runs, choose),
      current === THIS_RUN
        ? [attemptPicker("a", attempt_a), "with", attemptPicker("b", attempt_b)]
        : "with this run",
      el("span.spacer"),
      settled && el("span.quiet", `${many(offered.size, "run")} to choose from`),
      searchBox({
        placeholder: "Search all runs",
        "aria-label": "Search all runs",
        onInput: (event) => (words.value = event.target.value),
        onKeydown: (event) => event.key === "Enter" && settled && listed[0] && choose(listed[0].key),
      }),
    ];
  }

  return { pair, pickers, hint: "Choose one above." };
}

const labelOf = (run) => joined(run.run_id, run.name, moment(run.started));

export const diff = component(["run"], (props) => {
  const { pair, pickers, hint } = isReport ? useHeldPair() : useChosenPair(() => props.run);
  // The other run may be the one that is live.
  const answer = usePart("diff", () => props.run, pair, { live: true });
  return () => {
    const { value, error, asked } = answer.value;
    const current = JSON.stringify(pair()) === JSON.stringify(asked && pairIn(asked));
    const keys = { a: asked?.other ? asked.other_key : asked?.key, b: asked?.key };
    let body = error ? failure(error) : loading();
    if (value && (current || !error)) body = comparison({ diff: value, keys });
    if (!pair()) {
      body = empty(
        "Nothing to compare with yet",
        el("p", `This run has no second attempt, and no other run of its name. ${hint}`),
      );
    }
    return el("div.diff", el("div.toolbar.pickers", pickers()), body);
  };
});

const pairIn = ({ run, key, of, ...pair }) => pair;

const CHIP_LETTERS = 22;

/** What does not fit is counted. */
function changeChip(changes, tone) {
  const [first, ...rest] = changes.map((it) => CHANGES[it] ?? it);
  const all = [first, ...rest.map((it) => it.replace("other ", ""))].join(", ");
  const words = all.length > CHIP_LETTERS ? `${first} +${rest.length}` : all;
  return first && el(`span.chip.${tone}`, { title: all }, words);
}

const figures = (spent, partial) =>
  el(
    "span.figure",
    { title: cost(spent) },
    costParts(spent).map((it, at) => el("span", at ? ` · ${it}` : partial ? `≥${it}` : it)),
  );

/** Each changed step, a little around it and its ancestors; the rest are counted. */
function condense(steps) {
  const kept = new Set();
  const ancestors = [];
  steps.forEach((step, at) => {
    ancestors[step.depth] = at;
    if (!step.changes.length) return;
    for (let depth = step.depth - 1; depth >= 0; depth--) kept.add(ancestors[depth]);
    for (let near = at - CONTEXT; near <= at + CONTEXT; near++) kept.add(near);
  });
  const lines = [];
  steps.forEach((_, at) => {
    if (kept.has(at)) lines.push({ at });
    else if (lines.at(-1)?.same) lines.at(-1).same++;
    else lines.push({ same: 1, from: at });
  });
  return lines.map((line) => (line.same === 1 ? { at: line.from } : line));
}

const comparison = component(["diff", "keys"], (props) => {
  const failed = computed(() => new Set(props.diff.failed));
  const everything = ref(false);
  const first = () => props.diff.first_divergence?.step;
  const current = ref();
  watch(first, (at) => (current.value = at), { immediate: true });
  const condensed = computed(() => (first() === undefined ? [] : condense(props.diff.steps)));
  const folds = computed(() => condensed.value.some((line) => line.same));
  const lines = computed(() =>
    folds.value && !everything.value ? condensed.value : props.diff.steps.map((_, at) => ({ at })),
  );
  const replays = computed(() =>
    props.diff.steps.some(({ a, b }) => [a?.outcome, b?.outcome].includes("replayed")),
  );

  function move(direction) {
    const beyond = (step, at) => step.changes.length && (at - current.value) * direction > 0;
    const at = props.diff.steps[direction > 0 ? "findIndex" : "findLastIndex"](beyond);
    if (at >= 0) current.value = at;
  }
  shortcuts({ j: () => move(1), k: () => move(-1) });

  function half(step, side) {
    const own = step[side];
    if (!own) return el("div.half.absent");
    const run = props.diff[side].run_id;
    const reachable = !isReport || run === props.diff.b.run_id;
    const outcome = failed.value.has(own.span_id) ? "failed" : own.outcome;
    const look = own.spent_twice && outcome === "completed" ? "rerun" : lookOf(outcome);
    const words = joined(
      outcome !== "completed" && outcome,
      own.outcome === "replayed" && outcome === "failed" && "replayed",
      own.spent_twice && "spent twice",
    );
    const address = href({ view: "timeline", run, key: props.keys[side], span: own.span_id });
    const scope = /\[(\d+)\]$/.exec(own.path)?.[0];
    return el(
      reachable ? "a.half" : "div.half",
      {
        href: reachable ? address : undefined,
        style: { paddingLeft: `${12 + Math.min(step.depth, 14) * 14}px` },
        title: own.path,
      },
      el(`span.state.${look}`, { role: "img", "aria-label": outcome }, icon(look)),
      spanName(step),
      scope && el("span.quiet", scope),
      words && el(`span.outcome.${look}`, words),
      own.verdict && chip(own.verdict),
      figures(own.cost),
    );
  }

  function drawLine(position) {
    const { at, same } = lines.value[position];
    if (same) {
      return el(
        "button.same",
        { onClick: () => (everything.value = true) },
        many(same, "unchanged step"),
      );
    }
    const step = props.diff.steps[at];
    return el(
      "div.pair",
      {
        key: at,
        class: {
          changed: step.changes.length,
          first: at === first(),
          cursor: at === current.value,
        },
      },
      half(step, "a"),
      el("div.changes", changeChip(step.changes, at === first() ? "bad" : "warn")),
      half(step, "b"),
    );
  }

  const side = ({ run_id, attempt, status, cost: spent, lower_bound, unpriced_calls }) =>
    el(
      "div.half",
      el("b.name", joined(run_id, attempt && `attempt ${attempt}`)),
      badge(status),
      figures(spent, spent.cost_usd != null && (lower_bound || unpriced_calls)),
    );

  return () => {
    const { a, b, values_compared, results_compared, first_divergence: found } = props.diff;
    const partial = [a, b].some((it) => it.complete === false && !it.live);
    const summary = found
      ? ["They first diverge at ", el("code", found.path), `: ${CHANGES[found.change]}.`]
      : results_compared
        ? `They took the same steps. The results that could be compared (${results_compared}) are equal.`
        : "They took the same steps. No results were compared, so those may differ.";
    return el(
      "section.card",
      el(
        "header",
        el("h2", { role: "status" }, summary),
        folds.value &&
          toggle("Show unchanged", everything.value, () => (everything.value = !everything.value)),
      ),
      !values_compared &&
        notice("warn", "They come from different stores, so inputs and outputs can't be compared."),
      partial &&
        notice("warn", "A trace is incomplete, so a step that seems missing may have run."),
      (a.live || b.live) &&
        notice("warn", "A run is still going, so a step that seems missing may yet run."),
      el("div.pair.sides", side(a), el("div.changes"), side(b)),
      virtualList({
        count: lines.value.length,
        row: drawLine,
        reveal: lines.value.findIndex((line) => line.at !== undefined && line.at === current.value),
        attributes: { role: "group", "aria-label": "Steps, side by side" },
      }),
      replays.value &&
        el(
          "p.footnote.quiet",
          "Steps include the original cost of replayed work. The headings count what was spent.",
        ),
    );
  };
});
