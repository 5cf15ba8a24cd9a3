// The run's side effects: what was asked, who approved it, how often it began, and how it ended.

import { longText } from "./content.js";
import { usePart } from "./data.js";
import { component, el } from "./dom.js";
import { chip, empty, failure, icon, loading, shortList, stepPath } from "./parts.js";
import { within } from "./route.js";
import { joined, moment, spaced } from "./words.js";

const TONES = new Map(
  Object.entries({ completed: "good", in_doubt: "bad", failed: "bad", waiting: "waiting" }),
);

export const effects = component(["run"], (props) => {
  const answer = usePart("effects", () => props.run);
  return () => {
    const { value, error } = answer.value;
    if (!value) return error ? failure(error) : loading();
    if (!value.length) {
      return empty("No side effects", el("p", "Every step that this run called is idempotent."));
    }
    return el(
      "div.scroller",
      el("div.column.effects", shortList({ items: value, first: 100, draw: card })),
    );
  };
});

function said({ request_id, answer, by, at, reason }) {
  if (!answer) return `no answer yet to ${request_id}`;
  return `${answer}${by ? ` by ${by}` : ""}, ${moment(at)}${reason ? `: ${reason}` : ""}`;
}

function card(it) {
  const began = ["never began", "began once"][it.began] ?? `began ${it.began} times`;
  const facts = [
    ["Called", moment(it.asked_at)],
    ["Arguments", it.arguments, true],
    ...it.answers.map((answer) => [answer.kind === "approval" ? "Approval" : "In doubt", said(answer)]),
    [it.ended === "in_doubt" ? "Last seen" : "Ended", it.ended_at && joined(moment(it.ended_at), it.error_type)],
    ["Result", it.result, true],
    ["Key", it.idempotency_key, true],
  ].filter(([, text]) => text != null);
  return el(
    "section.card.effect",
    el(
      "a.step",
      { href: within("timeline", { span: it.span }) },
      el("b.name", it.step_id),
      stepPath(it.path),
      chip(began, it.began > 1 ? "bad" : "plain"),
      chip(spaced(it.ended), TONES.get(it.ended)),
      icon("arrow"),
    ),
    el(
      "dl.account",
      facts.map(([name, text, raw]) => [
        el("dt", name),
        el("dd", raw ? el("code", longText({ text })) : longText({ text })),
      ]),
    ),
  );
}
