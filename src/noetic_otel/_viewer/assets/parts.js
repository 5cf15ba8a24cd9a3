// Small pieces that several views share.

import { component, el, ref } from "./dom.js";
import { costParts, figure } from "./words.js";

const ICONS = {
  executed: "M3.5 8.5l3 3 6-7",
  replayed: "M3.2 6.5A5 5 0 1 1 3 9M2.8 2.8v3.9h3.9",
  rerun:
    "M2.5 7.5V7a2.5 2.5 0 0 1 2.5-2.5h8M11 2.5l2 2-2 2M13.5 8.5V9a2.5 2.5 0 0 1-2.5 2.5H3M5 13.5l-2-2 2-2",
  interrupted: "M9 1.5 3.5 9H8l-1 5.5L12.5 7H8z",
  waiting: "M5.5 3.5v9M10.5 3.5v9",
  failed: "M4 4l8 8M12 4l-8 8",
  cancelled: "M8 2.5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11zM4.2 11.8l7.6-7.6",
  skipped: "M3.5 8h9",
  running: "M5 3l8 5-8 5z",
  queued: "M8 2.5a5.5 5.5 0 1 0 0 11 5.5 5.5 0 0 0 0-11zM8 5v3l2 1.5",
  note: "M8 7.5v1",
  gap: "M2 8h2M7 8h2M12 8h2",
  warning: "M8 2.5 14 13H2zM8 6.5V9M8 11v.1",
  chevron: "M6 4l4 4-4 4",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5 14 14",
  theme: "M13.5 9.5a5.7 5.7 0 0 1-7-7 5.7 5.7 0 1 0 7 7z",
  keys: "M2 4h12v8H2zM5.5 9.5h5M4.5 6.7h.1M8 6.7h.1M11.5 6.7h.1",
  arrow: "M3 8h10M9 4l4 4-4 4",
  minus: "M3.5 8h9",
  plus: "M3.5 8h9M8 3.5v9",
};

export const icon = (name) =>
  el(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    el("path", { d: ICONS[name] ?? ICONS.note }),
  );

/** How a span came about, with the word for it. */
export const STATES = {
  executed: "executed",
  replayed: "replayed",
  rerun: "re-run",
  interrupted: "interrupted",
  waiting: "waiting",
  failed: "failed",
  cancelled: "cancelled",
  skipped: "not run",
  running: "running",
};

const LOOKS = new Map([
  ["completed", "executed"],
  ["paused", "waiting"],
  ["parked", "interrupted"],
  ["queued", "queued"],
  ["scheduled", "queued"],
  ["denied", "cancelled"],
  ["expired", "cancelled"],
  ...Object.keys(STATES).map((state) => [state, state]),
]);

/** The state whose colour and icon a run's status, or a span's outcome, is drawn with. */
export const lookOf = (status) => LOOKS.get(status) ?? "note";

export const badge = (status, words = status) =>
  el(
    `span.badge.${lookOf(status)}`,
    { class: { ok: status === "completed" } },
    icon(lookOf(status)),
    words,
  );

export const chip = (words, tone = "plain") => el(`span.chip.${tone}`, { title: words }, words);

export const stat = (label, value, detail = "", tone = "") =>
  el("div.stat", { class: tone }, el("dt", label), el("dd", el("b", value), el("span", detail)));

export function costStat(label, spent, tone = "") {
  const [first, ...rest] = costParts(spent);
  return stat(label, first, rest.join(" · "), tone);
}

export const notice = (tone, ...content) =>
  el(`div.notice.${tone}`, { role: "status" }, icon("warning"), el("div", content));

/** Our own sentences mark code with backquotes. */
export const prose = (text) =>
  text.split("`").map((piece, at) => (at % 2 ? el("code", piece) : piece));

export const empty = (title, ...content) => el("div.empty", el("h2", title), content);

export const failure = (error) => empty(error.message, el("p", prose(error.hint ?? "")));

export const loading = () => el("div.empty.loading", { role: "status" }, "Reading…");

export const indexing = ([stage, done, total]) =>
  empty(
    `${stage}…`,
    el("progress", total ? { value: done, max: total } : {}),
    el("p", "This is slow only the first time."),
  );

const PATH_END = 28;

/** One that is too long keeps its step's name, and the end of a key, which tells calls apart. */
export function stepPath(path) {
  const key = /#key:[^/]*$/.exec(path)?.[0] ?? "";
  const named = path.slice(0, path.length - key.length);
  const at = Math.max(0, named.lastIndexOf("/"), named.length - PATH_END);
  return el(
    "span.path.cut-middle",
    { title: path },
    el("span", named.slice(0, at)),
    el("span.kept.cut-start", el("bdi", named.slice(at))),
    key && el("span.cut-start", el("bdi", key)),
  );
}

export const searchBox = (attributes) =>
  el(
    "label.search",
    icon("search"),
    el("input", { type: "search", ...attributes }),
    el("kbd", "/"),
  );

export const focusSearch = () => document.querySelector(".search input")?.focus();

export const iconButton = (name, label, onClick, attributes = {}) =>
  el("button.square", { title: label, "aria-label": label, onClick, ...attributes }, icon(name));

export const toggle = (label, pressed, onClick) =>
  el("button.toggle", { "aria-pressed": pressed, onClick }, label);

/** `options` are pairs of a value and its label. */
export const select = (label, value, options, onChoose) =>
  el(
    "select",
    { "aria-label": label, onChange: (event) => onChoose(event.target.value) },
    options.map(([it, words]) => el("option", { value: it, selected: it === value }, words)),
  );

/** Draws the `first` items, and more on request. `wrap` may put them in an element of its own. */
export const shortList = component(["items", "draw", "first", "wrap"], (props) => {
  const added = ref(0);
  return () => {
    const shown = (props.first ?? 20) + added.value;
    const hidden = props.items.length - shown;
    const items = props.items.slice(0, shown).map((item) => props.draw(item));
    const more = el(
      "button.more",
      { onClick: () => (added.value += 500) },
      `Show more (${figure(hidden)} left)`,
    );
    return el("div", props.wrap?.(items) ?? items, hidden > 0 && el("p.step", more));
  };
});
