// The list of runs.

import { useAnswer } from "./data.js";
import { clamp, component, el, shortcuts, watch } from "./dom.js";
import { badge, chip, empty, failure, focusSearch, indexing, loading, notice } from "./parts.js";
import { amend, go, href, route } from "./route.js";
import { filterBar, filters, isFiltered } from "./run-filters.js";
import { welcome } from "./welcome.js";
import { duration, figure, joined, many, moment, money } from "./words.js";

const PAGE = 100;
const BY_ACTIVITY = "-active";

const blank = (number) => (number ? figure(number) : "");
const bounded = (total, partial) => (total && partial ? `≥${total}` : total);
const counted = (name, tone) => (run) => run[name] > 0 && chip(figure(run[name]), tone);

/** By the name that the address sorts by: a title, classes, and what draws a cell. */
const COLUMNS = {
  name: ["Run", "which", identity],
  status: ["Status", "", standing],
  active: ["Last activity", "quiet", (run) => moment(run.active)],
  started: ["Started", "quiet widest", (run) => moment(run.started)],
  version: ["Version", "quiet roomy release", (run) => el("div.name", run.version ?? "")],
  attempts: ["Attempts", "figure", (run) => blank(run.attempts)],
  spans: ["Spans", "figure roomy", (run) => figure(run.spans)],
  seconds: ["Time", "figure roomy", (run) => (run.spans ? duration(run.seconds) : "")],
  tokens: [
    "Tokens",
    "figure roomy",
    (run) => bounded(blank(run.tokens), run.lower_bound) || (run.lower_bound ? "?" : ""),
  ],
  cost: ["Cost", "figure", (run) => bounded(money(run.cost), run.lower_bound || run.unpriced_calls)],
  troubles: ["Troubles", "figure", counted("troubles", "warn")],
  drops: ["Drops", "figure", counted("drops", "warn")],
  findings: ["Findings", "figure", counted("findings", "bad")],
};
const RISING_FIRST = new Set(["name", "status", "version"]);

/** Where the list was left, for Back and the breadcrumb. A reload keeps it too. */
const place = () => JSON.parse(sessionStorage.getItem("list")) ?? {};

export const listAddress = () => place().address ?? href({ view: "runs" });

const sorting = () => route.value.sort ?? BY_ACTIVITY;
const pageNumber = () => Math.max(1, Number.parseInt(route.value.page) || 1);

export const runs = component([], () => {
  const query = () => ({ ...filters(), sort: sorting(), page: pageNumber() });
  const answer = useAnswer("runs", query, { live: true });
  const address = () => href({ ...route.value, view: "runs" });
  const scroller = () => document.querySelector(".scroller");
  const left = place();

  function remember() {
    // This is heard once more as the list gives way to a run.
    if (!["", "runs"].includes(route.value.view)) return;
    const now = { address: address(), top: scroller()?.scrollTop ?? 0 };
    sessionStorage.setItem("list", JSON.stringify(now));
  }

  function arrive({ el: element }) {
    if (left.address === address()) element.scrollTop = left.top;
    remember();
  }

  function turnTo(page) {
    amend({ page: page > 1 ? String(page) : null });
    scroller().scrollTop = 0;
  }

  function moveFocus(by) {
    const links = [...document.querySelectorAll("a.run")];
    links[clamp(links.indexOf(document.activeElement) + by, 0, links.length - 1)]?.focus();
  }
  shortcuts({ "/": focusSearch, j: () => moveFocus(1), k: () => moveFocus(-1) });
  watch(address, remember);

  function pager({ runs: found, total }, { page }) {
    const first = (page - 1) * PAGE;
    const turn = (words, to, disabled) => el("button", { onClick: () => turnTo(to), disabled }, words);
    return el(
      "div.toolbar.pager",
      turn("Previous", found.length ? page - 1 : 1, page === 1),
      found.length > 0 &&
        el("span.quiet", `${figure(first + 1)} to ${figure(first + found.length)} of ${figure(total)}`),
      turn("Next", page + 1, first + found.length >= total),
    );
  }

  return () => {
    const { value, error, asked } = answer.value;
    const reset = error?.code === "BAD_QUERY" && el("a", { href: href({ view: "runs" }) }, "All runs");
    if (!value) return error ? [failure(error), reset && el("p.empty", reset)] : loading();
    if (value.progress) return indexing(value.progress);
    const notices = [error?.message, ...value.warnings].map(
      (words) => words && notice("warn", words),
    );
    const { q, release, sort, page, ...rest } = asked;
    const narrowed = isFiltered() || q || release || page > 1 || Object.values(rest).some(Boolean);
    if (!value.runs.length && !narrowed) {
      return el("div.scroller", el("div.column", notices, welcome(value)));
    }
    const sources = value.sources.length > 0 && `in ${value.sources.join(" and ")}`;
    const pastTheEnd = page > 1 && !value.runs.length;
    const total = `${figure(value.total)}${isFiltered() ? " matching" : ""}`;
    return el(
      "div.scroller",
      { key: "list", onVnodeMounted: arrive, onScrollPassive: remember },
      el(
        "div.column.wide",
        el(
          "div.title",
          el("h1", "Runs"),
          el("span.quiet", [!pastTheEnd && total, sources].filter(Boolean).join(" ")),
        ),
        notices,
        filterBar(value.choices, () => moveFocus(1)),
        value.runs.length
          ? table(value.runs, sort)
          : empty(pastTheEnd ? `There is no page ${figure(page)}` : "No run matches"),
        (value.total > PAGE || page > 1) && pager(value, asked),
      ),
    );
  };
});

