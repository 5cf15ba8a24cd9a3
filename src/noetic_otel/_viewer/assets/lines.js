// Draws the lines of the timeline: a span, a fold or a gap.

import { between, cut, waitBefore } from "./axis.js";
import { clamp, el, percent } from "./dom.js";
import { childrenOf, isInstant } from "./outline.js";
import { STATES, chip, icon } from "./parts.js";
import { duration, figure, joined, many, money } from "./words.js";

const DEEPEST_INDENT = 14;
const MOST_LANE_BARS = 120;
const MOST_CHIPS = 3;
const SCOPES = { "loop.iteration": "pass", "parallel.path": "path", "schedule.tick": "tick" };
const PREFIX =
  /^(step|replay|loop|parallel|conditional|spawn|schedule|with_context|decide|chat|execute_tool|invoke_agent|invoke_workflow|attempt\.start|channel\.warning) (.+)$/s;

const scopeWord = (row) => row.type === "scope" && SCOPES[row.name.split(" ", 1)[0]];

/** A name in two parts, of which the first is drawn fainter. */
export function nameParts(row) {
  if (row.type === "attempt") return ["", `Attempt ${row.attempt}`];
  if (scopeWord(row)) return ["", `${scopeWord(row)} ${row.number ?? ""}`];
  return PREFIX.exec(row.name)?.slice(1) ?? ["", row.name];
}

export function spanName(row, whole = false) {
  let [prefix, subject] = nameParts(row);
  // A long dotted name says the most at its end.
  if (!whole && /^[\w.]{40,}$/.test(subject) && subject.split(".").length > 3) {
    subject = `…${subject.split(".").slice(-2).join(".")}`;
  }
  const parts = [prefix && el("i", `${prefix} `), el("span", subject)];
  return el("span.name.of-span", { title: row.name }, parts);
}

const indent = (depth) => ({ paddingLeft: `${8 + Math.min(depth, DEEPEST_INDENT) * 14}px` });

/** Where a row's bar is in the track, or `null` if it is out of view. */
function extent(row, { scale, x }) {
  const [left, right] = [row.start, row.stop].map((time) => x(scale.place(row.attempt, time)));
  return right < 0 || left > 1 ? null : [Math.max(left, 0), Math.min(right, 1)];
}

/** A bar has a least width, and an interrupted one must not reach past the kill for it. */
function barStyle(row, [left, right]) {
  if (row.state !== "interrupted") return between(left, right);
  return { right: percent(1 - right), width: percent(right - left) };
}

export function spanLine({ row: at, depth, open }, tree, view, actions) {
  const row = tree.rows[at];
  const ends = extent(row, view);
  const closed = open === false;
  const inside = closed ? laneOf(tree.rows, at) : [];
  const twist = (event) => (event.stopPropagation(), actions.setOpen(at, !open));
  const look = row.type === "note" ? "note" : row.state;
  const sign = row.failed ? "failed" : look;
  const shape = { "of-failure": row.failed, lane: inside.length, frame: open && tree.wraps[at] };
  return [
    el(
      "div.label",
      { style: indent(depth) },
      el("span.twist", { onClick: twist }, open !== undefined && icon("chevron")),
      el(`span.state.${sign}`, { role: "img", "aria-label": STATES[sign] }, icon(sign)),
      spanName(row),
      closed && el("span.name.count", summary(row.end - at - 1, inside)),
    ),
    el(
      "div.track",
      cut(view, row.attempt),
      ends && el(`div.bar.${look}`, { class: shape, style: barStyle(row, ends) }),
      laneBars(inside, view, true),
      row.events?.map(([time, name]) =>
        eventMark(view.x(view.scale.place(row.attempt, clamp(time, row.start, row.stop))), name),
      ),
      ends &&
        caption(
          row,
          open,
          closed ? marksUnder(tree.rows, at, row.end) : row.marks,
          ends,
          view,
          actions,
        ),
    ),
  ];
}

/** What a closed row holds. */
function summary(spans, inside) {
  if (inside.length > 3 || !inside.length) return `+${figure(spans)}`;
  const names = inside.map((row) => nameParts(row)[1]).join(", ");
  return spans > inside.length ? `${names} +${figure(spans - inside.length)}` : names;
}

/** The steps to draw in a closed row's lane. Passes, paths and lone wrappers are seen through. */
function laneOf(rows, at) {
  const steps = (parent) => childrenOf(rows, parent).filter((it) => !isInstant(rows[it]));
  let found = steps(at);
  while (found.length === 1 && steps(found[0]).length) found = steps(found[0]);
  if (found.length <= MOST_LANE_BARS) {
    found = found.flatMap((it) =>
      rows[it].type === "scope" && steps(it).length ? steps(it) : [it],
    );
  }
  return found.map((it) => rows[it]);
}

/** Bars that would be too many to tell apart are joined, as long as their state is the same. */
function laneBars(rows, view, named) {
  const bars = [];
  const grain = rows.length > MOST_LANE_BARS ? 1 / MOST_LANE_BARS : -Infinity;
  const latest = {};
  for (const row of rows) {
    const ends = extent(row, view);
    const last = latest[row.state];
    if (ends && last && ends[0] - last.ends[1] < grain) {
      last.ends[1] = Math.max(last.ends[1], ends[1]);
    } else if (ends) {
      bars.push((latest[row.state] = { row, ends }));
    }
  }
  return bars.map(({ row, ends }, at) => {
    const alone =
      grain < 0 && !(bars[at + 1]?.ends[0] < ends[1]) && !(bars[at - 1]?.ends[1] > ends[0]);
    const [, name] = nameParts(row);
    const roomy = (ends[1] - ends[0]) * view.width > name.length * 6 + 10;
    const label = named && alone && roomy && el("span", name);
    return el(`div.bar.inner.${row.state}`, { style: between(...ends), title: row.name }, label);
  });
}

