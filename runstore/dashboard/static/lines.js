// Turning curves into Plotly's traces, and into a tooltip.
//
// A line is `{name, color, x, value}`, with `raw` if it is smoothed, `tail` if it is superseded,
// and `std` and `count` if it is a mean. A value that is not finite is null.

import { h, swatch } from "./dom.js";
import * as format from "./format.js";
import { axis, draw, hideTip, showTip } from "./plot.js";
import { sketch } from "./sketch.js";
import { ink } from "./theme.js";

const FEW_POINTS = 12;
const MANY_LINES = 20;
const TIP_ROWS = 12;
const MARKS = {
  checkpoint: { symbol: "diamond", size: 6.5, text: "checkpoint" },
  best: { symbol: "star", size: 11, text: "best checkpoint" },
  resume: { symbol: "triangle-right", size: 12, text: "resumed" },
};
const INEXACT = { symbol: "triangle-right-open", size: 17 };

const X_FORMATS = new Map([
  ["time", format.time],
  ["elapsed", format.duration],
  ["step", format.count],
]);

const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 6 });
const X_TICKS = new Map([
  ["time", (x) => format.time(x).slice(5)],
  ["step", (x) => (Number.isInteger(x) ? short.format(x).replace("K", "k") : "")],
]);

function compose(whole, look) {
  const [x0, x1, y0, y1] = look.zoom ?? [];
  const lines = x0 == null ? whole : whole.flatMap((line) => within(line, x0, x1));
  const isAlone = new Set(whole.map((line) => line.id)).size === 1; // so colour need not tell whose
  const traces = [
    ...lines.flatMap((line) => shadow(line, lines.length)),
    ...lines.map((line) => stroke(line, lines.length, isAlone)),
    ...marked(lines, look.marks ?? [], isAlone),
  ];
  const xRange = x0 == null ? undefined : [x0, x1];
  const yRange = y0 == null || (look.log && y0 <= 0) ? undefined : [y0, y1];
  return { lines, traces, xRange, yRange };
}

/** What `drawLines` would, at once, but with no zoom or tooltip. */
export function sketchLines(node, whole, look) {
  const { traces, xRange, yRange } = compose(whole, look);
  const label = (value) => format.number(value, 6);
  sketch(
    node,
    traces,
    { label: X_TICKS.get(look.x) ?? label, range: xRange, ticks: look.x === "time" ? 3 : 6 },
    { label, range: yRange, log: look.log },
  );
}

/**
 * `look` has the axis `x`, and may have `log`, `fromZero`, `unit`, `marks`, `onzoom` and a `zoom`
 * of four bounds or nulls.
 */
export function drawLines(node, whole, look) {
  const { lines, traces, xRange, yRange } = compose(whole, look);
  const place = look.x === "time" ? (x) => x.map((each) => format.time(each, 23)) : (x) => x;
  const layout = {
    hovermode: "x",
    hoverdistance: -1,
    xaxis: axis({
      type: look.x === "time" ? "date" : "linear",
      range: xRange && place(xRange),
      exponentformat: look.x === "step" ? "B" : "e",
      dtick: look.x === "step" ? stepTicks(lines, xRange) : undefined,
      minexponent: 3,
      showgrid: false,
      showline: true,
      tickangle: 0,
      automargin: look.x === "time",
      nticks: look.x === "time" ? 4 : 7,
      showspikes: true,
      spikemode: "across",
      spikesnap: "cursor",
      spikethickness: -1,
      spikedash: "solid",
      spikecolor: ink("muted"),
    }),
    yaxis: axis({
      type: look.log ? "log" : "linear",
      range: yRange?.map((y) => (look.log ? Math.log10(y) : y)),
      tickformat: look.unit === "B" ? ".3~s" : ".6~g",
      automargin: true,
      ticksuffix: look.unit ?? "",
      rangemode: look.fromZero ? "tozero" : "normal",
      ticklabelstandoff: 6,
      dtick: look.log && !yRange ? logTicks(lines) : undefined,
      minorloglabels: "complete",
    }),
    dragmode: look.onzoom ? "zoom" : false,
  };
  node.shown = { lines, look };
  const events = {
    hover: (e) => hover(node.shown, e),
    unhover: hideTip,
    doubleclick: () => node.shown.look.onzoom?.(null),
    relayout: (e) => zoomed(node.shown.look, e),
  };
  return draw(
    node,
    traces.map((trace, at) => ({ uid: `n${at}`, hoverinfo: "skip", ...trace, x: place(trace.x) })),
    layout,
    events,
  );
}

