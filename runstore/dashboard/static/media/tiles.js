// What a key's card holds: a tile for each run, or for tables one that all runs share.
//
// An entry is a run's row of the media index, with the run's `name` and `color`.

import { ask } from "../core/api.js";
import { changes, clipped, fill, h, swatch } from "../core/dom.js";
import { count, shorten } from "../core/format.js";
import { owned } from "../core/pointing.js";
import * as state from "../core/state.js";
import * as theme from "../core/theme.js";
import * as listing from "../runs/listing.js";
import { heatMap } from "./histograms.js";
import { samples } from "./samples.js";
import { render } from "./values.js";

const AT_FIRST = 8; // values of one run and step

/** Gives a function that runs `job`. While it does, only the last call waits. */
function oneAtATime(job) {
  let [waiting, busy] = [null, false];
  return async (...given) => {
    waiting = given;
    if (busy) return;
    busy = true;
    try {
      while (waiting) await job(...([given, waiting] = [waiting, null])[0]);
    } finally {
      busy = false;
    }
  };
}

/** A run's `step` at or before the one wanted, its `total` of values, and `where` some of them are. */
function located({ run_id: run, key, steps, counts, versions }, wanted) {
  const at = Math.max(
    0,
    steps.findLastIndex((each) => each <= wanted),
  );
  const [step, total, version] = [steps[at], counts[at], versions[at]];
  const length = state.list("every").includes(key) ? total : Math.min(total, AT_FIRST);
  return {
    step,
    total,
    wheres: Array.from({ length }, (_, number) => ({ run, key, step, number, version })),
  };
}

const rest = (key, { total, wheres }) =>
  total > wheres.length &&
  h(
    "button",
    { onclick: () => state.toggle("every", key) },
    `Show all ${count(total)} of this step`,
  );

const valueAt = (where) => ask("value", { ...where, whole: true });

const failure = (error) => h("p.note.error", error.message);

export function tile({ run_id, key, kind }, isNamed) {
  const [head, body, headChanged, valueChanged] = [h("header"), h(".values"), changes(), changes()];
  const heat = kind === "histogram" && heatMap(run_id, key);

  async function show(entry, wanted) {
    const found = located(entry, wanted);
    const { step, wheres } = found;
    if (isNamed && headChanged(entry.name, entry.color, step, wanted)) {
      const link = h(
        "a",
        { href: listing.runLink(run_id), title: entry.name },
        clipped(entry.name),
      );
      fill(
        head,
        swatch(entry.color),
        link,
        step !== wanted && h("span.muted", `step ${count(step)}`),
      );
    }
    if (heat) heat.node.hidden = entry.steps.length < 2;
    if (heat && !heat.node.hidden)
      await heat.show(
        entry.versions.reduce((a, b) => a + b),
        step,
      );
    if (!valueChanged(wheres, found.total, theme.current())) return;
    const one = (where) =>
      valueAt(where)
        .then((value) => render(value, where))
        .catch((error) => (valueChanged(null), failure(error)));
    fill(body, await Promise.all(wheres.map(one)), rest(key, found)).dataset.step = step;
  }

  const node = h("figure", owned(head, [run_id]), heat && heat.node, body);
  return { node, show: oneAtATime(show) };
}

/** The tables of all `entries`, at each of some steps. */
export function tables(key) {
  const [table, others, changed] = [samples(key), h(".values"), changes()];
  let held = new Map();

  async function show(entries, steps) {
    const found = entries.flatMap((entry) =>
      steps.map((step, at) => ({ entry, at, ...located(entry, step) })),
    );
    const wanted = new Map();
    for (const { entry, at, step, total, wheres } of found)
      for (const where of wheres) {
        const parts = [
          entries.length > 1 && shorten(entry.name, 24),
          `step ${count(step)}`,
          total > 1 && `no. ${where.number + 1}`,
        ];
        const label = parts.filter(Boolean).join(" · ");
        wanted.set(JSON.stringify(where), {
          where,
          label,
          color: entry.color,
          id: `${where.run} ${at} ${where.number}`,
        });
      }
    const value = ([name, { where }]) => held.get(name) ?? valueAt(where).catch((error) => error);
    const values = await Promise.all([...wanted].map(value));
    const all = [...wanted.values()].map((source, at) => ({ ...source, value: values[at] }));
    held = new Map(
      [...wanted.keys()].map((name, at) => [name, values[at]]).filter(([, v]) => v.kind),
    );
    table.show(
      all.filter(({ value }) => value.kind === "table").map((each) => ({ ...each, ...each.value })),
    );
    const odd = all.filter(({ value }) => value.kind !== "table");
    if (
      !changed(
        odd.map(({ where, value }) => [where, value.kind]),
        found.map((each) => each.total - each.wheres.length),
      )
    )
      return;
    const other = async ({ label, value, where }) => [
      h("h4", label),
      value.kind ? await render(value, where).catch(failure) : failure(value),
    ];
    fill(
      others,
      await Promise.all(odd.map(other)),
      found.map((each) => rest(key, each)).find(Boolean),
    );
  }

  return { node: h("figure.shared", table.node, others), show: oneAtATime(show) };
}
