// One run: its heading, and the tabs of its views.

import { audit } from "./audit.js";
import { conversation } from "./conversation.js";
import { isReport, useAnswer } from "./data.js";
import { diff } from "./diff.js";
import { component, el, shortcuts, watch } from "./dom.js";
import { effects } from "./effects.js";
import { ledger } from "./ledger.js";
import { badge, chip, costStat, empty, failure, loading, notice, stat } from "./parts.js";
import { go, href, route, within } from "./route.js";
import { timeline } from "./timeline.js";
import { why, whyLine } from "./why.js";
import { figure, joined, many, moment } from "./words.js";
import { workflow } from "./workflow.js";

/** Each has its title, its key, and for some a test of whether a run has anything to show there. */
export const VIEWS = new Map([
  ["timeline", ["Timeline", timeline, "1"]],
  ["why", ["Why", why, "w"]],
  ["conversation", ["Conversation", conversation, "c", (run) => run.talks]],
  ["effects", ["Side effects", effects, "x", (run) => run.effects]],
  ["ledger", ["Ledger", ledger, "2"]],
  ["audit", ["Audit", audit, "3"]],
  ["diff", ["Diff", diff, "4"]],
  ["workflow", ["Workflow", workflow, "5", (run) => run.workflows.length]],
]);

const viewName = () => (VIEWS.has(route.value.view) ? route.value.view : "timeline");

export const runPage = component(["id", "runKey"], (props) => {
  const answer = useAnswer("run", () => ({ run: props.id, key: props.runKey }), { live: true });
  const keyed = Array.from(VIEWS, ([name, [, , key]]) => [key, () => go(within(name))]);
  shortcuts(Object.fromEntries(keyed));
  watch(
    () => joined(answer.value.value?.summary.run_id, VIEWS.get(viewName())[0], "noetic-otel"),
    (title) => (document.title = title),
    { immediate: true },
  );
  return () => {
    const { value: run, error } = answer.value;
    if (!run) return error ? failure(error) : loading();
    const { gaps } = run.audit;
    const more =
      gaps.length > 1 &&
      el("a", { href: within("audit") }, ` See all ${figure(gaps.length)} gaps.`);
    return el(
      "div.run-page",
      el("div.summary", title(run), run.rows.length > 0 && totals(run)),
      tabs(run),
      error && notice("warn", `${error.message} This is the run as it last was.`),
      gaps.length > 0 &&
        !run.live &&
        notice("warn", el("b", "This trace is incomplete. "), gaps[0].message, more),
      run.namesakes?.length > 0 && namesakes(run),
      viewName() === "timeline" && whyLine({ run }),
      run.rows.length || viewName() === "why"
        ? VIEWS.get(viewName())[1]({ run })
        : empty(
            "No spans",
            el("p", `This run is ${run.summary.status}, and no attempt has begun.`),
          ),
    );
  };
});

const namesakes = (run) =>
  notice(
    "plain",
    "Other runs have this id too: ",
    run.namesakes.map(({ key, name, started }, at) => [
      at > 0 && "; ",
      el(
        "a",
        { href: href({ view: "timeline", run: run.summary.run_id, key }) },
        joined(name, moment(started)),
      ),
    ]),
  );

function title({ summary }) {
  const { session_id: session, labels } = summary;
  const link = (fields, words) =>
    isReport ? words : el("a", { href: href({ view: "runs", ...fields }) }, words);
  const whole = summary.complete ? `whole through attempt ${summary.attempts}` : "";
  return el(
    "div.identity",
    el("div.title", el("h1", summary.name || "(no name)"), badge(summary.status)),
    el(
      "p.quiet",
      el("span.id", summary.run_id),
      " · ",
      session && ["session ", link({ session }, session), " · "],
      joined(moment(summary.started), many(summary.spans, "span"), whole),
      Object.entries(labels)
        .map((pair) => pair.join("="))
        .map((label) => [" · ", link({ label }, label)]),
    ),
  );
}

function totals({ audit: found, unpriced_calls }) {
  const resumed = found.attempts.length > 1;
  const replayed = found.attempts.some((attempt) => attempt.replayed);
  const repeated = found.findings.some((finding) => finding.kind === "rerun");
  const unpriced = unpriced_calls && found.spent.cost_usd != null;
  const spent = found.lower_bound ? "Spent at least" : "Spent";
  return el(
    "dl.stats",
    costStat(
      unpriced ? `${spent}, without ${many(unpriced_calls, "unpriced call")}` : spent,
      found.spent,
    ),
    replayed && costStat("Saved by replay", found.saved, "saved"),
    repeated
      ? costStat("Spent twice", found.spent_twice, "bad")
      : resumed && stat("Spent twice", found.complete ? "nothing" : "none seen"),
  );
}

function tabs(run) {
  const { summary } = run;
  const offered = [...VIEWS].filter(([name, [, , , has]]) => name === viewName() || !has || has(run));
  const counts = {
    ledger: summary.drops > 0 && chip(many(summary.drops, "drop"), "warn"),
    audit: summary.findings > 0 && chip(many(summary.findings, "finding"), "bad"),
  };
  return el(
    "nav.tabs",
    { "aria-label": "Views of this run" },
    offered.map(([name, [label]]) =>
      el(
        "a",
        { href: within(name), "aria-current": name === viewName() ? "page" : undefined },
        label,
        counts[name],
      ),
    ),
  );
}
