// The controls above the list of runs. Each is a field of the address.

import { el } from "./dom.js";
import { searchBox, select, toggle } from "./parts.js";
import { amend, href, route } from "./route.js";
import { spaced } from "./words.js";

const RANGES = [
  ["", "Any time"],
  ["1h", "Last hour"],
  ["6h", "Last 6 hours"],
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["between", "Between…"],
];
const STATUSES = [
  "running",
  "completed",
  "failed",
  "interrupted",
  "paused",
  "waiting",
  "parked",
  "cancelled",
  "queued",
  "scheduled",
];
const FLAGS = {
  resumed: "Resumed",
  findings: "Findings",
  drops: "Drops",
  incomplete: "Incomplete",
};
const FIELDS = ["q", "range", "since", "until", "workflow", "status", "label", "session", "trouble"];
const FILTERS = [...FIELDS, "version", ...Object.keys(FLAGS)];

export const isFiltered = () => FILTERS.some((name) => route.value[name]);

/** As the server takes them. To it, `version` is that of its last answer. */
export function filters() {
  const { version, range, ...rest } = Object.fromEntries(FILTERS.map((it) => [it, route.value[it]]));
  // A time that was typed into the address may lack a zone, or be a day alone.
  for (const name of ["since", "until"]) rest[name] &&= new Date(rest[name]).toJSON() ?? rest[name];
  return { ...rest, release: version, range: range === "between" ? null : range };
}

const set = (fields) => amend({ ...fields, page: null });

function choice(name, title, any, options) {
  const value = route.value[name] ?? "";
  const known = !value || options.some(([it]) => it === value);
  const offered = [["", any], ...(known ? [] : [[value, value]]), ...options];
  return select(title, value, offered, (chosen) => set({ [name]: chosen }));
}

/** The text is the field's own until it is entered, as the page is drawn again while one types. */
const entry = (name, value, attributes) =>
  el("input.filter", {
    ...attributes,
    key: `${name} ${value}`,
    defaultValue: value,
    onChange: (event) => set({ [name]: event.target.value.trim() }),
  });

/** The address has UTC, so that it means the same to whoever is sent it. */
function timeEntry(name, title) {
  const date = new Date(route.value[name]);
  const local = new Date(date - date.getTimezoneOffset() * 60000).toJSON()?.slice(0, 16) ?? "";
  return el("input.filter", {
    type: "datetime-local",
    "aria-label": title,
    defaultValue: local,
    onChange: (event) => set({ [name]: new Date(event.target.value).toJSON() }),
  });
}

export function filterBar(choices, onEnter) {
  const { q = "", since, until, label = "", session = "" } = route.value;
  const range = since || until ? "between" : (route.value.range ?? "");
  const plain = (values) => values.map((it) => [it, it]);
  const troubles = [["any", "Any trouble"], ...choices.trouble.map((it) => [it, spaced(it)])];
  const labelled = { "aria-label": "Label", placeholder: "Label: name=value", list: "labels" };
  return [
    el(
      "div.toolbar.filters",
      searchBox({
        placeholder: "Search by id, name, label or error",
        "aria-label": "Search runs",
        value: q,
        onInput: (event) => set({ q: event.target.value }),
        onKeydown: (event) => event.key === "Enter" && (event.preventDefault(), onEnter()),
      }),
      select("Last activity", range, RANGES, (it) => set({ range: it, since: null, until: null })),
      range === "between" && [timeEntry("since", "From"), "and", timeEntry("until", "To")],
      choice("workflow", "Workflow", "Any workflow", plain(choices.workflow)),
      choice("status", "Status", "Any status", plain(STATUSES)),
      choice("version", "Version", "Any version", plain(choices.release)),
    ),
    el(
      "div.toolbar.filters",
      entry("label", label, labelled),
      el(
        "datalist",
        { id: "labels" },
        choices.label.map((value) => el("option", { value })),
      ),
      entry("session", session, { "aria-label": "Session", placeholder: "Session" }),
      choice("trouble", "Trouble", "Trouble or not", troubles),
      Object.entries(FLAGS).map(([flag, words]) =>
        toggle(words, Boolean(route.value[flag]), () =>
          set({ [flag]: route.value[flag] ? null : "1" }),
        ),
      ),
      isFiltered() && el("a", { href: href({ view: "runs" }) }, "Clear the filters"),
    ),
  ];
}
