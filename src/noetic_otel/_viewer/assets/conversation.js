// The whole exchange with the models, across attempts and a session's turns, up to any span.

import { errorNotice, part } from "./content.js";
import { usePart } from "./data.js";
import { component, computed, el, ref } from "./dom.js";
import { STATES, badge, empty, failure, loading, notice } from "./parts.js";
import { href, route, within } from "./route.js";
import { clockTime, figure, joined, many } from "./words.js";

const SHOWN = 200;

export const conversation = component(["run"], (props) => {
  const answer = usePart("exchange", () => props.run);
  const limit = ref(SHOWN);
  const places = computed(() => new Map(props.run.rows.map((row, at) => [row.key, at])));
  const cut = () => props.run.rows[places.value.get(route.value.span)];
  const toEnd = ({ el: it }) => cut() && (it.scrollTop = it.scrollHeight);

  return () => {
    const { value, error } = answer.value;
    if (!value) return error ? failure(error) : loading();
    const { turns, entries: all } = value;
    if (!all.length) return empty("No conversation", el("p", "This run called no model or tool."));
    const before = (it) => it.turn < turns.length - 1 || places.value.get(it.span) < cut().end;
    const entries = cut() ? all.filter(before) : all;
    const first = Math.max(0, entries.length - limit.value);
    const shown = entries.slice(first);
    const several = new Set(all.map((it) => it.agent)).size > 1;
    const calls = new Set(all.map((it) => it.turn === turns.length - 1 && it.under).filter(Boolean));
    return el(
      "div.scroller",
      { key: route.value.span, onVnodeMounted: toEnd },
      el(
        "div.column.talk",
        !all.some((it) => it.type === "message") &&
          notice(
            "plain",
            "These spans hold no messages. Turn on ",
            el("code", "capture_content"),
            ", or the like in the library that made them, to see what was said.",
          ),
        value.stored &&
          el("p.quiet", "From the agent's log in the store, without its instructions and context layers."),
        value.unfinished && el("p.quiet", "Reading the session's earlier turns…"),
        first > 0 &&
          el(
            "button.load",
            { onClick: () => (limit.value += SHOWN) },
            `Show earlier (${figure(first)} left)`,
          ),
        shown.map((it, at) => [
          divider(it, shown[at - 1], turns, calls.size > 1),
          entry(it, first + at, turns, several),
        ]),
        cut() &&
          el(
            "p.divider",
            el("span", `Up to ${cut().name} · `, el("a", { href: within("conversation") }, "Show all")),
          ),
      ),
    );
  };
});

/** Each call of an agent is a conversation of its own, which is named if the run has several. */
function divider({ turn, attempt, under }, previous, turns, named) {
  const goesOn = previous?.turn === turn && previous.attempt === attempt;
  if (goesOn && previous.under === under) return null;
  const words = joined(
    !goesOn && turns.length > 1 && `Run ${turns[turn].run}`,
    !goesOn && attempt > 1 && `Attempt ${attempt}`,
    named && under,
  );
  return words && el("p.divider", el("span", words));
}

function entry(it, key, turns, several) {
  if (it.type === "missing") {
    const words = `${many(it.count, "earlier message")} that no span here holds`;
    return el("p.missing", { key }, `The next call also sent ${words}.`);
  }
  const at = (view) =>
    it.turn === turns.length - 1
      ? within(view, { span: it.span })
      : href({ view, ...turns[it.turn], span: it.span });
  const title = { message: it.role, tool: ["tool ", el("code", it.name)], call: it.name }[it.type];
  const texts = Object.entries({ arguments: it.arguments, result: it.result });
  return el(
    `article.message.${it.type}-entry`,
    {
      key,
      "data-role": it.role ?? it.type,
      "data-state": it.state,
      style: { marginLeft: `${Math.min(it.depth, 6) * 24}px` },
    },
    el(
      "header",
      el("h3", title, several && it.agent && ` · ${it.agent}`),
      it.state && it.state !== "completed" && badge(it.state, STATES[it.state] ?? it.state),
      el("span.spacer"),
      el("a.cut-here", { href: at("conversation") }, "Up to here"),
      el("a", { href: at("timeline"), title: "Open its span" }, clockTime(it.time)),
    ),
    it.parts?.map(part),
    texts.map(([type, text]) => text != null && part({ type, text })),
    it.error && errorNotice(it.error, true),
  );
}
