// The lines of one chart. Only those of runs that have changed are fetched again.

import { Unreachable, ask } from "../core/api.js";

const POINTS = 30_000; // in one chart, shared among its lines
const RETRY = 5000; // milliseconds after an error

let queue = Promise.resolve();

/** Runs one request at a time, so that the top chart comes first. */
export const inTurn = (job) => (queue = queue.then(job, job));

/**
 * A `want` has the `question` for `Store.curves`, its `runs`, the `operands` of each expression,
 * the `xKey`, and `widest`, the most points that a line can use.
 */
export function source() {
  let held = { text: null, versions: new Map(), lines: [], serial: 0, error: null };

  function plan({ question, runs, operands, xKey, widest }) {
    const keys = [...question.key, ...operands.flat(), xKey];
    const lines = runs.length * (question.key.length + question.expressions.length);
    const share = Math.floor(POINTS / 2 ** Math.ceil(Math.log2(lines)));
    const points = Math.max(100, Math.min(widest, share));
    const isLong = runs.some((run) => keys.some((key) => run.keys.get(key)?.count > points));
    const between = isLong || question.superseded || question.by ? question.between : null;
    const whole = { ...question, points, between, for_drawing: true };
    const version = (run) =>
      JSON.stringify([
        ...[run.started_at, run.attempts, question.by && run.status],
        ...keys.map((key) => run.keys.get(key)),
      ]);
    const versions = new Map(runs.map((run) => [run.run_id, version(run)]));
    const stale = runs.filter(({ run_id }) => versions.get(run_id) !== held.versions.get(run_id));
    const text = JSON.stringify(whole);
    const isNew =
      text !== held.text ||
      (held.error && stale.length > 0) ||
      (question.by && (stale.length > 0 || versions.size !== held.versions.size));
    return { whole, text, versions, isNew, stale: isNew ? runs : stale };
  }

  async function fetchStale(want, node) {
    const { whole, text, versions, isNew, stale } = plan(want);
    if (!stale.length) return;
    const has = (keys) => stale.some((run) => keys.every((key) => run.keys.has(key)));
    const ids = stale.map((run) => run.run_id);
    const key = whole.key.filter((each) => has([each]));
    const expressions = whole.expressions.filter((_, at) => has(want.operands[at]));
    let [lines, error] = [[], null];
    try {
      node.classList.toggle("loading", Boolean(isNew));
      lines = await ask("curves", { ...whole, key, expressions, runs: ids });
    } catch (failure) {
      if (failure instanceof Unreachable) return;
      error = failure.message;
      setTimeout(() => held.error && held.versions.clear(), RETRY);
    } finally {
      node.classList.remove("loading");
    }
    const kept = isNew ? [] : held.lines.filter(({ id }) => versions.has(id) && !ids.includes(id));
    held = {
      text,
      question: whole,
      versions,
      lines: [...kept, ...lines],
      error,
      serial: held.serial + 1,
    };
  }

  /**
   * Gives the `lines` or an `error`, the `question` that they answer, and a `serial` that changes
   * with them. `current()` gives the want once its turn has come, or null if there is none by then.
   */
  return async (current, node) => {
    const turn = () => current() && fetchStale(current(), node);
    if (plan(current()).stale.length) await inTurn(turn);
    return held;
  };
}
