// One panel of a dashboard. Numbers, rankings and tables are here, and the rest in graphs.js.

import { el, percent } from "./dom.js";
import { graph, lanes, moments } from "./graphs.js";
import { badge, chip, notice, prose, shortList, stepPath } from "./parts.js";
import { amend, href, route } from "./route.js";
import { inUnit } from "./words.js";

const DRAW = { number, ranking, table, graph, timeline: lanes, moments };

const VERDICTS = new Map([
  ["worse", "bad"],
  ["better", "good"],
]);

/** It is Markdown, for Grafana, with the names of controls and columns between asterisks. */
const help = (text) => text.split("*").map((it, at) => (at % 2 ? el("em", it) : prose(it)));

export function panel({ panel: it, columns, rows, error }, range) {
  function body() {
    if (error) return notice("bad", "This panel's query failed. ", error);
    if (!rows.length && it.type !== "number") return el("p.nothing", it.empty ?? "None");
    return DRAW[it.type]({ panel: it, columns, rows, range });
  }
  const behind = () =>
    document.querySelector(`[data-panel="${CSS.escape(it.runs)}"]`)?.scrollIntoView();
  return el(
    `article.card.panel.of-${it.type}`,
    { key: it.title, "data-panel": it.title, style: { "--width": it.width } },
    el(
      "header",
      el("h3", it.title),
      el(
        "details.about",
        { name: "about" },
        el("summary", { "aria-label": `About ${it.title}` }, "?"),
        el(
          "div.card",
          el("p", help(it.means)),
          el("p", el("b", "What to do: "), help(it.action)),
          it.runs && el("p", el("button.more", { onClick: behind }, `Go to ${it.runs}`)),
        ),
      ),
    ),
    body(),
  );
}

function number({ panel: { unit, warn_at, empty }, rows }) {
  const value = rows[0]?.[0] ?? null;
  const warn = warn_at !== null && value >= warn_at;
  const words = value !== null ? inUnit(value, unit) : empty === "0" && unit === "usd" ? "$0" : empty;
  return el("p.value", { class: { warn, long: value !== null && unit === "time" } }, words);
}

function ranking({ panel: { unit }, rows }) {
  const most = Math.max(rows[0][1], unit === "share" ? 1 : 0);
  return el(
    "ol.ranks",
    rows.map(([name, value]) =>
      el(
        "li",
        el("span.name", { title: name }, name),
        el("span.figure", inUnit(value, unit)),
        el("i", { style: { width: percent(value / most) } }),
      ),
    ),
  );
}

function table({ panel: { columns, height }, rows }) {
  const shown = columns.filter((column) => !column.hidden);
  const aligned = ({ unit, link }) => ({
    figure: link === "moment" || !["text", "path", "state", "time"].includes(unit),
    roomy: unit === "path",
    wraps: unit === "time",
  });
  const line = (values) => {
    const row = Object.fromEntries(columns.map(({ title }, at) => [title, values[at]]));
    return el(
      "tr",
      shown.map((column) => el("td", { class: aligned(column) }, cell(column, row))),
    );
  };
  const heads = shown.map((column) => el("th", { class: aligned(column) }, column.title));
  return el(
    "div.rows",
    { style: { maxHeight: `${height * 36}px` }, tabindex: 0 },
    shortList({
      items: rows,
      first: 100,
      draw: line,
      wrap: (lines) => el("table", el("thead", el("tr", heads)), el("tbody", lines)),
    }),
  );
}

function cell({ title, unit, link }, row) {
  const value = row[title];
  if (value === null) return "";
  if (link === "run") {
    const chosen = { source: route.value.source, run_id: value, run: row.run_key };
    const address = href({ view: "dashboards", board: "one-run", ...chosen });
    return el("a.id", { href: address, title: value }, value);
  }
  if (link === "trace") {
    const address = href({ view: "timeline", run: row.run_id, key: row.run_key, span: row.span_id });
    return el("a.id", { href: address, title: "Open the timeline" }, value.slice(0, 8));
  }
  if (link === "moment") return el("button.more", { onClick: () => amend({ moment: value }) }, value);
  if (unit === "path") return stepPath(value);
  if (unit === "state") return VERDICTS.has(value) ? chip(value, VERDICTS.get(value)) : badge(value);
  return unit === "text" ? el("span.name", { title: value }, value) : inUnit(value, unit);
}
