// Showing one logged value, by its kind.

import { downloadUrl } from "./api.js";
import { fill, grid, h, icon, note } from "./dom.js";
import * as format from "./format.js";
import { axis, draw, hideTip, showTip } from "./plot.js";
import { ink } from "./theme.js";

const SMALL_PICTURE = 256; // pixels across, below which they are enlarged without blurring

const RENDERERS = {
  async picture(value, url, where) {
    const src = value.suffix === ".tiff" ? downloadUrl("preview", where) : url;
    const image = h("img", {
      src,
      alt: value.caption ?? where.key,
      class: value.width < SMALL_PICTURE && "pixelated",
    });
    image.addEventListener("click", () => enlarge(image));
    await image.decode(); // so that the last one stays until this one is ready
    return image;
  },
  audio: (value, url) => h("audio", { src: url, controls: true, preload: "metadata" }),
  text: ({ text, length }) => [
    h("pre", text),
    length > [...text].length && note(`The start of ${format.count(length)} characters.`),
  ],
  table({ columns, rows, length }) {
    const heads = columns.map((label, at) => ({
      label,
      number: rows.every((row) => typeof (row[at] ?? 0) === "number"),
    }));
    const cut =
      length > rows.length &&
      note(`The first ${format.count(rows.length)} of ${format.count(length)} rows.`);
    return [
      grid(
        heads,
        rows.map((row) => row.map(format.anything)),
      ),
      cut,
    ];
  },
  histogram: ({ edges, counts }) =>
    grid(
      [
        { label: "from", number: true },
        { label: "count", number: true },
      ],
      counts.map((n, at) => [format.number(edges[at]), n]),
    ),
};

/** `where` is the run, key and step. */
export async function render(node, value, where) {
  const url = downloadUrl("value", { ...where, suffix: value.suffix ?? ".txt" });
  const link = h(
    "a.plain",
    { href: url, title: "Download", "aria-label": "Download" },
    icon("download"),
  );
  const isThinned = value.kind === "shape" && value.length > value.points[0].length;
  const thinned =
    isThinned &&
    ` ${format.count(value.points[0].length)} of ${format.count(value.length)} points.`;
  const caption = h("figcaption", h("span", value.caption, thinned), link);
  if (value.kind !== "shape")
    return fill(node, await RENDERERS[value.kind](value, url, where), caption);
  const plot = node.querySelector(".plot.shape") ?? h(".plot.shape");
  fill(node, plot, caption);
  return shape(plot, value);
}

function enlarge(image) {
  const dialog = h(
    "dialog.enlarged",
    { onclick: () => dialog.close(), onclose: () => dialog.remove() },
    image.cloneNode(),
  );
  document.body.append(dialog);
  dialog.showModal();
}

function shape(node, { points: [x, y, z], faces, colors }) {
  const rgb = colors?.map((color) => `rgb(${color})`);
  const trace = faces
    ? {
        type: "mesh3d",
        i: faces[0],
        j: faces[1],
        k: faces[2],
        vertexcolor: rgb,
        color: ink("accent"),
        lighting: { ambient: 0.6, diffuse: 0.7 },
      }
    : {
        type: "scatter3d",
        mode: "markers",
        marker: { size: 2, color: rgb ?? z, colorscale: "Viridis" },
      };
  const side = () =>
    axis({
      title: { text: "" },
      showticklabels: false,
      showbackground: false,
      gridcolor: ink("line"),
    });
  const scene = {
    xaxis: side(),
    yaxis: side(),
    zaxis: side(),
    aspectmode: "data",
    camera: { eye: { x: 1.5, y: 1.5, z: 1.25 } },
    hovermode: false,
  };
  return draw(node, [{ ...trace, x, y, z, hoverinfo: "skip" }], {
    scene,
    uirevision: "kept",
    margin: { l: 0, r: 0, t: 0, b: 0 },
  });
}

function bars(node, edges, shares) {
  const x = shares.map((_, at) => edges[at] / 2 + edges[at + 1] / 2);
  const trace = { type: "bar", x, y: shares, marker: { color: ink("accent") }, hoverinfo: "skip" };
  const layout = {
    xaxis: axis({ showline: true }),
    yaxis: { visible: false },
    bargap: 0.1,
    dragmode: false,
  };
  return draw(
    node,
    [trace],
    { ...layout, margin: { l: 32, r: 32, t: 8, b: 28 } },
    { hover, unhover: hideTip },
  );
}

/** Histograms over time: a column for each step, darkest where most values lie. */
export function heatMap(parent, { steps, edges, shares }) {
  const node = parent.querySelector(".plot.heat") ?? h(".plot.heat");
  fill(parent, node);
  if (steps.length === 1) return bars(node, edges, shares[0]);
  const colorscale = [
    [0, `${ink("accent")}00`],
    [0.15, `${ink("accent")}44`],
    [0.6, ink("accent")],
    [1, ink("peak")],
  ];
  const trace = {
    type: "heatmap",
    x: steps,
    y: edges,
    z: shares,
    transpose: true,
    zmin: 0,
    zmax: 1,
    colorscale,
    zsmooth: "best",
    showscale: false,
    hoverinfo: "none",
  };
  const layout = {
    xaxis: axis({ showgrid: false, showline: true, exponentformat: "B" }),
    yaxis: axis({ ticklabelstandoff: 6 }),
    dragmode: false,
  };
  return draw(node, [trace], layout, { hover, unhover: hideTip });
}

/** A node keeps its first listeners, and may be bars before it is a heat map. */
function hover({ event, points: [point] }) {
  const { x, y, z } = point.data;
  const column = z[x.indexOf(point.x)] ?? [];
  const spark = h(
    ".spark",
    column.map((share) => h("span", { style: { height: `${100 * share}%` } })),
  );
  showTip(
    event,
    h("h4", `step ${format.count(point.x)}`),
    spark,
    h(".ends", h("span", format.number(y[0])), h("span", format.number(y.at(-1)))),
  );
}
