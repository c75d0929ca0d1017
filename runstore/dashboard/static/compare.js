// Two runs side by side: config, results, environment and code.

import { polled } from "./api.js";
import { changes, fill, grid, h, note, panel, select } from "./dom.js";
import { empty, noRuns } from "./empty.js";
import * as format from "./format.js";
import * as listing from "./listing.js";
import * as state from "./state.js";

const LINE_KINDS = { "+": "added", "-": "removed", "@": "hunk" };

/** The lines of a unified diff, with their numbers in the old file and the new. */
export function diff(lines) {
  let [before, after] = [null, null];
  const row = (line) => {
    const kind = LINE_KINDS[line[0]];
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (line.startsWith("diff ")) before = after = null;
    if (hunk || before === null) return h("tr.hunk", h("td"), h("td"), h("td", line));
    return h(
      "tr",
      { class: kind },
      h("td", kind !== "added" && before++),
      h("td", kind !== "removed" && after++),
      h("td", line),
    );
  };
  return h(".scroll", h("table.diff", lines.map(row)));
}

function sideBySide(names, rows, same) {
  const cell = (value, kind) =>
    value == null
      ? h("span.muted", "not set")
      : h("span.mark", { class: kind }, Array.isArray(value) ? value.join(" ") : String(value));
  return rows.length
    ? h(
        ".even",
        grid(
          ["", ...names],
          rows.map(([key, a, b]) => [key, cell(a, "removed"), cell(b, "added")]),
        ),
      )
    : note(same);
}

function results(names, rows) {
  const change = (a, b) =>
    Number.isFinite(a) && Number.isFinite(b) && a !== b
      ? `${b > a ? "+" : ""}${format.number(b - a, 3)}`
      : "";
  const row = ([key, a, b]) => [
    key,
    format.number(a),
    [format.number(b), h("span.change", change(a, b))],
  ];
  return rows.length
    ? h(".even", grid(["", ...names], rows.map(row)))
    : note("Neither run has a metric.");
}

function code({ files, without }) {
  if (without.length)
    return panel("Code", note(`No source snapshot was recorded for ${without.join(" and ")}.`));
  if (!files.length) return panel("Code", note("The source is the same."));
  return files.map(({ path, change, lines, length }) =>
    panel(
      [h("code", path), h("span.tag", change)],
      lines.length ? diff(lines) : note("It is empty, or only the ends of its lines differ."),
      length > lines.length &&
        note(`The first ${format.count(lines.length)} of ${format.count(length)} lines.`),
    ),
  );
}

export function compareView() {
  const [bar, top, bottom] = [h(".toolbar"), h(".stack"), h(".stack")];
  const [askConfig, askCode, askOutline] = [
    polled("config-diff", 2),
    polled("code-diff", 30),
    polled("outline", 5),
  ];
  const [barChanged, topChanged, bottomChanged] = [changes(), changes(), changes()];

  return {
    node: h("main", h(".board", bar, h(".content.stack.narrow", top, bottom))),
    async refresh() {
      const { runs, chosen } = await listing.load();
      const offered = [
        ...new Set([
          state.get("a"),
          state.get("b"),
          ...chosen.keys(),
          ...runs.map((run) => run.run_id),
        ]),
      ].filter(Boolean);
      const a = state.get("a") || offered.find((id) => id !== state.get("b"));
      const b = state.get("b") || offered.find((id) => id !== a);
      bar.hidden = !a || !b;
      if (!a || !b) {
        if (topChanged(offered))
          fill(
            top,
            offered.length
              ? empty("There is only one run", h("p", "A comparison needs two."))
              : noRuns(),
          );
        return bottomChanged(null) && fill(bottom);
      }
      const named = new Map(
        [...runs, ...(await askOutline({ runs: offered.slice(0, listing.MAX_CHOSEN) }))].map(
          (run) => [run.run_id, run.name],
        ),
      );
      const nameOf = (id) => named.get(id) ?? id;
      const options = offered
        .map((id) => [id, nameOf(id)])
        .sort(([, x], [, y]) => format.naturally(x, y));
      if (barChanged(a, b, options)) {
        fill(
          bar,
          select("First run", options, a, (id) => state.set({ a: id, b: id === b ? a : b })),
          h("button", { onclick: () => state.set({ a: b, b: a }) }, "Swap"),
          select("Second run", options, b, (id) => state.set({ a: id === a ? b : a, b: id })),
          h("span.muted", "The lists have the chosen runs, and those on the table's page."),
        );
      }
      const names = () => [a, b].map((id) => h("a", { href: listing.runLink(id) }, nameOf(id)));
      const values = await askConfig({ a, b });
      if (topChanged(a, b, values)) {
        fill(
          top,
          panel("Config", sideBySide(names(), values.config, "The config is the same.")),
          panel("Last values", results(names(), values.results)),
        );
      }
      if (bottom.dataset.pair !== (bottom.dataset.pair = `${a} ${b}`))
        fill(bottom, note("Comparing the source…"));
      const source = await askCode({ a, b });
      if (bottomChanged(a, b, source)) {
        const environment =
          source.environment &&
          panel(
            "Environment",
            sideBySide(
              names(),
              source.environment,
              "The command, commit and packages are the same.",
            ),
          );
        fill(bottom, environment, code(source));
      }
    },
  };
}
