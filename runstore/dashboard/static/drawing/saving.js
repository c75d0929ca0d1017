// Saving a chart: as a picture for a paper, as its data, and as the call that gives that data.

import { askForFile } from "../core/api.js";
import { actionButton, fill, h, icon, menu } from "../core/dom.js";
import { copy, save } from "../core/files.js";
import { shorten } from "../core/format.js";
import { PAPER } from "../core/theme.js";
import { paint, path, rectangle, text, toSvg, widthOf } from "./shapes.js";

const [WIDTH, HEIGHT, ROW] = [560, 340, 17]; // pixels
const PNG_RATIO = 4; // which makes 2,240 pixels: 300 dpi across a whole page

/** The picture on white, with its axes named, and below it the legend and the remarks. */
function onPaper({ picture, legend = [], remarks = [], width = WIDTH, height = HEIGHT }) {
  const { shapes } = picture({ width, height, inks: PAPER, titled: true });
  let [x, y] = [Infinity, height];
  const room = (needed) => {
    if (x + needed > width - 16) [x, y] = [16, y + ROW];
    return (x += needed + 14) - needed - 14;
  };
  const entries = legend.map(({ name, color, dash }) => {
    const label = shorten(name, 80);
    const left = room(28 + widthOf(label, PAPER.sans));
    return [
      path(`M${left},${y - 4}h22`, { stroke: color ?? PAPER.text, width: 2, dash }),
      text(label, left + 28, y, { fill: PAPER.text }),
    ];
  });
  x = Infinity;
  const small = { size: 10 };
  const notes = remarks.map((line) => {
    const label = shorten(line, 110);
    const left = room(widthOf(label, PAPER.sans, small));
    return text(label, left, y, small);
  });
  const sheet = { width, height: y + 10, inks: PAPER };
  const ground = path(rectangle(0, 0, width, sheet.height), { fill: PAPER.surface });
  return [[ground, shapes, entries, notes], sheet];
}

/** The `csv` and `call` of a chart whose data is a query. */
export const fromSql = (sql) => ({
  csv: () => askForFile("sql-csv", { sql }),
  call: async () => `store.sql(${JSON.stringify(sql)})`,
});

/**
 * `current()` gives the chart's `name`, its `picture`, perhaps a `legend` of names and colours and
 * some `remarks`, and the functions `csv` and `call`.
 */
export function saveMenu(current) {
  function content() {
    const [message, code] = [h("p.muted", { role: "status" }), h("pre", { tabindex: 0 })];
    const saving = (suffix, make) => async () => {
      const chart = current();
      save(`${chart.name}.${suffix}`, await make(chart));
    };
    const png = (chart) => {
      const canvas = h("canvas");
      paint(canvas, ...onPaper(chart), PNG_RATIO);
      return new Promise((resolve) => canvas.toBlob(resolve));
    };
    const drawing = (chart) => new Blob([toSvg(...onPaper(chart))], { type: "image/svg+xml" });
    current()
      .call()
      .then(
        (call) => fill(code, call),
        (error) => fill(message, h("span.error", error.message)),
      );
    return h(
      ".stack.saving",
      h(
        ".group",
        current().picture && [
          actionButton("SVG", message, saving("svg", drawing)),
          actionButton("PNG", message, saving("png", png)),
        ],
        actionButton(
          "CSV",
          message,
          saving("csv", (chart) => chart.csv()),
        ),
        actionButton("Copy the call", message, () => copy(code.textContent)),
      ),
      message,
      h(
        "p.muted",
        "The CSV is not thinned. This call gives the same data, after ",
        h("code", "store = runstore.open()"),
        ":",
      ),
      code,
    );
  }
  return menu(icon("download"), content, { class: "plain", title: "Save", "aria-label": "Save" });
}