function eventMark(left, name) {
  if (left < 0 || left > 1) return null;
  return el("span.event", { style: { left: percent(left) }, title: name });
}

const remembered = new WeakMap();

/** A closed row or a fold tells of the remarks that it hides, with like ones counted. */
function marksUnder(rows, from, to) {
  const known = remembered.get(rows[from]);
  if (known?.to === to) return known.marks;
  const alike = new Map();
  for (let at = from; at < to; at++) {
    for (const [words, tone] of rows[at].marks ?? []) {
      if (tone === "plain" && (at > from || to > rows[from].end)) continue;
      const label = words.replace(/(?<!^ledger drop|^verdict): .*/s, "");
      const group = alike.get(label) ?? { words, tone, times: 0 };
      alike.set(label, { ...group, times: group.times + 1 });
    }
  }
  const marks = Array.from(alike, ([label, { words, tone, times }]) => [
    times > 1 ? `${label} ×${figure(times)}` : words,
    tone,
  ]);
  remembered.set(rows[from], { to, marks });
  return marks;
}

const TONES = ["bad", "warn", "good", "plain"];

/** Where a caption of that width fits: beside its bar and within the attempt, if it can. */
function sideFor(needed, [left, right], [start, end]) {
  return [
    [end - right >= needed, "after"],
    [left - start >= needed, "before"],
    [right - left >= needed * 1.6, "over"],
    [1 - right >= needed, "after"],
    [left >= needed, "before"],
    [right - left >= needed, "over"],
  ].find(([fits]) => fits)?.[1];
}

/** The least pressing marks give way to a count until the caption fits, and then the facts go. */
function beside([left, right], attempt, view, facts, marks = [], link = null) {
  const segment = view.scale.segmentOf(attempt, 0);
  const bounds = [segment.left, segment.right].map((place) => clamp(view.x(place), 0, 1));
  const sorted = marks.toSorted((a, b) => TONES.indexOf(a[1]) - TONES.indexOf(b[1]));
  let side, shown;
  function sideWith(figures) {
    const words = [figures, link && "from attempt 1", ...shown.map(([it]) => it)];
    const pixels = words.reduce((sum, it, at) => sum + (it ? it.length * (at ? 7 : 6.2) + 18 : 0), 0);
    return sideFor(pixels / view.width, [left, right], bounds);
  }
  for (let most = MOST_CHIPS; most >= 1 && !side; most--) {
    shown = sorted.slice(0, most);
    if (sorted.length > most) shown.push([`+${sorted.length - most}`]);
    side = sideWith(facts);
  }
  if (!side && shown.length && (side = sideWith(""))) facts = "";
  side ??=
    right - left > Math.max(left, 1 - right) ? "over" : left > 1 - right ? "before" : "after";
  const style =
    side === "after"
      ? { left: percent(right), right: 0 }
      : { left: 0, right: percent(1 - (side === "over" ? right : left)) };
  const content = [
    facts && el("span.facts", { title: facts }, facts),
    link,
    shown.map((mark) => chip(...mark)),
  ];
  return el(`div.caption.${side}`, { style }, content);
}

function caption(row, open, marks, ends, view, actions) {
  const timed = !isInstant(row) && row.state !== "replayed";
  // An open row's spending is on the rows below it.
  const spends = !open || row.call || row.type === "attempt";
  const facts = joined(
    timed && duration((row.stop - row.start) / 1000),
    spends && row.tokens && many(row.tokens, "token"),
    spends && money(row.usd),
    row.type === "attempt" && waitBefore(view.scale, row.attempt),
  );
  const follow = (event) => (event.stopPropagation(), actions.follow(row.source));
  const source =
    row.source != null &&
    el(
      "button.source",
      { onClick: follow, tabindex: -1, title: "Go to the span that produced this value (s)" },
      `from attempt ${actions.attemptOf(row.source)}`,
    );
  return beside(ends, row.attempt, view, facts, marks, source);
}

export function foldLine({ folded, depth }, tree, view) {
  const rows = folded.map((at) => tree.rows[at]);
  const word = scopeWord(rows[0]) || "span";
  const states = Map.groupBy(rows, (row) => row.state);
  const counts = Array.from(states, ([state, alike]) => `${figure(alike.length)} ${STATES[state]}`);
  const stop = rows.reduce((latest, row) => Math.max(latest, row.stop), 0);
  const ends = extent({ ...rows[0], stop }, view);
  const marks = marksUnder(tree.rows, folded[0], rows.at(-1).end);
  return [
    el(
      "div.label",
      { style: indent(depth) },
      el("span.twist", icon("plus")),
      el(
        "span.name",
        many(rows.length, `more ${word}`, word === "pass" ? "more passes" : undefined),
      ),
    ),
    el(
      "div.track",
      cut(view, rows[0].attempt),
      laneBars(rows, view, false),
      ends && beside(ends, rows[0].attempt, view, counts.join(", "), marks),
    ),
  ];
}

export function holeLine({ hole, depth }, tree, view) {
  const ends = view.scale.placeHole(hole).map((place) => clamp(view.x(place), 0, 1));
  return [
    el(
      "div.label",
      { style: indent(depth) },
      el("span.twist"),
      el("span.state", icon("gap")),
      el("span.name", hole.label),
    ),
    el(
      "div.track",
      cut(view, hole.attempt),
      el("div.bar.missing", { style: between(...ends) }),
      beside(ends, hole.attempt, view, hole.message),
    ),
  ];
}
