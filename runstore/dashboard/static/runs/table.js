// The runs table.

import { checkAll, checkbox, fieldPicker, filters, pager, strays } from "./controls.js";
import { changes, clipped, fill, h, icon, status } from "../core/dom.js";
import { noRuns } from "./empty.js";
import * as format from "../core/format.js";
import * as listing from "./listing.js";
import * as state from "../core/state.js";

const FIXED = [
  ["run:status", "Status", (run) => status(run.status)],
  ["run:project", "Project", (run) => run.project],
  ["run:tags", "Tags", (run) => run.tags.map((tag) => h("span.tag", tag))],
  ["run:started", "Started", (run) => h("span.muted", format.time(run.started_at, 16))],
  ["run:duration", "Duration", (run) => format.duration(run.duration), true],
  ["run:step", "Step", (run) => format.count(run.step), true],
];

export function tableView() {
  let current = { fields: { config: [], metrics: [] }, shown: [] };
  const bar = filters(fieldPicker("Columns", "column", () => current));
  const [body, foot] = [h(".scroll.runs"), h("footer")];
  const changed = changes();

  function heading(field, caption, isNumber) {
    const [sort, descending] = listing.sorting();
    const [kind] = format.split(field);
    const ascending =
      sort === field ? descending : kind === "min" || !(isNumber || field === "run:started");
    const onclick = () => state.set({ sort: field, ascending, page: null });
    const order = sort === field && (descending ? "descending" : "ascending");
    const name = h("span", kind !== "run" && h("small", kind), clipped(caption));
    return h(
      "th",
      { class: isNumber && "number", "aria-sort": order },
      h("button", { onclick }, name, order && icon(descending ? "down" : "up")),
    );
  }

  function draw(page, { fields, shown }) {
    const hidden = {
      "run:project": fields.projects.length < 2 || state.has("project"),
      "run:tags": page.runs.every((run) => !run.tags.length),
    };
    const left =
      fields.config.length +
      fields.metrics.length -
      new Set(shown.map((field) => field.replace(/^(min|max):/, "last:"))).size;
    const fixed = FIXED.filter(([field]) => !hidden[field]);
    const numeric = shown.map(
      (field, at) =>
        !field.startsWith("config:") || page.runs.every((run) => typeof run.cells[at] !== "string"),
    );
    const head = h(
      "tr",
      h("th.pick", checkAll(page)),
      heading("run:name", "Name"),
      fixed.map(([field, caption, , isNumber]) => heading(field, caption, isNumber)),
      shown.map((field, at) => heading(field, format.split(field)[1], numeric[at])),
    );
    const row = (run) =>
      h(
        "tr",
        h("td.pick", checkbox(run, page.chosen)),
        h("td", h("a", { href: listing.runLink(run.run_id), title: run.name }, clipped(run.name))),
        fixed.map(([, , cell, isNumber]) => h("td", { class: isNumber && "number" }, cell(run))),
        run.cells.map((value, at) =>
          h("td", { class: numeric[at] && "number", title: value }, format.cell(shown[at], value)),
        ),
      );
    fill(
      body,
      page.runs.length
        ? h("table", h("thead", head), h("tbody", page.runs.map(row)))
        : noRuns(fields.absent),
    );
    fill(
      foot,
      h(
        "a",
        { href: state.link({ view: null }) },
        `Chart ${format.plural(page.chosen.size, "run")}`,
      ),
      left > 0 && h("span.muted", `Under Columns: ${format.count(left)} more`),
      strays(page),
      pager(page),
    );
  }

  return {
    node: h("main.table-view", h(".toolbar", bar.node), body, foot),
    async refresh() {
      const fields = await listing.fields();
      const { settings, results } = listing.interesting(fields, 8, 3);
      const shown = state.has("column") ? state.list("column") : [...results, ...settings];
      current = { fields, shown };
      bar.show(fields);
      const page = await listing.load(shown);
      if (body.matches(":active")) return; // a redraw would swallow the click
      if (changed(page, [...page.chosen], shown, state.text())) draw(page, current);
    },
  };
}
