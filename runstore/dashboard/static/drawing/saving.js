// Saving a chart: as a picture for a paper, as its data, and as the call that gives that data.

import { askForFile } from "../core/api.js";
import { actionButton, fill, h, icon, menu, note } from "../core/dom.js";
import { copy, save } from "../core/files.js";
import { shorten } from "../core/format.js";
import { PAPER } from "../core/theme.js";
import { paint, path, rectangle, text, toSvg, widthOf } from "./shapes.js";

const [WIDTH, HEIGHT, ROW] = [560, 340, 17]; // pixels
const PNG_RATIO = 4; // which makes 2,240 pixels: 300 dpi across a whole page
const ABOUT = "The CSV is not thinned. This call gives the same data";

/** Breaks text between words into lines that each pass `fits`. */
function wrapped(content, fits) {
  const lines = [];
  for (const word of content.split(" ").map((each) => shorten(each, 80)))
    lines.push(lines.length && fits(`${lines.at(-1)} ${word}`) ? `${lines.pop()} ${word}` : word);
  return lines;
}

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
  const measure = (line) => widthOf(line, PAPER.sans, small);
  const notes = remarks
    .flatMap((remark) => wrapped(remark, (line) => measure(line) <= width - 32))
    .map((line) => text(line, room(measure(line)), y, small));
  const sheet = { width, height: y + 10, inks: PAPER };
  const ground = path(rectangle(0, 0, width, sheet.height), { fill: PAPER.surface });
  return [[ground, shapes, entries, notes], sheet];
}

/** The `csv` and `call` of a chart whose data is a query. */
export const fromSql = (sql) => ({
  csv: () => askForFile("sql-csv", { sql }),
  call: async () => `store.sql(${JSON.stringify(sql)})`,
});

function asPng(chart) {
  const canvas = h("canvas");
  paint(canvas, ...onPaper(chart), PNG_RATIO);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

const asSvg = (chart) => new Blob([toSvg(...onPaper(chart))], { type: "image/svg+xml" });

/**
 * `current()` gives the chart, or null if it has no data. That has a `name`, the functions `csv`
 * and `call`, and perhaps a sentence `about` them. It may have a `picture`, with a `legend` of names
 * and colours and some `remarks`, or else a function `png`.
 */
export function saveMenu(current, label = "Save", symbol = "download") {
  function content() {
    if (!current()) return note("There is no data.");
    const { picture, png, call, about = ABOUT } = current();
    const [message, code] = [h("p.muted", { role: "status" }), h("pre", { tabindex: 0 })];
    const saving = (kind, make) =>
      actionButton(kind, message, async () => {
        const chart = current();
        save(`${chart.name}.${kind.toLowerCase()}`, await make(chart));
      });
    call().then(
      (source) => fill(code, source),
      (error) => fill(message, h("span.error", error.message)),
    );
    return h(
      ".stack.saving",
      h(
        ".group",
        picture && saving("SVG", asSvg),
        (picture || png) && saving("PNG", png ?? asPng),
        saving("CSV", (chart) => chart.csv()),
        actionButton("Copy the call", message, () => copy(code.textContent)),
      ),
      message,
      h("p.muted", `${about}, after `, h("code", "store = runstore.open()"), ":"),
      code,
    );
  }
  return menu(icon(symbol), content, { class: "plain", title: label, "aria-label": label });
}
