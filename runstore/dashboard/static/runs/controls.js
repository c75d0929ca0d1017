// The controls that narrow, sort, page and pick runs.

import { ask } from "../core/api.js";
import {
  changes,
  fill,
  h,
  icon,
  iconButton,
  menu,
  pages,
  searchBox,
  searchable,
  select,
} from "../core/dom.js";
import { label, plural } from "../core/format.js";
import * as listing from "./listing.js";
import * as state from "../core/state.js";

const RUN_FIELDS = [
  "status",
  "name",
  "id",
  "group",
  "tags",
  "project",
  "step",
  "attempts",
  "started",
  "duration",
];
const OPERATORS = [
  ["=", "="],
  ["!=", "≠"],
  ["<", "<"],
  ["<=", "≤"],
  [">", ">"],
  [">=", "≥"],
  ["has", "contains"],
];

export function fieldGroups({ config, metrics }) {
  const pairs = (fields) => fields.map((field) => [field, label(field)]);
  return [
    ["Run", pairs(RUN_FIELDS.map((name) => `run:${name}`))],
    ["Config", pairs(config.map(({ key }) => `config:${key}`))],
    [
      "Metrics",
      pairs(metrics.flatMap(({ key }) => ["last", "min", "max"].map((kind) => `${kind}:${key}`))),
    ],
  ];
}

/** The search box, the filter button and the filters in force. */
export function filters(...more) {
  let known = { config: [], metrics: [] };
  const search = searchBox("Search runs", (text) => state.set({ search: text, page: null }, true));
  const chips = h(".chips");
  const changed = changes();
  const setAll = (all) => state.set({ filter: all.length ? all : null, page: null });

  function form(close) {
    let [field, operator] = ["run:status", "="];
    const [choices, message] = [h("datalist", { id: "values" }), h("p.error", { role: "status" })];
    const value = h("input", {
      placeholder: "Value",
      "aria-label": "Value",
      required: true,
      list: "values",
    });
    async function suggest(chosen) {
      field = chosen;
      fill(choices);
      const texts = await ask("suggestions", { field, project: listing.matching().project }).catch(
        () => [],
      );
      if (field === chosen)
        fill(
          choices,
          texts.map((text) => h("option", { value: text })),
        );
    }
    async function onsubmit(event) {
      event.preventDefault();
      const test = [field, operator, value.value.trim()];
      try {
        await ask("runs", { filters: [test], limit: 1 });
      } catch (error) {
        return fill(message, error.message);
      }
      setAll([...state.tuples("filter", 3), test]);
      close();
    }
    const fields = fieldGroups(known).map(([name, pairs]) => [
      name,
      pairs.filter(([f]) => f !== "run:started"),
    ]);
    suggest(field);
    return h(
      "form.filter-form",
      { onsubmit },
      select("Field", fields, field, suggest),
      select("Test", OPERATORS, operator, (chosen) => (operator = chosen)),
      [value, h("button.primary", "Add"), choices, message],
    );
  }

  function chip([field, operator, value], at, all) {
    const text = `${label(String(field))} ${new Map(OPERATORS).get(operator)} ${value}`;
    const remove = () => setAll(all.filter((_, other) => other !== at));
    return h(
      "span.chip",
      h("span", { title: text }, text),
      iconButton("close", `Remove ${text}`, remove),
    );
  }

  return {
    node: h(".filters", search.node, menu([icon("filter"), "Filter"], form), more, chips),
    show(fields) {
      known = fields ?? known;
      search.show(state.get("search"));
      if (changed(state.list("filter"))) fill(chips, state.tuples("filter", 3).map(chip));
    },
  };
}

export function sorter(fields) {
  const [sort, descending] = listing.sorting();
  const flip = () => state.set({ ascending: descending, page: null });
  return [
    select("Sort by", fieldGroups(fields), sort, (field) => state.set({ sort: field, page: null })),
    iconButton(descending ? "down" : "up", descending ? "Descending" : "Ascending", flip),
  ];
}

/**
 * A menu of config entries and metrics. `current()` gives `{fields, shown}`, and `name` is the list
 * in the address.
 */
export function fieldPicker(text, name, current) {
  return menu([icon("columns"), text], () => {
    const option = ([field, caption]) => {
      const onchange = () =>
        state.toggle(name, field, state.has(name) ? state.list(name) : current().shown);
      return h(
        "label",
        h("input", { type: "checkbox", checked: current().shown.includes(field), onchange }),
        caption,
      );
    };
    const fields = fieldGroups(current().fields).slice(1);
    return searchable(
      text,
      fields.flatMap(([, pairs]) => pairs),
      option,
    );
  });
}

export const pager = ({ total }) =>
  pages(listing.pageNumber(), listing.PAGE, total, (page) => state.set({ page: page || null }));

export function checkbox(run, chosen, colored = true) {
  const onchange = () =>
    state.toggle("show", run.run_id, state.has("show") ? state.list("show") : [...chosen.keys()]);
  const style = colored && chosen.has(run.run_id) && { "--color": chosen.get(run.run_id).color };
  const checked = chosen.has(run.run_id);
  const disabled = !checked && chosen.size >= listing.MAX_CHOSEN;
  return h("input", {
    type: "checkbox",
    checked,
    disabled,
    "aria-label": `Show ${run.name}`,
    style,
    onchange,
  });
}

/** Adds the page's runs, or if they are all chosen already, chooses none. */
export function checkAll({ runs, chosen }) {
  const ids = runs.map((run) => run.run_id);
  const all = ids.length > 0 && ids.every((id) => chosen.has(id));
  const onchange = () =>
    state.set({
      show: all ? [] : [...new Set([...chosen.keys(), ...ids])].slice(0, listing.MAX_CHOSEN),
    });
  const box = h("input", {
    type: "checkbox",
    checked: all,
    "aria-label": "Show all runs of this page",
    onchange,
  });
  box.indeterminate = !all && chosen.size > 0;
  return box;
}

/** Says which ticked runs are not what the list would suggest, and lets them be unticked. */
export function strays({ unknown, unmatched, beyond }) {
  const remark = (ids, text) => {
    const onclick = () => state.set({ show: state.list("show").filter((id) => !ids.includes(id)) });
    const what = h(
      "span",
      { title: ids.join(", ") },
      `${plural(ids.length, "ticked run")} ${text}`,
    );
    return ids.length > 0 && h("p.stray", what, h("button", { onclick }, "Untick"));
  };
  return [
    remark(unmatched, "outside the filters"),
    remark(unknown, "deleted, or not in this store"),
    remark(beyond, `beyond the limit of ${listing.MAX_CHOSEN}`),
  ];
}