/** Fades all lines but those of one run. With null, none. */
export function stress(node, id) {
  const any = node.data?.some((trace) => trace.meta === id);
  for (const { uid, meta } of node.data ?? []) {
    node.querySelector(`.trace${uid}`)?.classList.toggle("faded", any && meta !== id);
  }
}

/** Over a few steps Plotly would label fractions of them. */
function stepTicks(lines, range) {
  const ends = range ?? lines.flatMap((line) => [line.x[0], line.x.at(-1)]);
  return Math.max(...ends) - Math.min(...ends) <= 5 ? 1 : undefined;
}

/**
 * Over about one decade Plotly would label every digit, and they overlap. So it would around a
 * constant, which gets a decade each way. "D2" is 1, 2 and 5.
 */
function logTicks(lines) {
  const positive = lines.flatMap((line) => line.value.filter((value) => value > 0));
  const [low, high] = [Math.min, Math.max].map((pick) =>
    positive.reduce((a, b) => pick(a, b), positive[0]),
  );
  return high === low || (high / low >= 6 && high / low < 100) ? "D2" : undefined;
}

/** The part of a line that crosses a range, if any. The y axis then fits what is in sight. */
function within(line, low, high) {
  const crosses = (x, at) => {
    const next = line.x[at + 1] ?? x;
    return Math.max(x, next) >= low && Math.min(x, next) <= high;
  };
  const [first, last] = [line.x.findIndex(crosses), line.x.findLastIndex(crosses)];
  const cut = ([name, value]) => [
    name,
    Array.isArray(value) ? value.slice(first, last + 2) : value,
  ];
  return first < 0 ? [] : [Object.fromEntries(Object.entries(line).map(cut))];
}

function stroke(line, among, isAlone) {
  const isTail = line.tail != null;
  const color = isTail && isAlone ? ink("bad") : line.color;
  const isLonely = (at) => line.value[at - 1] == null && line.value[at + 1] == null;
  const dotted =
    line.x.length <= FEW_POINTS || line.value.some((value, at) => value != null && isLonely(at));
  return {
    x: line.x,
    y: line.value,
    meta: line.id,
    mode: dotted ? "lines+markers" : "lines",
    marker: { size: 4, color },
    line: {
      color,
      width: among > MANY_LINES ? 1 : 1.6,
      dash: isTail ? "dot" : "solid",
    },
    opacity: isTail ? 0.7 : 1,
    hoverinfo: "none",
  };
}

/** The band of a mean, or the values before smoothing. */
function shadow(line, among) {
  const base = { x: line.x, meta: line.id, mode: "lines" };
  if (line.std) {
    const edge = (sign) =>
      line.value.map((mean, at) => (mean == null ? null : mean + sign * (line.std[at] ?? 0)));
    const hidden = { ...base, line: { width: 0 } };
    return [
      { ...hidden, y: edge(-1) },
      { ...hidden, y: edge(1), fill: "tonexty", fillcolor: `${line.color}2e` },
    ];
  }
  if (!line.raw || line.tail != null || among > MANY_LINES) return [];
  return [{ ...base, y: line.raw, line: { color: line.color, width: 1 }, opacity: 0.16 }];
}

function nearest(xs, x) {
  let best = 0;
  for (let at = 1; at < xs.length; at++)
    if (Math.abs(xs[at] - x) <= Math.abs(xs[best] - x)) best = at;
  return best;
}

/** The height of a line at `x`, or null beyond its ends. */
function heightAt({ x: xs, value }, x) {
  const after = xs.findIndex((each) => each >= x);
  if (xs[after] === x) return value[after];
  if (after < 1 || value[after] == null || value[after - 1] == null) return null;
  const share = (x - xs[after - 1]) / (xs[after] - xs[after - 1]);
  return value[after - 1] * (1 - share) + value[after] * share;
}

