// The colours of the chosen runs: each run's own, or by the value of a field.

import * as format from "../core/format.js";
import * as state from "../core/state.js";
import { PALETTE, colorAt, nth } from "../core/theme.js";

const DISTINCT = 10; // the palette's first colours, which are the easiest to tell apart

let before = new Set();

/** The colour that a run has wherever it is free. It comes from the id alone. */
function slotOf(id) {
  let hash = 0;
  for (const letter of id) hash = Math.imul(hash ^ letter.codePointAt(0), 0x9e3779b1) >>> 3;
  return hash % DISTINCT;
}

function moved() {
  const entries = state.list("tint").map((entry) => entry.match(/^(\d+)\.(.+)/));
  return new Map(entries.filter(Boolean).map(([, slot, id]) => [id, slot % PALETTE.length]));
}

export const colorOf = (id) => PALETTE[moved().get(id) ?? slotOf(id)];

/** A newcomer whose colour is taken gets a free one. The address keeps that, for links and reloads. */
function byRun(ids) {
  const [known, slots, taken] = [moved(), new Map(), new Set()];
  const losers = [];
  for (const id of ids.toSorted((a, b) => before.has(b) - before.has(a))) {
    slots.set(id, known.get(id) ?? slotOf(id));
    if (taken.has(slots.get(id))) losers.push(id);
    taken.add(slots.get(id));
  }
  const free = [...PALETTE.keys()].filter((slot) => !taken.has(slot));
  for (const id of losers) slots.set(id, free.shift() ?? slots.get(id));
  before = new Set(ids);
  const tint = ids
    .filter((id) => slots.get(id) !== slotOf(id))
    .map((id) => `${slots.get(id)}.${id}`);
  if (String(tint.sort()) !== String(state.list("tint")))
    state.keep({ tint: tint.length ? tint : null });
  return (run) => ({ color: PALETTE[slots.get(run.run_id)] });
}

/** Numbers take the ramp, in their order. Other values take the palette. */
function byValue(runs, field) {
  const valueOf = (run) => (field === "run:group" ? run.run_group : run.cells.at(-1));
  const values = [...new Set(runs.map(valueOf))].filter((value) => value != null);
  const isRamp = values.every((value) => typeof value === "number");
  values.sort(isRamp ? (a, b) => a - b : (a, b) => format.naturally(String(a), String(b)));
  return (run) => {
    const [value, name] = [valueOf(run), format.label(field)];
    if (value == null) return { color: colorAt(null), label: `no ${name}`, rank: values.length };
    const rank = values.indexOf(value);
    const color = isRamp ? colorAt(rank / (values.length - 1 || 1)) : nth(rank);
    return { color, label: `${name}=${format.whole(value)}`, rank };
  };
}

/** Gives the runs by their ids, each with a `name` and `color`, and by a field a `label` too. */
export function colored(runs, field) {
  const paint = field ? byValue(runs, field) : byRun(runs.map((run) => run.run_id));
  const namesakes = Map.groupBy(runs, (run) => run.name);
  const nameOf = ({ run_id, name }) =>
    namesakes.get(name).length > 1 ? `${name} (${run_id})` : name;
  return new Map(runs.map((run) => [run.run_id, { name: nameOf(run), ...paint(run) }]));
}
