// Showing one logged value, by its kind.

import { downloadUrl } from "../core/api.js";
import { dialog, h, icon, note } from "../core/dom.js";
import { downloadLink } from "../core/files.js";
import * as format from "../core/format.js";
import { asLogged } from "./histograms.js";
import { samples } from "./samples.js";
import { saveScene, scene } from "./scene.js";

const SMALL_PICTURE = 256; // pixels across, below which they are enlarged without blurring

function text({ text, length }) {
  const cut = length > [...text].length;
  return [
    h("pre", { tabindex: 0 }, text),
    cut && note(`The start of ${format.count(length)} characters. The download has all.`),
  ];
}

const RENDERERS = {
  async picture(value, url, where) {
    const src = value.levels || value.suffix === ".tiff" ? downloadUrl("preview", where) : url;
    const image = h("img", {
      ...{ src, alt: value.caption ?? where.key },
      class: value.width < SMALL_PICTURE && "pixelated",
    });
    await image.decode(); // so that the last one stays until this one is ready
    const enlarged = (close) => h("div", { onclick: close }, image.cloneNode());
    const onclick = () => dialog(where.key, enlarged, "enlarged");
    return h("button.picture", { onclick, "aria-label": `Enlarge ${where.key}` }, image);
  },
  audio: (value, url) => h("audio", { src: url, controls: true, preload: "metadata" }),
  text,
  table(value, url, where) {
    const table = samples(where.key);
    table.show([{ ...value, where }]);
    return table.node;
  },
  histogram: asLogged,
  shape: scene,
};

/** What the page shows of a value that is not the value itself. */
function caveat({ kind, suffix, levels, points, length }) {
  if (levels) return `Black is ${format.number(levels[0])}, and white ${format.number(levels[1])}.`;
  if (suffix === ".npz") return "Rounded, and shortened if long. The download has all.";
  if (kind === "shape" && length > points[0].length)
    return `${format.count(points[0].length)} of ${format.count(length)} points. The download has all.`;
}

/** Gives a value's element. `where` is the run, key, step, number and version. */
export async function render(value, where) {
  const query = { ...where, suffix: value.suffix ?? ".txt" };
  const names = { title: `Download as ${query.suffix}`, "aria-label": "Download" };
  const said = [value.rank > 0 && `Rank ${value.rank}.`, value.caption, caveat(value)];
  return h(
    ".value",
    await RENDERERS[value.kind](value, downloadUrl("value", query), where),
    h(
      "figcaption",
      h("span", said.filter(Boolean).join(" ")),
      value.kind === "shape" && saveScene(value, where),
      value.kind !== "histogram" && // which has a menu for that
        downloadLink("a.plain", "value", query, names, icon("download")),
    ),
  );
}
