// Logged tables, side by side in one: of several runs, or steps. Rows are matched by their number.

import {
  changes,
  fill,
  h,
  icon,
  note,
  pages,
  searchBox,
  swatch,
  toggleButton,
} from "../core/dom.js";
import { downloadLink } from "../core/files.js";
import * as format from "../core/format.js";
import { matcher } from "../core/search.js";
import * as state from "../core/state.js";

const PAGE = 25; // rows
const LONG = 40; // characters, from which a column is as wide as prose needs
const NUMERIC = /^(-?\d{16,}|NaN|-?Infinity)$/; // the numbers that come as text

const isNumber = (cell) => typeof cell === "number" || NUMERIC.test(cell);
const isBlank = (cell) => cell == null || cell === "NaN";

/** By name, and then by table. A column that agrees in the rows they share is there once. */
function columnsOf(tables) {
  return [...new Set(tables.flatMap((table) => table.columns))].flatMap((name) => {
    const own = tables.flatMap((table) => {
      const at = table.columns.indexOf(name);
      return at < 0 ? [] : [{ name, table, cells: table.rows.map((row) => row[at]) }];
    });
    const [{ cells }] = own.toSorted((a, b) => b.cells.length - a.cells.length);
    const isSame = (other) =>
      (other.cells.length > 0 || !cells.length) &&
      other.cells.every((cell, at) => cell === cells[at]);
    return (own.length === tables.length && own.every(isSame) ? [{ name, cells }] : own).map(
      (column) => ({
        ...column,
        id: JSON.stringify([name, column.table?.id]),
        isNumeric: column.cells.every((cell) => cell == null || isNumber(cell)),
        isLong: column.cells.some((cell) => cell?.length > LONG),
      }),
    );
  });
}

/** Gives a comparison of two rows' numbers. Empty cells and NaN come last. */
function orderBy({ cells, isNumeric }, descending) {
  const exact = (cell) =>
    typeof cell === "string" && /\d/.test(cell) ? BigInt(cell) : Number(cell);
  const keys = cells.map((cell) => (isBlank(cell) ? null : isNumeric ? exact(cell) : String(cell)));
  const compare = isNumeric ? (a, b) => (a > b) - (a < b) : format.naturally;
  return (a, b) =>
    keys[a] == null || keys[b] == null
      ? (keys[a] == null) - (keys[b] == null)
      : compare(keys[a], keys[b]) * (descending ? -1 : 1);
}

/** A table has `columns`, `rows` and `where`. Beside others it has an `id`, `label` and `color`. */
export function samples(key) {
  const look = () => {
    const [find = "", sort = null, descending = false, page = 0] =
      state.entry("rows", 5, key) ?? [];
    return { find: String(find), sort, descending, page: Math.max(0, Math.floor(page) || 0) };
  };
  const set = (change, typed) => {
    const { find, sort, descending, page } = { ...look(), page: 0, ...change };
    state.set(state.withEntry("rows", 5, key, [find, sort, descending, page]), typed);
    draw();
  };
  const search = searchBox("Search rows", (find) => set({ find }, true));
  const [bar, body, links, changed] = [h(".group"), h(".scroll"), h(".group"), changes()];
  let [tables, columns, serial] = [[], [], 0];

  function heading({ id, name, table, isNumeric, isLong }) {
    const { sort, descending } = look();
    const onclick = () => set({ sort: id, descending: sort === id ? !descending : isNumeric });
    const order = sort === id && (descending ? "descending" : "ascending");
    const owner = table && h("small", { title: table.label }, swatch(table.color), table.label);
    return h(
      isNumeric ? "th.number" : "th",
      { class: isLong && "long", "aria-sort": order },
      h("button", { onclick }, h("span", owner, name), order && icon(descending ? "down" : "up")),
    );
  }

  function draw() {
    const { find, sort, descending, page: wanted } = look();
    const isOpen = state.list("unfold").includes(key);
    search.show(find);
    if (!changed(serial, look(), isOpen)) return;
    const [size, passes] = [
      Math.max(0, ...tables.map((table) => table.rows.length)),
      matcher(find),
    ];
    const cellsAt = (at) => columns.map(({ cells }) => format.whole(cells[at]));
    const found = [...Array(size).keys()].filter((at) => !find || passes(cellsAt(at)));
    const by = columns.find(({ id }) => id === sort);
    if (by) found.sort(orderBy(by, descending));
    const page = Math.min(wanted, Math.max(0, Math.ceil(found.length / PAGE) - 1));
    const shown = found.slice(page * PAGE, (page + 1) * PAGE);
    const cell = (text, at) =>
      h(
        "td",
        { class: columns[at].isNumeric && "number" },
        columns[at].isLong ? h("div", text) : text,
      );
    const row = (at) => h("tr", h("td.number.muted", at), cellsAt(at).map(cell));
    fill(
      bar,
      columns.some((column) => column.isLong) &&
        toggleButton("Full height", isOpen, () => (state.toggle("unfold", key), draw())),
      find !== "" && h("span.muted", `Searched ${format.plural(size, "row")}`),
      pages(page, PAGE, found.length, (to) => set({ page: to }), "rows"),
    );
    const head = h("tr", h("th.number", "#"), columns.map(heading));
    body.classList.toggle("unfolded", isOpen);
    fill(
      body,
      h("table", h("thead", head), h("tbody", shown.map(row))),
      !shown.length && note("No rows."),
    );
  }

  return {
    node: h(".samples", h(".group", search.node, bar), body, links),
    show(given) {
      if (
        given.length !== tables.length ||
        given.some(
          (table, at) =>
            table.rows !== tables[at].rows ||
            table.color !== tables[at].color ||
            table.label !== tables[at].label,
        )
      ) {
        [tables, columns, serial] = [given, columnsOf(given), serial + 1];
        const link = ({ where, label }) =>
          label &&
          downloadLink(
            "a.plain",
            "value",
            { ...where, suffix: ".csv" },
            {},
            icon("download"),
            label,
          );
        const sizes = tables.map((table) => table.rows.length);
        const [least, most] = [Math.min(...sizes), Math.max(...sizes)].map(format.count);
        const rule = [
          "Rows are matched by their number. A column that is the same in all is there once.",
          least !== most && ` The tables have from ${least} to ${most} rows.`,
        ];
        fill(links, tables.map(link), tables.length > 1 && h("span.muted", rule));
      }
      draw();
    },
  };
}
