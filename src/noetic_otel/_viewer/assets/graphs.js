// The panels that have axes: values over time, a run's lanes, and the ledger's moments.

import { between } from "./axis.js";
import { clamp, component, el, percent, ref } from "./dom.js";
import { STATES, lookOf, stepPath } from "./parts.js";
import { amend, route } from "./route.js";
import { scaleOf, tickLabel, ticksOf } from "./scale.js";
import { duration, figure, inUnit, joined, moment } from "./words.js";

const TONES = { completed: "good", failed: "bad", interrupted: "warn", waiting: "hue-1" };
const COLOURS = 8;
const DAY = 86400e3;

/** Outcomes keep their colours, and other lines take the next of the palette. */
function coloursOf(names) {
  const outcomes = names.every((name) => lookOf(name) !== "note");
  const tone = (name, at) => (outcomes ? (TONES[name] ?? lookOf(name)) : `hue-${at % COLOURS}`);
  return new Map(names.map((name, at) => [name, tone(name, at)]));
}

/** Round values from 0 to just above the highest. */
function levelsFor(highest, whole, most = 4) {
  const rough = Math.max(highest || 1, whole ? most : 0) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((it) => it * power >= rough * 0.999);
  const steps = Math.max(1, Math.ceil(highest / step - 1e-9));
  return Array.from({ length: steps + 1 }, (_, at) => at * step);
}

const legend = (colours) =>
  el(
    "figcaption",
    Array.from(colours, ([name, tone]) => el(`span.${tone}`, el("i"), el("span.name", name))),
  );

/** The frame of a graph. `marks` are pairs of a place from 0 to 1 and its label. */
function plot({ levels, unit, marks, colours, ...attributes }, ...drawn) {
  const level = (value) =>
    el(
      "div.level",
      { style: { bottom: percent(value / levels.at(-1)) } },
      el("span", value ? inUnit(value, unit) : "0"),
    );
  const mark = ([place, words]) => el("span.mark", { style: { left: percent(place) } }, words);
  return el(
    "figure.graph",
    el("div.field", attributes, levels.map(level), marks.map(mark), drawn),
    legend(colours),
  );
}

const lines = (paths) =>
  el(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
    paths.map(([tone, d]) => el(`path.${tone}`, { d })),
  );

/** A few times that are round in the reader's time zone. */
function timeMarks(start, end, room) {
  const minutes = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((it) => it * 60e3);
  const steps = [1e3, 2e3, 5e3, 10e3, 15e3, 30e3, ...minutes];
  const rough = (end - start) / room;
  const step = steps.find((it) => it >= rough) ?? Math.ceil(rough / DAY) * DAY;
  const shift = new Date(end).getTimezoneOffset() * 60e3;
  const marks = [];
  for (let at = Math.ceil((start - shift) / step) * step + shift; at < end; at += step) {
    const date = new Date(at);
    const clock = { hourCycle: "h23", timeStyle: step < 60e3 ? "medium" : "short" };
    const words =
      (at - shift) % DAY
        ? date.toLocaleTimeString(undefined, clock)
        : date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
    marks.push([(at - start) / (end - start), words]);
  }
  return marks.filter(([place]) => place < 0.96);
}

export function graph({ panel: { unit, bars, width }, rows, range: { interval, ...range } }) {
  const start = Math.floor(range.start / interval) * interval;
  const end = (Math.floor(range.end / interval) + 1) * interval;
  const x = (time) => (time - start) / (end - start);
  const byName = Map.groupBy(rows, ([, name]) => name);
  const colours = coloursOf([...byName.keys()].sort());
  const byTime = Map.groupBy(rows, ([time]) => time);
  const heights = Array.from(byTime.values(), (points) =>
    points.reduce((most, [, , value]) => (bars ? most + value : Math.max(most, value)), 0),
  );
  const levels = levelsFor(Math.max(...heights), unit === "count");
  const y = (value) => value / levels.at(-1);

  function column([time, points]) {
    const told = points.map(([, name, value]) => `${name}: ${inUnit(value, unit)}`);
    const side = bars ? "height" : "bottom";
    return el(
      bars ? "div.stack" : "div.dots",
      { style: between(x(time), x(time + interval)), title: [moment(time), ...told].join("\n") },
      points.map(([, name, value]) =>
        el(`i.${colours.get(name)}`, { style: { [side]: percent(y(value)) } }),
      ),
    );
  }
  const line = ([name, points]) => [
    colours.get(name),
    `M${points.map(([time, , value]) => `${x(time + interval / 2)} ${1 - y(value)}`).join("L")}`,
  ];
  return plot(
    { levels, unit, colours, marks: timeMarks(start, end, width * 0.7) },
    !bars && lines(Array.from(byName, line)),
    Array.from(byTime, column),
  );
}

