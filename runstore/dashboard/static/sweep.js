// A sweep: every run that passes the filters, as a line through its settings and its result.

import { polled } from "./api.js";
import { fieldPicker, filters } from "./controls.js";
import { arrange, changes, fill, grid, h, note, swatch } from "./dom.js";
import { empty, noRuns } from "./empty.js";
import * as format from "./format.js";
import * as listing from "./listing.js";
import { colorAt, parallel, scaleOf } from "./parallel.js";
import * as state from "./state.js";

const LISTED = 50;

function isLowGood(field, objective) {
  const [kind, key] = format.split(field);
  if (kind !== "last") return kind === "min";
  return key === objective?.key ? objective.mode === "min" : /loss|err/i.test(key);
}

export function sweepView() {
  let current = { fields: { config: [], metrics: [] }, shown: [] };
  const bar = filters(fieldPicker("Axes", "axis", () => current));
  const [drawing, list, content] = [h(".scroll"), h("section.panel"), h(".content.stack")];
  const top = h(
    "section.panel",
    h(
      "header",
      h("h3", "Parallel coordinates"),
      h("span.muted", "Drag along an axis to narrow it, and click it to clear."),
    ),
    drawing,
  );
  const [askSweep, changed] = [polled("sweep", 3), changes()];

  function draw({ runs, total }, shown, lowIsGood) {
    const axes = shown.map((field, at) => ({
      field,
      scale: scaleOf(runs.map((run) => run.cells[at])),
      brush: state.entry("brush", 3, field),
    }));
    const passes = ({ scale, brush }, value) =>
      !brush ||
      (scale.place(value) != null &&
        scale.place(value) >= brush[0] &&
        scale.place(value) <= brush[1]);
    const merit = (run) => {
      const share = axes.at(-1).scale.place(run.cells.at(-1));
      return share != null && lowIsGood ? 1 - share : share;
    };
    const lines = runs.map((run) => ({
      ...run,
      color: colorAt(merit(run)),
      inside: axes.every((axis, at) => passes(axis, run.cells[at])),
    }));
    arrange(content, [top, list]);
    parallel(drawing, axes, lines, {
      onbrush: (field, ends) => state.setEntry("brush", 3, field, ends),
      onpick: (run) => (location.hash = listing.runLink(run.run_id)),
    });

    const inside = lines.filter((run) => run.inside);
    const ids = inside.slice(0, listing.MAX_CHOSEN).map((run) => run.run_id);
    const chart =
      ids.length > 0 &&
      h(
        "a",
        { href: state.link({ view: null, show: ids }) },
        `Chart ${format.plural(ids.length, "run")}`,
      );
    const columns = shown.map((field, at) => ({
      label: format.label(field),
      number: inside.every((run) => typeof run.cells[at] !== "string"),
    }));
    const row = (run) => [
      [swatch(run.color), h("a", { href: listing.runLink(run.run_id) }, run.name)],
      ...run.cells.map((cell) => format.number(cell)),
    ];
    fill(
      list,
      h(
        "header",
        h("h3", `${format.count(inside.length)} of ${format.plural(runs.length, "run")}`),
        chart,
      ),
      grid(["Name", ...columns], inside.slice(0, LISTED).map(row)),
      inside.length > LISTED && note(`The table has the first ${LISTED}.`),
      total > runs.length &&
        note(`Of ${format.count(total)} runs, those that lead on the last axis are drawn.`),
    );
  }

  return {
    node: h("main", h(".board", h(".toolbar", bar.node), content)),
    async refresh() {
      const fields = await listing.fields();
      const { settings, results } = listing.interesting(fields, 8, 0);
      const given = state.has("axis") ? state.list("axis") : [...settings, ...results];
      const shown = given.toSorted((a, b) => b.startsWith("config:") - a.startsWith("config:"));
      current = { fields, shown };
      bar.show(fields);
      const sort = shown.at(-1) ?? "run:started";
      const lowIsGood = isLowGood(sort, fields.objective);
      const found = await askSweep({
        ...listing.matching(),
        columns: shown,
        sort,
        descending: !lowIsGood,
      });
      if (drawing.matches(":active") || !changed(found, shown, state.text(), innerWidth)) return;
      if (!found.runs.length) fill(content, noRuns());
      else if (shown.length < 2)
        fill(
          content,
          empty(
            "A sweep needs two axes",
            h("p", "These runs do not differ in their config. Choose some under Axes."),
          ),
        );
      else draw(found, shown, lowIsGood);
    },
  };
}
