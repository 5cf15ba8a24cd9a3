// What `noetic-otel why` says, with the way to each span that it names.

import { usePart } from "./data.js";
import { component, el } from "./dom.js";
import { badge, chip, failure, icon, loading, prose, shortList, stepPath } from "./parts.js";
import { within } from "./route.js";
import { cost, joined, spaced } from "./words.js";

const TONES = new Map(
  Object.entries({
    failed: "bad",
    killed: "bad",
    exited: "bad",
    stopped: "warn",
    waits: "waiting",
    trouble: "warn",
    fine: "good",
  }),
);

/** Above the timeline of a run that has stopped short. */
export const whyLine = component(["run"], (props) => {
  const stopped = () => !["completed", "running"].includes(props.run.summary.status);
  const answer = usePart(
    "why",
    () => props.run,
    () => (stopped() ? {} : null),
  );
  return () => {
    const { lines, stops } = (stopped() && answer.value.value) || {};
    if (!lines?.length) return null;
    // A second line with no topic of its own has the error, or the deadline.
    const [{ topic, text: first }, next] = lines;
    const text = joined(first, next && !next.topic && next.text);
    return el(
      `p.why-line.${TONES.get(topic) ?? "plain"}`,
      el("b", topic),
      el("span.name", { title: text }, text),
      stops[0] && el("a", { href: within("timeline", { span: stops[0].place.span_id }) }, "Go there"),
      el("a", { href: within("why") }, "More"),
    );
  };
});

export const why = component(["run"], (props) => {
  const answer = usePart("why", () => props.run);
  return () => {
    const { value, error } = answer.value;
    if (!value) return error ? failure(error) : loading();
    const { lines, next, stops, troubles } = value;
    const line = ({ topic, text }) => [
      el("dt", { class: TONES.get(topic) }, topic),
      el("dd", prose(text)),
    ];
    const command = (it) => el("div.command", el("pre", it.command), el("p.quiet", it.purpose));
    return el(
      "div.scroller",
      el(
        "div.column.why",
        el("section.card", el("dl.account", lines.map(line))),
        stops.length > 0 && card("Where it stopped", shortList({ items: stops, draw: stopLine })),
        troubles.length > 0 && card("Trouble", shortList({ items: troubles, draw: troubleLine })),
        next.length > 0 && card("What to do next", next.map(command)),
      ),
    );
  };
});

const card = (title, content) => el("section.card", el("header", el("h2", title)), content);

const toSpan = (span, ...content) =>
  el("a.step", { href: within("timeline", { span }) }, content, icon("arrow"));

const stopLine = ({ state, place }) =>
  toSpan(place.span_id, el("b.name", place.name), stepPath(place.path), badge(state));

const troubleLine = (it) =>
  toSpan(
    it.span_id,
    chip(spaced(it.kind), "warn"),
    el("span.words", prose(it.message)),
    el("span.quiet.number", it.cost.seconds || it.cost.cost_usd ? cost(it.cost) : ""),
  );
