// The timeline's heading, and the lines that run down from it: attempts, times, breaks and kills.

import { clamp, component, el, percent, ref } from "./dom.js";
import { icon, lookOf } from "./parts.js";
import { tickLabel, ticksOf } from "./scale.js";
import { duration, figure, joined } from "./words.js";

const INTERRUPTIONS = { kill: "killed", shutdown: "stopped", exit: "exited" };

/** How an attempt ended, in the word that `why` uses. */
export const endingOf = (attempt) => INTERRUPTIONS[attempt.interrupted_by] ?? attempt.outcome;

const interrupted = (segment) => segment.attempt?.outcome === "interrupted";

/** `view` is `{ scale, zoom, width, x }`, where `x` turns a place into a fraction of the track. */
export const axis = component(["view", "onZoom"], (props) => {
  const drag = ref(null);

  function fractionAt(event) {
    const box = event.currentTarget.getBoundingClientRect();
    return clamp((event.clientX - box.left) / box.width, 0, 1);
  }

  const pointer = {
    onPointerdown(event) {
      event.currentTarget.setPointerCapture(event.pointerId);
      drag.value = [fractionAt(event), fractionAt(event)];
    },
    onPointermove: (event) => drag.value && (drag.value = [drag.value[0], fractionAt(event)]),
    onPointerup() {
      const [from, to] = props.view.zoom;
      const ends = drag.value?.toSorted((a, b) => a - b);
      drag.value = null;
      if (ends?.[1] - ends?.[0] > 0.005) props.onZoom(ends.map((it) => from + it * (to - from)));
    },
    onDblclick: () => props.onZoom([0, 1]),
  };

  return () => {
    const { scale, zoom, width, x } = props.view;
    const ticks = scale.segments.flatMap((segment) => ticksOf(segment, zoom, width));
    return el(
      "div.axis",
      { ...pointer, title: "Drag to zoom in, and double-click to zoom out" },
      scale.segments.map((segment) => heading(segment, x)),
      ticks.map(([place, time]) =>
        el("span.tick", { style: { left: percent(x(place)) } }, tickLabel(time)),
      ),
      drag.value &&
        el("div.drag", { style: between(Math.min(...drag.value), Math.max(...drag.value)) }),
    );
  };
});

export const between = (left, right) => ({ left: percent(left), width: percent(right - left) });

/** How long the break before an attempt really was. */
export function waitBefore({ segments }, number) {
  const at = segments.findIndex((segment) => segment.attempt?.number === number);
  if (at < 1) return "";
  const waited = Math.max(0, segments[at].start - segments[at - 1].stop) / 1000;
  return `began ${duration(waited)} after attempt ${segments[at - 1].attempt.number}`;
}

function heading(segment, x) {
  const { attempt } = segment;
  if (!attempt || x(segment.right) < 0 || x(segment.left) > 1) return null;
  const facts = joined(
    `${figure(attempt.executed)} ran`,
    attempt.replayed && `${figure(attempt.replayed)} replayed`,
  );
  return el(
    `div.segment.${lookOf(attempt.outcome)}`,
    {
      style: between(Math.max(0, x(segment.left)), Math.min(1, x(segment.right))),
      title: joined(`Attempt ${attempt.number}`, endingOf(attempt), facts),
    },
    el("b", `Attempt ${attempt.number}`),
    el("span.facts", facts),
    el("span.ending", icon(lookOf(attempt.outcome)), endingOf(attempt)),
  );
}

/** The line of a kill or a shutdown, which runs through the rows of its own attempt only. */
export function cut({ scale, x }, attempt) {
  const segment = scale.segmentOf(attempt, 0);
  if (!interrupted(segment) || segment.attempt.number !== attempt) return null;
  const left = x(scale.place(attempt, segment.attempt.stop));
  return left >= 0 && left <= 1 && el("div.cut", { style: { left: percent(left) } });
}

export function backdrop({ scale, zoom, width, x }) {
  const line = (kind, place) =>
    el(`div.${kind}`, { style: { left: percent(clamp(x(place), -1, 2)) } });
  return el(
    "div.backdrop",
    { "aria-hidden": "true" },
    scale.segments.map((segment, at) => {
      const next = scale.segments[at + 1];
      const pause = next && between(clamp(x(segment.right), 0, 1), clamp(x(next.left), 0, 1));
      return [
        ticksOf(segment, zoom, width).map(([place]) => line("rule", place)),
        next && el("div.break", { style: pause }),
        interrupted(segment) &&
          line("kill", scale.place(segment.attempt.number, segment.attempt.stop)),
      ];
    }),
  );
}
