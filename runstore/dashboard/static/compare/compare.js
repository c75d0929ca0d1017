// The chosen runs against a baseline: only what differs, and where their curves part.

import { ask, polled } from "../core/api.js";
import {
  arrange,
  changes,
  clipped,
  fill,
  grid,
  h,
  note,
  numbers,
  pages,
  part,
  select,
  swatch,
} from "../core/dom.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import { empty } from "../runs/empty.js";
import * as listing from "../runs/listing.js";
import { code } from "./code.js";

const CELLS = 300; // on a page of last values, so that thousands never hold up the page
const REST = 10_000; // milliseconds, at least, before the curves are compared again

const named = ({ id, name, color }) =>
  h("span.name", swatch(color), h("a", { href: listing.runLink(id), title: name }, clipped(name)));

/** A row is a key and a cell for each run. Cells that equal the baseline's are faint. */
function against(runs, rows, draw, identity = JSON.stringify) {
  const cell = (value, at, [base]) => {
    const kind = !at ? "base" : identity(value) === identity(base) ? "same" : "differs";
    return h("span.mark", { class: kind }, value == null ? h("i", "not set") : draw(value, base));
  };
  const heads = runs.map((run, at) => ({ label: [!at && h("small", "baseline"), named(run)] }));
  return h(
    ".against",
    grid(
      ["", ...heads],
      rows.map(([key, ...cells]) => [key, cells.map(cell)].flat()),
    ),
  );
}

const config = (runs, rows) =>
  rows.length ? against(runs, rows, String) : note("The config is the same.");

function result({ value, text, length, kind, hash, step }, base) {
  const change = value - base?.value;
  const digits =
    value !== base?.value && format.number(value) === format.number(base?.value) ? 17 : 4;
  return [
    text != null
      ? h("span.prose", text)
      : kind
        ? `${kind} ${hash}`
        : h("span", { title: value }, format.number(value, digits)),
    Number.isFinite(change) &&
      change !== 0 &&
      h("span.change", `${change > 0 ? "+" : ""}${format.number(change, 3)}`),
    h(
      "small",
      `step ${format.count(step)}`,
      length > [...(text ?? "")].length && `, the start of ${format.count(length)} characters`,
    ),
  ];
}

function results(runs, { results, differing, same }, page, size) {
  const go = (results) => state.set({ results });
  const identity = (cell) => JSON.stringify({ ...cell, step: null });
  return [
    results.length > 0 && against(runs, results, result, identity),
    differing > results.length && h("footer", pages(page, size, differing, go, "values")),
    same > 0 &&
      note(
        `${format.plural(same, "key")} with the same last value in all ${same > 1 ? "are" : "is"} left out.`,
      ),
    !differing && !same && note("These runs have logged nothing."),
  ];
}

function partings([base, ...others], found) {
  const row = (run) => {
    const { first, keys, overlap, error } = found[run.id] ?? {};
    if (!first) {
      const why = overlap
        ? "Nowhere: all steps that both have logged agree."
        : "They have logged no key at the same step.";
      return [
        named(run),
        "",
        h(error ? "span.error" : "span.muted", error ?? (run.id in found ? why : "Comparing…")),
        "",
        "",
        "",
      ];
    }
    const href = state.link({ view: null, show: [base.id, run.id], find: first.key });
    return [
      named(run),
      format.count(first.step),
      h("a", { href }, first.key),
      ...[first.value, first.other].map(String),
      format.count(keys),
    ];
  };
  return grid(
    [
      "Run",
      ...numbers("At step"),
      "First in",
      ...numbers("Baseline", "This run", "Keys that differ"),
    ],
    others.map(row),
  );
}

function environment(runs, found) {
  const having = runs.filter(({ id }) => found.runs.includes(id));
  const lacking = runs.filter((run) => !having.includes(run)).map(({ name }) => name);
  const isComparable = having.length > 1 && having[0] === runs[0];
  return [
    isComparable &&
      (found.rows.length
        ? against(having, found.rows, (value) => [value].flat().join(", "))
        : note("The command, commit and packages are the same.")),
    lacking.length > 0 && note(`None was recorded for ${lacking.join(", ")}.`),
  ];
}

