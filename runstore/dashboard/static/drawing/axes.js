// Scales, their ticks, and the frame that two of them make.
//
// An axis has a `range`, and may have `log`, `spare` (the share left free at each end), a `title`
// and a `unit`: "step", "time" or "bytes". Or it is a `scale` of a sweep, which has its own ticks.

import * as format from "../core/format.js";
import { path, text, widthOf } from "./shapes.js";

const [MINUTE, HOUR, DAY] = [60e3, 3600e3, 86400e3];
const TIME_STEPS = [
  ...[1, 2, 5, 10, 15, 30].flatMap((n) => [n * 1000, n * MINUTE]),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 7, 14, 28].map((n) => n * DAY),
].sort((a, b) => a - b);

const same = (value) => value;
const finite = (value) => Math.max(-Number.MAX_VALUE, Math.min(Number.MAX_VALUE, value));

/** The least and greatest of the values that pass a test, or null if none does. */
export function extent(lists, passes = Number.isFinite) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists)
    for (const value of list)
      if (value != null && passes(value)) {
        if (value < low) low = value;
        if (value > high) high = value;
      }
  return low <= high ? [low, high] : null;
}

/** The index of the value that is nearest to `x`. */
export function nearest(xs, x) {
  let best = 0;
  for (let at = 1; at < xs.length; at++)
    if (Math.abs(xs[at] - x) <= Math.abs(xs[best] - x)) best = at;
  return best;
}

/** From values to pixels and back. It works in halves, since a range may overflow. */
function scale({ range, log, spare = 0, unit, scale: own }, from, to, room) {
  if (own) {
    const pixel = (share) => from + (0.04 + 0.92 * share) * (to - from);
    const place = (value) => pixel(own.place(value) ?? NaN);
    return { place, ticks: own.ticks.map((v) => ({ at: place(v), label: own.label(v) })) };
  }
  const [forth, back] = log ? [Math.log10, (power) => finite(10 ** power)] : [same, same];
  let [low, high] = range.map(forth);
  const least = unit === "time" ? 1000 : log || unit ? 1 : Math.abs(low) / 10 || 1;
  const margin = low === high ? least : (high / 2 - low / 2) * (2 * spare);
  [low, high] = [finite(low - margin), finite(high + margin)];
  const perHalf = (to - from) / (high / 2 - low / 2);
  const place = (value) =>
    value == null || (log && value <= 0) ? NaN : from + (forth(value) / 2 - low / 2) * perHalf;
  const valueAt = (pixel) => back(2 * (low / 2 + (pixel - from) / perHalf));
  const most = Math.max(2, Math.floor(Math.abs(to - from) / room));
  const pairs =
    unit === "time"
      ? timeTicks(low, high, most)
      : log && high - low >= 1
        ? logTicks(low, high, most)
        : roundTicks(back(low), back(high), most, unit);
  const ticks = pairs.map(([value, label]) => ({ at: place(value), label }));
  return { place, valueAt, ticks, range: [back(low), back(high)] };
}

/** The least of 1, 2 or 5 times a power of ten, of which at most `most` fit in a range. */
function roundStep(low, high, most) {
  const least = high / most - low / most;
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= least);
}

function multiples(step, low, high, most, offset = 0) {
  const first = Math.ceil((low - offset) / step);
  const all = Array.from({ length: most + 1 }, (_, at) => (first + at) * step + offset);
  return [...new Set(all)].filter((value) => Number.isFinite(value) && value <= high);
}

function roundTicks(low, high, most, unit) {
  const step = Math.max(roundStep(low, high, most), unit ? 1 : 0);
  const size = Math.max(Math.abs(low), Math.abs(high));
  const digits = Math.min(17, Math.max(3, Math.ceil(Math.log10(size / step)) + 1 || 3));
  const label = (value) => {
    if (unit === "bytes") return format.bytes(value, digits);
    if (unit !== "step") return format.number(value, digits);
    const [by, suffix] = step >= 1e5 && size >= 1e6 ? [1e6, "M"] : [1e3, "k"];
    return step >= 1e3 && value ? `${format.count(value / by)}${suffix}` : format.count(value);
  };
  return multiples(step, low, high, most).map((value) => [value, label(value)]);
}

function logTicks(low, high, most) {
  const factors = (high - low) * 3 <= most + 2 ? [1, 2, 5] : high - low < 2 ? [1, 3] : [1];
  const step = factors.length > 1 ? 1 : Math.max(1, roundStep(low, high, most));
  return multiples(step, Math.floor(low), high, most + 3)
    .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
    .filter((value) => Math.log10(value) >= low && Math.log10(value) <= high)
    .map((value) => [value, format.number(value)]);
}

/** At round times of the browser's zone. */
function timeTicks(low, high, most) {
  const least = (high - low) / most;
  const step =
    (least > 500 && TIME_STEPS.find((each) => each >= least)) ||
    (least > DAY ? DAY * Math.ceil(least / DAY) : Math.max(1, roundStep(low, high, most)));
  const part = step < 1000 ? [11, 23] : step < MINUTE ? [11, 19] : step < DAY ? [5, 16] : [0, 10];
  const offset = new Date(low).getTimezoneOffset() * MINUTE;
  return multiples(step, low, high, most, offset).map((value) => [
    value,
    format.time(value, 23).slice(...part),
  ]);
}

/** Gives the scales `x` and `y`, the `box` between them, and the `shapes` of grid and labels. */
export function frame({ width, height, inks, titled }, xAxis, yAxis) {
  const [top, right] = [10, width - 22];
  const bottom = height - 24 - (titled ? 20 : 0);
  const y = scale(yAxis, bottom, top, 30);
  const widest = Math.max(0, ...y.ticks.map(({ label }) => widthOf(label, inks.sans)));
  const left = Math.round(Math.max(44, widest + 18) + (titled ? 20 : 0));
  const x = scale(xAxis, left, right, xAxis.unit === "time" ? 90 : 56);
  const crisp = (pixel) => Math.floor(pixel) + 0.5;
  let free = -Infinity;
  const xLabel = ({ at, label }) => {
    const half = widthOf(label, inks.sans) / 2;
    const middle = Math.min(at, width - half - 1);
    if (middle - half < free) return null;
    free = middle + half + 8;
    return [
      path(`M${crisp(at)},${bottom}v4`, { stroke: inks.line }),
      text(label, middle, bottom + 16, { anchor: "middle" }),
    ];
  };
  const title = { anchor: "middle", size: 12, fill: inks.text };
  const shapes = [
    y.ticks.map(({ at, label }) => [
      path(`M${left},${crisp(at)}H${right}`, { stroke: inks.grid }),
      text(label, left - 7, at + 4, { anchor: "end" }),
    ]),
    x.ticks.map(xLabel),
    path(`M${left - 0.5},${top}V${crisp(bottom)}H${right}`, { stroke: inks.line }),
    titled && [
      text(format.shorten(xAxis.title, 80), (left + right) / 2, height - 8, title),
      text(format.shorten(yAxis.title, 48), 18, (top + bottom) / 2, { ...title, upright: true }),
    ],
  ];
  return { x, y, box: [left, top, right - left, bottom - top], shapes };
}
