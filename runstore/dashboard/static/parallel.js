// Parallel coordinates. Plotly's own need eval, which the page's policy forbids, and WebGL.

import { fill, h, svg } from "./dom.js";
import * as format from "./format.js";
import { hideTip, showTip } from "./plot.js";

const [TOP, BOTTOM, SIDE, HEIGHT, LEAST_GAP] = [48, 34, 84, 420, 110];
const SPREAD = 12; // pixels
const MAX_LABELS = 14;
const RAMP = [
  [91, 76, 196],
  [58, 134, 224],
  [32, 178, 160],
  [150, 196, 48],
  [247, 171, 22],
];

/**
 * From a value to its height, 0 to 1, or null if it has none. Wide positive ranges are logarithmic.
 */
export function scaleOf(values) {
  const given = values.filter(
    (value) => value != null && !["NaN", "Infinity", "-Infinity"].includes(value),
  );
  const distinct = [...new Set(given)];
  if (distinct.some((value) => typeof value !== "number")) {
    const names = [...new Set(distinct.map(String))].sort(format.naturally);
    const places = new Map(names.map((name, at) => [name, (at + 0.5) / names.length]));
    const every = Math.ceil(names.length / MAX_LABELS);
    return {
      place: (value) => (value == null ? null : (places.get(String(value)) ?? null)),
      ticks: names.filter((_, at) => at % every === 0),
    };
  }
  const [low, high] = [Math.min(...distinct), Math.max(...distinct)];
  const isLog = low > 0 && high / low >= 10;
  const bend = isLog ? Math.log : (value) => value;
  const place = (value) =>
    typeof value !== "number"
      ? null
      : low === high
        ? 0.5
        : (bend(value) - bend(low)) / (bend(high) - bend(low));
  const even = [0, 0.25, 0.5, 0.75, 1].map((share) =>
    isLog ? low * (high / low) ** share : low + (high - low) * share,
  );
  const sorted = distinct.sort((a, b) => a - b);
  const apart =
    sorted.length <= 8 &&
    sorted.every((value, at) => !at || place(value) - place(sorted[at - 1]) > 0.04);
  return { place, ticks: apart ? sorted : even };
}

export function colorAt(share) {
  if (share == null) return "#8a93a6";
  const at = Math.min(Math.floor(share * (RAMP.length - 1)), RAMP.length - 2);
  const rest = share * (RAMP.length - 1) - at;
  const mix = (channel, n) => Math.round(channel + (RAMP[at + 1][n] - channel) * rest);
  return `rgb(${RAMP[at].map(mix)})`;
}

/**
 * `axes` have a `field`, a `scale` and perhaps a `brush` of two heights. `runs` have `cells`, a
 * `color` and `inside`.
 */
export function parallel(parent, axes, runs, { onbrush, onpick }) {
  const width = Math.max(parent.clientWidth, 2 * SIDE + LEAST_GAP * (axes.length - 1));
  const span = HEIGHT - TOP - BOTTOM;
  const xOf = (at) =>
    axes.length > 1 ? SIDE + (at * (width - 2 * SIDE)) / (axes.length - 1) : width / 2;
  const yOf = (share) => (share == null ? HEIGHT - 10 : TOP + span * (1 - share));

  function line(run) {
    const spread = SPREAD * (0.5 - run.order); // or runs with one setting would hide each other
    const points = axes.map(({ field, scale }, at) => [
      xOf(at),
      yOf(scale.place(run.cells[at])) - (field.startsWith("config:") ? spread : 0),
    ]);
    const d = points.map(([x, y], at) => {
      if (!at) return `M${x},${y}`;
      const [middle, before] = [(x + points[at - 1][0]) / 2, points[at - 1][1]];
      return `C${middle},${before} ${middle},${y} ${x},${y}`;
    });
    const rows = () =>
      axes.map(({ field }, at) =>
        h("tr", h("td.muted", format.label(field)), h("td.number", format.number(run.cells[at]))),
      );
    const onmousemove = (event) => showTip(event, h("h4", run.name), h("table", rows()));
    const events = { onmousemove, onmouseleave: hideTip, onclick: () => onpick(run) };
    return svg("path", {
      d: d.join(""),
      stroke: run.color,
      class: run.inside ? "inside" : "outside",
      ...events,
    });
  }

  function axis({ field, scale, brush }, at) {
    const band = svg("rect.brush", { x: -8, width: 16, rx: 3 });
    const cover = (ends) => {
      band.setAttribute("y", yOf(Math.max(...ends)));
      band.setAttribute("height", span * Math.abs(ends[1] - ends[0]));
    };
    const shareAt = (event) =>
      Math.min(1, Math.max(0, 1 - (event.clientY - root.getBoundingClientRect().top - TOP) / span));
    let start = null;
    const handle = svg("rect.handle", {
      ...{ x: -14, y: TOP - 8, width: 28, height: span + 16, "data-field": field },
      onpointerdown: (event) => (
        (start = shareAt(event)),
        handle.setPointerCapture(event.pointerId)
      ),
      onpointermove: (event) => start !== null && cover([start, shareAt(event)]),
      onpointerup(event) {
        const ends = [start ?? shareAt(event), shareAt(event)]
          .sort((a, b) => a - b)
          .map((end) => Number(end.toFixed(3)));
        start = null;
        onbrush(field, ends[1] - ends[0] > 0.01 ? ends : null);
      },
    });
    if (brush) cover(brush);
    const [kind, key] = format.split(field);
    const tick = (value) =>
      svg(
        "text.tick",
        { x: -10, y: yOf(scale.place(value)) + 4 },
        format.shorten(format.number(value, 3), 12),
      );
    const lacking =
      runs.some((run) => scale.place(run.cells[at]) == null) &&
      svg("text.tick", { x: -10, y: yOf(null) + 4 }, "none");
    const title = [
      svg("text.kind", { y: 14 }, kind),
      svg("text.title", { y: 30 }, format.shorten(key, 18), svg("title", key)),
    ];
    return svg(
      "g",
      { transform: `translate(${xOf(at)})` },
      svg("line", { y1: TOP, y2: TOP + span }),
      band,
      title,
      scale.ticks.map(tick),
      lacking,
      handle,
    );
  }

  const ordered = runs
    .map((run, at) => ({ ...run, order: (at + 0.5) / runs.length }))
    .reverse()
    .sort((a, b) => a.inside - b.inside);
  const root = svg(
    "svg.parallel",
    { width, height: HEIGHT, class: runs.length > 200 && "dense" },
    svg("g", ordered.map(line)),
    axes.map(axis),
  );
  fill(parent, root);
}