/** Gives a function from some runs to what is known so far of where each parts from the first. */
function partingsOf(node) {
  let round = null;
  async function compare(mine, [a, ...others]) {
    const started = performance.now();
    for (const b of others) {
      if (round !== mine || !node.isConnected) return;
      mine.found[b] = await ask("parting", { a, b }).catch(({ message }) => ({ error: message }));
    }
    mine.due = performance.now() + Math.max(REST, 4 * (performance.now() - started));
  }
  return (ids) => {
    if (round?.ids[0] !== ids[0]) round = { found: {} };
    if (String(round.ids) !== String(ids) || performance.now() > round.due) {
      const isDue = String(round.ids) === String(ids);
      round = { ids, found: round.found, due: Infinity };
      compare(
        round,
        ids.filter((id, at) => !at || isDue || !(id in round.found)),
      );
    }
    return round.found;
  };
}

export function comparison() {
  const [bar, content, codeBar, source] = [
    h(".toolbar"),
    h(".content.stack"),
    h(".group"),
    h(".stack"),
  ];
  const [askValues, askEnvironment, askCode] = [
    polled("differences", 2),
    polled("environment-diff", 30),
    polled("code-diff", 30),
  ];
  const parts = [
    part("Config", config),
    part("Last values", results),
    part("Where the curves part", partings),
    part("Environment", environment),
  ];
  const [node, barChanged, pairChanged, sourceChanged] = [
    h(".board", bar, content),
    changes(),
    changes(),
    changes(),
  ];
  const [parted, alone] = [
    partingsOf(node),
    empty("A comparison needs two runs", h("p", "Tick some in the list.")),
  ];

  return {
    node,
    /** `chosen` has the runs by their ids, with their names and colours. */
    async refresh(chosen) {
      // A link may name runs and tick none. With only a baseline, the first runs join it.
      if (!state.has("show") && (state.has("a") || state.has("b"))) {
        const isPair = state.has("a") && state.has("b");
        const show = new Set([
          ...state.list("a"),
          ...state.list("b"),
          ...(isPair ? [] : chosen.keys()),
        ]);
        return state.replace(state.link({ show: [...show] }).slice(1));
      }
      const a = chosen.has(state.get("a")) ? state.get("a") : [...chosen.keys()][0];
      const others = [...chosen.keys()].filter((id) => id !== a);
      bar.hidden = !others.length;
      if (!others.length) return arrange(content, [alone]);
      const b = others.includes(state.get("b")) ? state.get("b") : others[0];
      const runs = [a, ...others].map((id) => ({ id, ...chosen.get(id) }));
      if (barChanged(runs, b)) {
        const options = runs
          .map(({ id, name }) => [id, format.shorten(name, 44)])
          .sort(([, x], [, y]) => format.naturally(x, y));
        fill(
          bar,
          h(
            ".field.roomy",
            "Baseline",
            select("Baseline", options, a, (id) => state.set({ a: id, show: [...chosen.keys()] })),
          ),
        );
        const choice = select(
          "Code of",
          options.filter(([id]) => id !== a),
          b,
          (id) => state.set({ b: id, show: [...chosen.keys()] }),
        );
        fill(codeBar, h(".field.roomy", "The baseline's code against that of", choice));
      }
      const [page, limit] = [state.pageOf("results"), Math.max(5, Math.floor(CELLS / runs.length))];
      const values = await askValues({ a, b: others, offset: page * limit, limit });
      const [settings, lasts] = [
        parts[0](runs, values.config),
        parts[1](runs, values, page, limit),
      ];
      const show = (...more) =>
        arrange(content, [settings, parts[2](runs, parted([a, ...others])), lasts, ...more]);
      if (pairChanged(a, others, b)) show();
      const [facts, files] = await Promise.all([
        askEnvironment({ a, b: others }),
        askCode({ a, b }),
      ]);
      if (sourceChanged(files)) fill(source, code(files));
      show(parts[3](runs, facts), codeBar, source);
    },
  };
}
