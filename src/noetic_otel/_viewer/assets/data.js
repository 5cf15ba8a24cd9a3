// Answers come from the server or, in a report, from the document itself.

import { onUnmounted, shallowRef, watch } from "./dom.js";
import { queryOf } from "./route.js";

const POLL_MS = 1000;
const BEHIND_MS = 5000;

export const isReport = document.getElementById("data-run") !== null;

const parsed = {};

export const embedded = (name) =>
  (parsed[name] ??= JSON.parse(document.getElementById(`data-${name}`).textContent));

function lacking(message) {
  throw { code: "NOT_IN_REPORT", message, hint: "Open the run with `noetic-otel ui` for that." };
}

const fromReport = {
  run: () => embedded("run"),
  ledger: () => embedded("ledger"),
  why: () => embedded("why"),
  effects: () => embedded("effects"),
  exchange: () => embedded("exchange"),
  find: ({ q }) =>
    Object.keys(embedded("texts")).filter((key) => embedded("texts")[key].includes(q.toLowerCase())),
  span({ span }) {
    const details = embedded("spans")[span];
    return { ...details, resource: embedded("resources")[details.resource] };
  },
  diff: ({ attempt_a = null, attempt_b = null }) =>
    embedded("diffs").find((it) => it.a.attempt === attempt_a && it.b.attempt === attempt_b) ??
    lacking("This report does not hold that comparison."),
};

export const locked = shallowRef(false);

export function unlock(token) {
  sessionStorage.setItem("token", token);
  locked.value = false;
}

export const hasToken = () => sessionStorage.getItem("token") !== null;

/** Resolves to `undefined` if the server says that nothing has changed. */
async function ask(name, query, signal) {
  if (isReport) return fromReport[name](query);
  const headers = hasToken() ? { authorization: `Bearer ${sessionStorage.getItem("token")}` } : {};
  const reply = await fetch(`api/${name}?${queryOf(query)}`, { headers, signal }).catch(() => {
    throw {
      code: "OFFLINE",
      message: "The viewer's server does not answer.",
      hint: "Trying again…",
    };
  });
  if (reply.status === 401) locked.value = true;
  if (reply.status === 204) return undefined;
  if (reply.ok) return reply.json();
  throw await reply.json().catch(() => ({
    message: `The viewer's server failed (${reply.status}).`,
    hint: "Its terminal says why.",
  }));
}

// For each answer on show that may be out of date, the last time at which it was not.
const doubted = new Map();

/** The time that the oldest figures on show are from, if that is a while ago. */
export const behindSince = shallowRef(null);

function takeStock() {
  const oldest = Math.min(...doubted.values());
  behindSince.value = Date.now() - oldest > BEHIND_MS && !document.hidden ? oldest : null;
}

if (!isReport) setInterval(takeStock, POLL_MS / 2);

/**
 * The answer to `query()`. The last one stays while the next loads; `asked` is what it answers.
 *
 * A new query abandons the request under way, after it has rested for `delay`. Nothing else does,
 * so an answer arrives however long it takes. The same query is asked again, one request at a time:
 * every second if `live`, for as long as it fails or is unfinished, and whenever `latest()` changes,
 * which gives the fields that move with the source.
 */
export function useAnswer(name, query, { live = false, delay = 0, latest = () => ({}) } = {}) {
  const after = () => JSON.stringify(latest());
  const state = shallowRef({});
  let cancel = () => {};
  let refresh = () => {};

  function start(wanted) {
    cancel();
    if (!wanted) return;
    const controller = new AbortController();
    let timer, version, busy;
    let [answered, rested, lagging] = [after(), 0, false];

    function askIn(pause) {
      busy = true;
      timer = setTimeout(poll, pause);
    }

    function settle(since) {
      if (since == null) doubted.delete(controller);
      else doubted.set(controller, since);
      takeStock();
    }

    cancel = () => (controller.abort(), clearTimeout(timer), settle(null), (refresh = () => {}));
    refresh = () => {
      if (!doubted.has(controller) && state.value.value) settle(Date.now());
      if (!busy) askIn(Math.max(0, rested - Date.now()));
    };

    async function poll() {
      if (document.hidden && version) return askIn(POLL_MS);
      const [began, asked] = [Date.now(), { ...wanted, ...latest() }];
      [busy, answered] = [true, after()];
      if (state.value.value && !doubted.has(controller)) settle(began);
      let value, error;
      try {
        value = await ask(name, { ...asked, version }, controller.signal);
      } catch (refusal) {
        error = refusal;
      }
      if (controller.signal.aborted) return;
      const last = state.value;
      if (error) {
        // What another query gave would pass for the answer to one that was refused.
        state.value = error.code === "BAD_QUERY" ? { error } : { ...last, error };
      } else if (value?.progress && last.value && !last.value.progress) {
        // While an index is being written, what it last gave is better than a progress bar.
        [lagging, version] = [true, undefined];
      } else if (value) {
        [lagging, version] = [value.behind > 0, value.version];
        if (lagging) settle(Date.now() - value.behind * 1000);
        state.value = { value, asked };
      } else if (last.error) {
        state.value = { value: last.value, asked };
      }
      const moved = answered !== after();
      if (!error && !lagging) settle(moved ? began : null);
      // A large live run must not keep the server busy all the time.
      const took = Date.now() - began;
      [busy, rested] = [false, Date.now() + took];
      if (isReport || error?.code === "BAD_QUERY") return;
      if (value?.unfinished) askIn(POLL_MS / 10);
      else if (error) askIn(POLL_MS);
      else if (live) askIn(Math.max(POLL_MS, 3 * took));
      else if (moved) askIn(took);
    }

    if (delay) askIn(delay);
    else poll();
  }

  watch(
    () => JSON.stringify(query()),
    () => start(query()),
    { immediate: true },
  );
  watch(after, () => refresh());
  onUnmounted(() => cancel());
  return state;
}

/** An answer about the run that `run()` gives, which follows it as it changes. */
export function usePart(name, run, query = () => ({}), options = {}) {
  const whole = () => query() && { run: run().summary.run_id, key: run().key, ...query() };
  return useAnswer(name, whole, { latest: () => ({ of: run().version }), ...options });
}
