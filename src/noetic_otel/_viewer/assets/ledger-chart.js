// Entries held through the run, against the cap, with each drop and the exposure.

import { between, endingOf } from "./axis.js";
import { component, computed, el, percent } from "./dom.js";
import { figure } from "./words.js";

const COLUMNS = 1000;

/** An SVG path that holds each value until the next, with at most one step for each column. */
function stairs(points, last, top) {
  const columns = new Map();
  for (const [moment, value] of points) {
    const x = Math.round((moment / last) * COLUMNS);
    columns.set(x, Math.max(value, columns.get(x) ?? 0));
  }
  const steps = Array.from(columns, ([x, value]) => `H${x}V${100 - (value / top) * 100}`);
  return `M0 100${steps.join("")}H${COLUMNS}`;
}

function layOut({ history }) {
  const last = history.changes.length;
  const attemptAt = (at) => history.changes[at][2];
  const bands = [];
  for (let at = 0; at < last; at++) {
    if (attemptAt(at) !== bands.at(-1)?.attempt.number) {
      bands.push({ attempt: history.attempts.find((it) => it.number === attemptAt(at)), from: at });
    }
    bands.at(-1).to = at + 1;
  }
  const exposed = Object.entries(history.exposures).map(([at, it]) => [Number(at), it.count]);
  const most = [...history.held, ...exposed.map(([, count]) => count)].reduce(
    (a, b) => Math.max(a, b),
    1,
  );
  // A cap far above what was ever held would flatten the line.
  const caps = bands.map((it) => it.attempt.max_entries).filter((cap) => cap && cap <= most * 3);
  const top = Math.max(most, ...caps) * 1.2;
  const drops = new Map();
  for (const stay of history.stays) {
    if (!stay.left || stay.reason === "replaced") continue;
    const column = Math.round((stay.left / last) * 200);
    drops.set(column, { at: stay.left / last, costly: drops.get(column)?.costly || !stay.covered });
  }
  return {
    last,
    top,
    bands,
    drops: [...drops.values()],
    held: stairs(
      history.held.map((count, at) => [at + 1, count]),
      last,
      top,
    ),
    exposed: exposed.some(([, count]) => count) && stairs(exposed, last, top),
    sampled: exposed.length < last - history.first_drop + 1,
  };
}

function band({ attempt, from, to }, { last, top }) {
  const cap = attempt.max_entries;
  return el(
    "div.band",
    {
      class: { killed: attempt.outcome === "interrupted" },
      style: between(from && (from + 0.5) / last, Math.min(1, (to + 0.5) / last)),
    },
    el(
      "span",
      `Attempt ${attempt.number}`,
      attempt.outcome === "interrupted" && el("b", ` ${endingOf(attempt)}`),
    ),
    cap != null &&
      cap < top &&
      el(
        "div.cap",
        { style: { bottom: percent(cap / top) } },
        el("span", `max_entries ${figure(cap)}`),
      ),
  );
}

export const ledgerChart = component(["history", "moment", "onMove"], (props) => {
  const layout = computed(() => layOut(props));

  function point(event) {
    if (!event.buttons) return;
    const box = event.currentTarget.getBoundingClientRect();
    props.onMove(Math.round(((event.clientX - box.left) / box.width) * layout.value.last));
  }

  return () => {
    const { last, bands, drops, held, exposed, sampled } = layout.value;
    return el(
      "figure",
      el(
        "div.plot",
        { onPointerdown: point, onPointermove: point, "aria-hidden": "true" },
        el(
          "svg",
          { viewBox: `0 0 ${COLUMNS} 100`, preserveAspectRatio: "none" },
          el("path.area", { d: `${held}V100z` }),
          el("path.held", { d: held }),
          exposed && el("path.exposed", { d: exposed }),
        ),
        bands.map((it) => band(it, layout.value)),
        drops.map(({ at, costly }) =>
          el("i.drop", { class: { costly }, style: { left: percent(at) } }),
        ),
        el("div.now", { style: { left: percent(props.moment / last) } }),
      ),
      el(
        "figcaption",
        el("span", el("i.held"), "entries held"),
        exposed &&
          el("span", el("i.exposed"), sampled ? "steps exposed (sampled)" : "steps exposed"),
        drops.some((it) => it.costly) && el("span", el("i.drop.costly"), "drop"),
        drops.some((it) => !it.costly) && el("span", el("i.drop"), "covered drop"),
      ),
    );
  };
});
