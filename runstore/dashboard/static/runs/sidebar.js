// The list of runs beside the charts.

import { checkAll, checkbox, filters, pager, sorter, strays } from "./controls.js";
import { changes, clipped, fill, h, status } from "../core/dom.js";
import { cell, count } from "../core/format.js";
import { owned } from "../core/pointing.js";
import * as listing from "./listing.js";
import * as state from "../core/state.js";

export function sidebar() {
  const bar = filters();
  const [picked, order, list, foot] = [
    h("label.picked"),
    h(".order"),
    h("ul.run-list"),
    h("footer"),
  ];
  const remarks = h("div");
  const [pageChanged, orderChanged] = [changes(), changes()];

  function row(run, chosen) {
    const node = h(
      "li",
      { class: chosen.has(run.run_id) && "chosen" },
      checkbox(run, chosen, !state.has("by")),
      h("a", { href: listing.runLink(run.run_id), title: run.name }, clipped(run.name)),
      h("span.value", { title: run.cells[0] }, cell(listing.sorting()[0], run.cells[0])),
      run.status !== "finished" && status(run.status),
    );
    return owned(node, [run.run_id]);
  }

  async function showFields() {
    const fields = await listing.fields();
    bar.show(fields);
    if (orderChanged(fields.config, fields.metrics, listing.sorting())) fill(order, sorter(fields));
  }

  return {
    node: h("aside", bar.node, h(".list-head", picked, order), remarks, list, foot),
    showFields,
    /** Gives the page of runs. */
    async refresh() {
      bar.show();
      const [sort] = listing.sorting();
      const page = await listing.load(sort.startsWith("run:") ? [] : [sort]);
      const shown = page.runs.map((run) => [run.run_id, run.name, run.status, run.cells]);
      const strayIds = [page.unmatched, page.unknown, page.beyond];
      if (
        !list.matches(":active") &&
        pageChanged(shown, page.total, [...page.chosen], strayIds, state.text())
      ) {
        fill(picked, checkAll(page), `${count(page.chosen.size)} shown`);
        fill(
          list,
          page.runs.map((run) => row(run, page.chosen)),
        );
        fill(remarks, strays(page));
        fill(foot, pager(page));
      }
      return page;
    },
  };
}
