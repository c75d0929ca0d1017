// Lines and axes in plain SVG. They show the same traces as plotly.js will, while it loads.

import { svg } from "./dom.js";

const MARGIN = { left: 52, right: 16, top: 8, bottom: 28 }; // as Plotly is given
const DIGIT = 6.5; // pixels
const GLYPHS = { diamond: "◆", star: "★", "triangle-right": "▶", "triangle-right-open": "▷", x: "✕" };

const same = (value) => value;

/** Each axis has a `label` for its ticks, and may have `log`, a `range` and a number of `ticks`. */
export function sketch(node, traces, xAxis, yAxis) {
  const [width, height] = [node.clientWidth, node.clientHeight];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const each = (name) => traces.map((trace) => trace[name]);
  const y = scale(each("y"), yAxis, 0.055, bottom, MARGIN.top);
  const left = Math.max(MARGIN.left, ...y.ticks.map(({ text }) => 12 + DIGIT * text.length));
  const x = scale(each("x"), xAxis, 0, left, right);
  const points = traces.map((trace) =>
    trace.x.map((value, at) => {
      const point = [x.place(value), y.place(trace.y[at])];
      return point.every(Number.isFinite) ? point.map((end) => Math.round(end * 10) / 10) : null;
    }),
  );
  const area = { x: left, y: MARGIN.top, width: right - left, height: bottom - MARGIN.top };
  const picture = svg(
    "svg.sketch",
    { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" },
    y.ticks.map(({ at, text }) => [
      svg("path.grid", { d: `M${left},${at}H${right}` }),
      svg("text.label", { x: left - 7, y: at, "text-anchor": "end" }, text),
    ]),
    x.ticks.map(({ at, text }) => svg("text.label", { x: at, y: bottom + 10 }, text)),
    svg("path.base", { d: `M${left},${bottom}H${right}` }),
    svg(
      "svg", // which clips
      { ...area, viewBox: Object.values(area).join(" ") },
      traces.map((trace, at) => shapes(trace, points[at], points[at - 1])),
    ),
  );
  node.replaceChildren(picture);
}

/** From values to pixels, with round ticks. `spare` is the share that is left free at each end. */
function scale(lists, { label, log, range, ticks = 6 }, spare, from, to) {
  const [forth, back] = log ? [Math.log10, (power) => 10 ** power] : [same, same];
  let [low, high] = [Infinity, -Infinity];
  for (const list of range ? [range] : lists)
    for (const value of list)
      if (value != null && Number.isFinite(forth(value)))
        [low, high] = [Math.min(low, forth(value)), Math.max(high, forth(value))];
  const room = low === high ? Math.max(1, Math.abs(low) / 1e6) : range ? 0 : (high - low) * spare;
  [low, high] = [low - room, high + room];
  const place = (value) =>
    value == null ? NaN : from + ((forth(value) - low) / (high - low)) * (to - from);
  const values =
    log && high - low >= 2
      ? round(low, high, ticks).filter(Number.isInteger).map(back)
      : round(back(low), back(high), ticks);
  return { place, ticks: values.map((value) => ({ at: place(value), text: label(value) })) };
}

/** The multiples of 1, 2 or 5 times a power of ten, of which at most about `most` fit. */
function round(low, high, most) {
  const least = (high - low) / most;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
    .find((each) => each >= least);
  const first = Math.ceil(low / step);
  return Array.from({ length: most + 1 }, (_, at) => (first + at) * step).filter(
    (value) => Number.isFinite(value) && value <= high,
  );
}

/** A null breaks the line. */
const through = (points) =>
  points.map((point, at) => (point ? `${points[at - 1] ? "L" : "M"}${point}` : "")).join("");

function shapes({ mode, line, marker, opacity, fillcolor }, points, before) {
  if (mode === "markers") {
    const mark = ([x, y], at) => {
      const fill = Array.isArray(marker.color) ? marker.color[at] : marker.color;
      return svg("text", { x, y, fill, "font-size": marker.size[at] }, GLYPHS[marker.symbol[at]]);
    };
    return points.map((point, at) => point && mark(point, at));
  }
  if (fillcolor) {
    const outline = [...points, ...before.toReversed()].filter(Boolean);
    return svg("path", { d: through(outline), fill: fillcolor });
  }
  const pen = { fill: "none", stroke: line.color, opacity };
  const dots = marker && mode !== "lines" && points.filter(Boolean).map((point) => `M${point}h0`);
  return [
    svg("path.curve", {
      ...pen,
      d: through(points),
      "stroke-width": line.width,
      "stroke-dasharray": line.dash === "dot" && "3",
    }),
    dots &&
      svg("path", {
        ...pen,
        d: dots.join(""),
        "stroke-width": marker.size,
        "stroke-linecap": "round",
      }),
  ];
}