/** One trace with the checkpoints, the resumes, and a cross where a curve stops being finite. */
function marked(lines, marks, isAlone) {
  const points = [];
  for (const line of lines.filter((line) => line.tail == null)) {
    for (const mark of marks.filter((mark) => mark.run_id === line.id)) {
      if (mark.kind === "checkpoint" && lines.length > MANY_LINES) continue;
      points.push({
        x: mark.step,
        y: heightAt(line, mark.step),
        color: line.color,
        ...MARKS[mark.kind],
        ...(mark.verdict === "differs" && INEXACT),
      });
    }
    line.value.forEach((value, at) => {
      if (value != null && line.value[at + 1] === null)
        points.push({ x: line.x[at], y: value, color: line.color, symbol: "x", size: 10 });
    });
  }
  const shown = points.filter((point) => point.y != null);
  const each = (name) => shown.map((point) => point[name]);
  const marker = {
    color: isAlone ? ink("text") : each("color"),
    symbol: each("symbol"),
    size: each("size"),
    opacity: 1,
    line: { width: 1, color: ink("surface") },
  };
  return shown.length
    ? [{ x: each("x"), y: each("y"), mode: "markers", marker, cliponaxis: false }]
    : [];
}

/** Plotly gives a date axis as local time in text, or as that text's milliseconds in UTC. */
function fromAxis(x, look) {
  if (look.x !== "time") return x;
  return typeof x === "number"
    ? x + new Date(x).getTimezoneOffset() * 60000
    : new Date(x.replace(" ", "T").padEnd(16, "T00:00")).getTime();
}

function remark({ kind, step, verdict }) {
  return `${MARKS[kind].text} at ${format.count(step)}${verdict ? `: ${verdict}` : ""}`;
}

function hover({ lines, look }, { event, xvals, yvals }) {
  const [x, y] = [fromAxis(xvals[0], look), yvals[0]];
  const rows = lines
    .filter((line) => line.x.length)
    .map((line) => ({ line, at: nearest(line.x, x) }));
  if (!rows.length) return;
  const valueOf = ({ line, at }) => line.value[at];
  const scaled = (value) => (look.log ? Math.log10(value) : value);
  const distance = (row) =>
    valueOf(row) == null ? Infinity : Math.abs(scaled(valueOf(row)) - y) || 0;
  const covers = ({ line }) => line.x.some((each) => each <= x) && line.x.some((each) => each >= x);
  const near = rows.filter((row) => row.line.tail == null || covers(row));
  near.sort((a, b) => covers(b) - covers(a) || distance(a) - distance(b));
  const [closest] = near;
  if (!closest) return;
  const xText = X_FORMATS.get(look.x) ?? format.number;
  const yText = look.unit === "B" ? format.bytes : (value) => format.number(value, 5);
  const here = closest.line.x[closest.at];

  const row = (each) => {
    const { line, at } = each;
    const events = (look.marks ?? []).filter(
      (mark) => mark.run_id === line.id && line.tail == null && nearest(line.x, mark.step) === at,
    );
    const remarks = [
      line.std &&
        `± ${format.number(line.std[at] ?? 0, 3)}, ${format.plural(line.count[at], "run")}`,
      line.raw && line.raw[at] != null && `raw ${yText(line.raw[at])}`,
      line.x[at] !== here && `at ${xText(line.x[at])}`,
      line.tail != null && `superseded, attempt ${line.tail}`,
      ...events.map(remark),
    ];
    const cells = [
      h("td", swatch(line.color), format.shorten(line.name, 44)),
      h("td.number", valueOf(each) == null ? "not finite" : yText(valueOf(each))),
    ];
    return h(
      "tr",
      { class: each === closest && "closest" },
      cells,
      h("td.muted", remarks.filter(Boolean).join(" · ")),
    );
  };
  const listed = near.slice(0, TIP_ROWS).sort((a, b) => valueOf(b) - valueOf(a));
  const rest = near.length > TIP_ROWS && h("p.muted", `and ${near.length - TIP_ROWS} more`);
  showTip(event, h("h4", `${look.x} ${xText(here)}`), h("table", listed.map(row)), rest);
}

function zoomed(look, change) {
  const bounds = (name) =>
    `${name}.range[0]` in change || `${name}.range[1]` in change
      ? [0, 1].map((end) => change[`${name}.range[${end}]`])
      : null;
  const [xs, ys] = [bounds("xaxis"), bounds("yaxis")];
  if (!(xs || ys) || [...(xs ?? []), ...(ys ?? [])].includes(undefined)) return;
  const before = look.zoom ?? [null, null, null, null];
  const x = xs?.map((each) => fromAxis(each, look)) ?? before.slice(0, 2);
  const y = ys?.map((each) => (look.log ? 10 ** each : each)) ?? before.slice(2);
  look.onzoom([...x, ...y]);
}
