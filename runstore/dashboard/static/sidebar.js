// The list of runs beside the charts.

import { checkAll, checkbox, filters, pager, sorter } from "./controls.js";
import { changes, fill, h, status } from "./dom.js";
import { count, number } from "./format.js";
import * as listing from "./listing.js";
import * as state from "./state.js";

export function sidebar(onhover = () => {}) {
  const bar = filters();
  const [picked, order, list, foot] = [
    h("label.picked"),
    h(".order"),
    h("ul.run-list"),
    h("footer"),
  ];
  const [pageChanged, orderChanged] = [changes(), changes()];

  function row(run, chosen) {
    const events = { onmouseenter: () => onhover(run.run_id), onmouseleave: () => onhover(null) };
    return h(
      "li",
      { ...events, class: chosen.has(run.run_id) && "chosen" },
      checkbox(run, chosen, !state.has("by")),
      h("a", { href: listing.runLink(run.run_id), title: run.name }, run.name),
      h("span.value", number(run.cells[0])),
      run.status !== "finished" && status(run.status),
    );
  }

  async function showFields() {
    const fields = await listing.fields();
    bar.show(fields);
    if (orderChanged(fields.config, fields.metrics, listing.sorting())) fill(order, sorter(fields));
  }

  return {
    node: h("aside", bar.node, h(".list-head", picked, order), list, foot),
    showFields,
    /** Gives the page of runs. */
    async refresh() {
      bar.show();
      const [sort] = listing.sorting();
      const page = await listing.load(sort.startsWith("run:") ? [] : [sort]);
      const shown = page.runs.map((run) => [run.run_id, run.name, run.status, run.cells]);
      if (
        !list.matches(":active") &&
        pageChanged(shown, page.total, [...page.chosen], state.text())
      ) {
        fill(picked, checkAll(page), `${count(page.chosen.size)} shown`);
        fill(
          list,
          page.runs.map((run) => row(run, page.chosen)),
        );
        fill(foot, pager(page));
      }
      return page;
    },
  };
}