function heading([name, [title, classes]]) {
  const order = { [name]: "ascending", [`-${name}`]: "descending" }[sorting()];
  const rising = order ? order === "descending" : RISING_FIRST.has(name);
  const sort = rising ? name : `-${name}`;
  const onClick = () => amend({ sort: sort === BY_ACTIVITY ? null : sort, page: null });
  return el("th", { class: classes, "aria-sort": order }, el("button.sort", { onClick }, title));
}

/** In the order of activity, a session stands where its latest run would. */
function table(found, sort) {
  const grouped = sort === BY_ACTIVITY;
  const groups = Map.groupBy(found, (run) => (grouped && run.session_id) || run);
  return el(
    "div.card.runs",
    el(
      "table",
      el("thead", el("tr", Object.entries(COLUMNS).map(heading))),
      Array.from(groups.values(), (members) => {
        const session = grouped && members[0].session_id;
        return el(
          "tbody",
          { key: session ? `session ${session}` : members[0].key, class: { session } },
          session && sessionLine(members),
          members.map(runLine),
        );
      }),
    ),
  );
}

function sessionLine(members) {
  const [{ session_id }] = members;
  const link = el("a", { href: href({ view: "runs", session: session_id }) }, session_id);
  const attributes = { colspan: Object.keys(COLUMNS).length, scope: "rowgroup" };
  return el(
    "tr",
    el("th", attributes, "Session ", link, el("span.quiet", ` · ${many(members.length, "run")}`)),
  );
}

const addressOf = (run) => href({ view: "timeline", run: run.run_id, key: run.key });

function identity(run) {
  const agents = (run.agents?.split("\n") ?? []).filter((it) => !run.name?.includes(it)).join(", ");
  return el(
    "a.run",
    { href: addressOf(run), title: joined(run.name, agents, run.run_id, ...(run.labels ?? [])) },
    el("b", run.name || "(no name)", agents && el("span.quiet", ` · ${agents}`)),
    el("span.name.quiet", el("span.id", run.run_id), run.labels?.map((it) => ` · ${it}`)),
  );
}

const AWAITED = new Map(
  Object.entries({ uncertain: "effect in doubt", approval: "for approval", start: "for its start" }),
);

const awaited = (kind) => kind && (AWAITED.get(kind) ?? `for a ${kind}`);

function standing(run) {
  const incomplete = run.complete === false && run.status !== "running";
  const cause = run.status === "failed" ? run.error_type : awaited(run.waiting_for);
  return [
    badge(run.status),
    incomplete ? el("div", chip("incomplete", "warn")) : cause && el("div.name.cause", cause),
  ];
}

const runLine = (run) =>
  el(
    "tr.linked",
    { key: run.key, onClick: (event) => !event.target.closest("a") && go(addressOf(run)) },
    Object.values(COLUMNS).map(([, classes, cell]) => el("td", { class: classes }, cell(run))),
  );