export const moments = component(["columns", "rows"], (props) => {
  const hovered = ref(null);
  return () => {
    const { columns, rows } = props;
    const last = rows.at(-1)[0];
    const levels = levelsFor(Math.max(...rows.flatMap((row) => row.slice(1))), true);
    const tones = ["hue-0", "bad"];
    // Each value holds until the next moment, so the last needs room too.
    const x = (at) => at / (last + 1);
    const stairs = (tone, at) => [
      tone,
      `M0 1${rows.map((row) => `H${x(row[0])}V${1 - row[at + 1] / levels.at(-1)}`).join("")}H1`,
    ];
    function pointed(event) {
      const box = event.currentTarget.getBoundingClientRect();
      return clamp(Math.floor(((event.clientX - box.left) / box.width) * (last + 1)), 0, last);
    }
    const typed = /^ *\d+ *$/.test(route.value.moment) ? Number(route.value.moment) : last;
    const band = (kind, at) => el(`div.${kind}`, { style: between(x(at), x(at + 1)) });
    const marks = levelsFor(last, true, 12).filter((at) => at <= last);
    return plot(
      {
        levels,
        unit: "count",
        colours: new Map(tones.map((tone, at) => [columns[at + 1], tone])),
        marks: marks.map((at) => [x(at + 0.5), figure(at)]),
        class: "choosing",
        title: hovered.value === null ? undefined : `Moment ${figure(hovered.value)}`,
        onPointermove: (event) => (hovered.value = pointed(event)),
        onPointerleave: () => (hovered.value = null),
        onClick: (event) => amend({ moment: String(pointed(event)) }),
      },
      hovered.value !== null && band("hovered", hovered.value),
      band("chosen", Math.min(typed, last)),
      lines(tones.map(stairs)),
    );
  };
});

const REPLAYED_FAILURE = "replayed failure";
const barOf = (state) => (state === REPLAYED_FAILURE ? "replayed.of-failure" : lookOf(state));

/** As in a run's timeline, the wait between two attempts is cut down to a narrow break. */
export function lanes({ rows }) {
  const origin = rows.reduce((first, [, time]) => Math.min(first, time), Infinity);
  const bars = rows.map(([lane, start, stop, state]) => ({
    lane,
    state,
    start: start - origin,
    stop: stop - origin,
  }));
  const attempts = bars.filter((bar) => bar.lane === "Attempts");
  attempts.forEach((attempt, at) => (attempt.number = at + 1));
  for (const bar of bars) {
    bar.attempt = bar.number ?? attempts.findLast((it) => it.start <= bar.start)?.number ?? 0;
  }
  const scale = scaleOf({ attempts, rows: bars });
  const ticks = scale.segments.flatMap((segment) => ticksOf(segment, [0, 1], 900));
  const drawn = ({ lane, state, start, stop, attempt, number }) =>
    el(`span.bar.${barOf(state)}`, {
      style: between(scale.place(attempt, start), scale.place(attempt, stop)),
      title: joined(
        number ? `Attempt ${number}` : lane,
        state,
        moment(origin + start),
        duration(Math.max(0, stop - start) / 1000),
      ),
    });
  const looks = new Set(bars.map((bar) => barOf(bar.state)));
  return el(
    "figure.lanes",
    el(
      "div.grid",
      el(
        "div.rules",
        ticks.map(([place, time]) =>
          el("span", { style: { left: percent(place) } }, tickLabel(time)),
        ),
        scale.segments
          .slice(1)
          .map((next, at) => el("i", { style: between(scale.segments[at].right, next.left) })),
      ),
      Array.from(
        Map.groupBy(bars, (bar) => bar.lane),
        ([lane, own]) => [
          stepPath(lane),
          el("div.track", own.map(drawn)),
        ],
      ),
    ),
    el(
      "figcaption",
      Object.entries({ ...STATES, [barOf(REPLAYED_FAILURE)]: REPLAYED_FAILURE }).map(
        ([look, word]) => looks.has(look) && el("span", el(`span.bar.${look}`), word),
      ),
    ),
  );
}
