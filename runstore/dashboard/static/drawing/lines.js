// The picture of some curves, and its tooltip.
//
// A line is `{id, owners, name, color, x, value}`. It may have a `dash`, `raw` if it is smoothed,
// `tail` if it is superseded, and `std` and `count` if it is a mean. What is not finite is null.

import { h, swatch } from "../core/dom.js";
import * as format from "../core/format.js";
import { extent, frame, nearest } from "./axes.js";
import { circle, clip, path, polygon, through } from "./shapes.js";

export const MANY_LINES = 20;
const FEW_POINTS = 12;
const TIP_ROWS = 12;
const NEAR = 6; // pixels from a line, within which its run is highlighted
const ASIDE = 16; // pixels by which a mark makes way for another
const MARKS = {
  checkpoint: ["checkpoint", (x, y) => polygon(x, y, 4, [4.5])],
  best: ["best checkpoint", (x, y) => polygon(x, y, 10, [8, 3.6])],
  resume: ["resumed", (x, y) => polygon(x, y, 3, [7], 0)],
  gap: ["not finite", (x, y) => polygon(x, y, 12, [6.5, 6.5, 2.2], 0.083)],
};
const X_FORMATS = { time: format.time, elapsed: format.duration, step: format.count };
const X_TITLES = { time: "wall time", elapsed: "seconds elapsed" };

const own = (table, name) => (Object.hasOwn(table, name) ? table[name] : undefined);

/** The height of a line at `x`, or null beyond its ends. */
function heightAt(xs, values, x) {
  const after = xs.findIndex((each) => each >= x);
  if (xs[after] === x) return values[after];
  if (after < 1 || values[after] == null || values[after - 1] == null) return null;
  const share = (x - xs[after - 1]) / (xs[after] - xs[after - 1]);
  return values[after - 1] * (1 - share) + values[after] * share;
}

/** The part of a line that crosses a range, if any. */
function within(line, [low, high]) {
  const crosses = (x, at) => {
    const next = line.x[at + 1] ?? x;
    return Math.max(x, next) >= low && Math.min(x, next) <= high;
  };
  const [first, last] = [line.x.findIndex(crosses), line.x.findLastIndex(crosses)];
  const cut = ["x", "value", "raw", "std", "count"]
    .filter((name) => line[name])
    .map((name) => [name, line[name].slice(first, last + 2)]);
  return first < 0 ? [] : [{ ...line, ...Object.fromEntries(cut) }];
}

const edge = (line, sign) =>
  line.value.map((mean, at) => (mean == null ? null : mean + sign * (line.std[at] ?? 0)));

/** The range without the values that lie far from the middle four fifths. */
function typical(lists, passes) {
  const sorted = Float64Array.from(lists.flat().filter((y) => y != null && passes(y))).sort();
  const [low, high] = [0.1, 0.9].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
  const reach = 1.5 * (high - low);
  return extent([sorted], (y) => y >= low - reach && y <= high + reach);
}

/**
 * `look` has the axis `x` and a `title`. It may have `xRange`, `yRange`, `log`, `typical` to ignore
 * outliers, `fromZero`, a `unit` and `marks`. Gives the `picture` and `remarks` on what it leaves
 * out, or else `why` there is nothing to draw.
 */
export function curves(whole, look) {
  const lines = look.xRange ? whole.flatMap((line) => within(line, look.xRange)) : whole;
  const xRange = look.xRange ?? extent(lines.map((line) => line.x));
  const isShown = (x) => x != null && x >= xRange[0] && x <= xRange[1];
  const inSight = (line, values) => [
    ...values.filter((_, at) => isShown(line.x[at])),
    ...(look.xRange ?? []).map((x) => heightAt(line.x, values, x)),
  ];
  if (!lines.length || !xRange)
    return { why: look.xRange ? "No points in this zoom." : "No points along this axis." };
  const hasRaw = (line) => line.raw && line.tail == null && lines.length <= MANY_LINES;
  const main = lines.map((line) => inSight(line, line.value));
  const around = lines.flatMap((line) =>
    (line.std ? [edge(line, -1), edge(line, 1)] : hasRaw(line) ? [line.raw] : []).map((values) =>
      inSight(line, values),
    ),
  );
  const passes = (y) => Number.isFinite(y) && (!look.log || y > 0);
  if (!extent(main))
    return { why: `Every value ${look.xRange ? "in this zoom " : ""}is NaN or infinite.` };
  if (!extent(main, passes)) return { why: "No value is above zero, as a log scale needs." };
  const zoomed = look.yRange && passes(look.yRange[0]) ? look.yRange : null;
  const all = [...main, ...around, look.fromZero ? [0] : []];
  const yRange = zoomed ?? (look.typical ? typical(main, passes) : extent(all, passes));

  const counted = (test) => main.reduce((sum, ys) => sum + ys.filter(test).length, 0);
  const beyond = counted((y) => passes(y) && (y < yRange[0] || y > yRange[1]));
  const unplaced = look.log ? counted((y) => y != null && y <= 0) : 0;
  const named = (some) => format.some(some.map((line) => line.name));
  const broken = lines.filter((line) => line.value.includes(null));
  const adrift = whole.filter((line) => line.x.includes(null));
  const remarks = [
    broken.length > 0 && `NaN or infinite values in ${named(broken)}`,
    adrift.length > 0 && `points whose X is NaN or infinite in ${named(adrift)}`,
    beyond > 0 && `${format.plural(beyond, "point")} beyond the y range`,
    unplaced > 0 && `${format.plural(unplaced, "point")} not above zero`,
  ].filter(Boolean);

  function picture(sheet) {
    const xTitle = own(X_TITLES, look.x) ?? look.x.replace(/^metric\./, "");
    const axes = frame(
      sheet,
      { range: xRange, unit: ["step", "time"].includes(look.x) && look.x, title: xTitle },
      {
        range: yRange,
        log: look.log,
        spare: zoomed ? 0 : 0.05,
        unit: look.unit,
        title: look.title,
      },
    );
    const isAlone = new Set(whole.map((line) => line.name)).size === 1; // so colour need not tell
    const placed = lines.map((line) => ({
      ...line,
      xs: line.x.map(axes.x.place),
      ys: line.value.map(axes.y.place),
      ink: line.tail != null && isAlone ? sheet.inks.bad : line.color,
    }));
    const faint = ({ xs, raw, color, owners }) =>
      path(through(xs, raw.map(axes.y.place)), { stroke: color, opacity: 0.16, owners });
    const wanted = placed.flatMap((line) => marked(line, look, axes, lines.length));
    const marks = spread(wanted, axes.box, lines.length);
    const mark = ({ kind, at, line, isOpen }) => {
      const color = isAlone ? sheet.inks.text : line.color;
      const ink = isOpen
        ? { fill: sheet.inks.surface, stroke: color, width: 1.8 }
        : { fill: color, stroke: sheet.inks.surface };
      return path(MARKS[kind][1](...at), { ...ink, owners: line.owners });
    };
    const [left, top, width, height] = axes.box;
    const shapes = [
      axes.shapes,
      clip(
        [left - 2, top - 2, width + 4, height + 4],
        [
          placed.map((line) => (line.std ? band(line, axes) : hasRaw(line) && faint(line))),
          placed.map((line) => stroke(line, lines.length)),
        ],
      ),
      marks.map(mark),
    ];
    const probe = (x, y) => probed(placed, { ...look, xTitle }, axes, sheet.inks, x, y);
    return { ...axes, shapes, probe, lines: placed, marks };
  }

  return { picture, remarks };
}

function stroke({ xs, ys, ink, tail, dash, owners }, among) {
  const isDrawn = (at) => Number.isFinite(xs[at] + ys[at]);
  const isDotted = (at) => xs.length <= FEW_POINTS || !(isDrawn(at - 1) || isDrawn(at + 1));
  const dots = xs
    .map((x, at) => (isDrawn(at) && isDotted(at) ? circle(x, ys[at], 2) : ""))
    .join("");
  const style = { owners, opacity: tail == null ? 1 : 0.7 };
  const pen = {
    stroke: ink,
    width: among > MANY_LINES ? 1 : 1.5,
    dash: tail == null ? dash : [2, 3],
  };
  return [path(through(xs, ys), { ...style, ...pen }), dots && path(dots, { ...style, fill: ink })];
}

/** An outline for each stretch between gaps. What a log scale cannot place goes off the foot. */
function band(line, axes) {
  const foot = axes.box[1] + axes.box[3] + 10;
  const [lower, upper] = [-1, 1].map((sign) => edge(line, sign).map(axes.y.place));
  const stretches = [[]];
  line.ys.forEach((y, at) => (Number.isNaN(y) ? stretches.push([]) : stretches.at(-1).push(at)));
  const outline = (ats) => {
    const back = ats.toReversed();
    const ys = [...ats.map((at) => upper[at]), ...back.map((at) => lower[at] || foot)];
    return through(
      [...ats, ...back].map((at) => line.xs[at]),
      ys,
    );
  };
  const style = { fill: line.color, opacity: 0.18, owners: line.owners };
  return path(stretches.map(outline).join(""), style);
}

/** A line's checkpoints and resumes, and a cross for each gap. */
function marked(line, look, { x, y, box: [left, top, width, height] }, among) {
  if (line.tail != null) return [];
  const isAcross = (px) => px >= left - 1 && px <= left + width + 1;
  const marks = (look.marks ?? []).filter((mark) => mark.run_id === line.id);
  const found = [];
  for (const { kind, step, verdict } of marks) {
    const [px, py] = [x.place(step), y.place(heightAt(line.x, line.value, step))];
    const isInside = isAcross(px) && py >= top - 1 && py <= top + height + 1;
    if (isInside && (kind !== "checkpoint" || among <= MANY_LINES))
      found.push({ kind, at: [px, py], line, isOpen: verdict === "differs" });
  }
  // A cross is on the last value before a gap, or else at the edge, so that none is ever hidden.
  const cross = (px, py) =>
    found.push({ kind: "gap", at: [px, Math.max(top, Math.min(top + height, py))], line });
  line.value.forEach((value, n) => {
    if (!isAcross(line.xs[n])) return;
    if (value == null && !isAcross(line.xs[n - 1])) cross(line.xs[n], top);
    if (value != null && line.value[n + 1] === null)
      cross(line.xs[n], Number.isNaN(line.ys[n]) ? Infinity : line.ys[n]);
  });
  return found;
}

/** A resume starts from a checkpoint, as a fork may too, so it steps aside for stars and others. */
function spread(marks, [, top, , height], among) {
  const taken = marks.filter(({ kind }) => kind === "best").map(({ at }) => at);
  return marks.map((mark) => {
    if (mark.kind !== "resume") return mark;
    const [x, y] = mark.at;
    const places = [0, 1, 2, 3].map((n) => [x, y + n * (y > top + height / 2 ? -ASIDE : ASIDE)]);
    const isFree = ([px, py]) => taken.every((at) => Math.hypot(at[0] - px, at[1] - py) > NEAR);
    const at = places.find(isFree) ?? places[1];
    if (among <= MANY_LINES) taken.push(at);
    return { ...mark, at };
  });
}

function probed(lines, look, { box }, inks, x, y) {
  const rows = lines
    .map((line) => {
      const at = nearest(line.xs, x);
      const covers = line.xs.some((each) => each <= x) && line.xs.some((each) => each >= x);
      const height = heightAt(line.xs, line.ys, x) ?? line.ys[at];
      return { line, at, covers, distance: Number.isNaN(height) ? 1e9 : Math.abs(height - y) };
    })
    .filter(({ line, covers }) => line.x.length && (line.tail == null || covers))
    .sort((a, b) => b.covers - a.covers || a.distance - b.distance);
  const [closest] = rows;
  if (!closest) return null;
  const xText = own(X_FORMATS, look.x) ?? ((value) => format.number(value, 6));
  const yText = look.unit === "bytes" ? format.bytes : (value) => format.number(value, 6);
  const here = closest.line.x[closest.at];
  const valueOf = ({ line, at }) => line.value[at];
  const textOf = (value) => (value == null ? "not finite" : yText(value));
  const remark = ({ kind, step, verdict }) =>
    `${MARKS[kind][0]} at ${format.count(step)}${verdict ? `: ${verdict}` : ""}`;

  const row = (each) => {
    const { line, at } = each;
    const events = (look.marks ?? []).filter(
      (mark) => mark.run_id === line.id && line.tail == null && nearest(line.x, mark.step) === at,
    );
    const repeats = line.value.filter((_, n) => line.x[n] === line.x[at]);
    const remarks = [
      repeats.length > 1 && `${repeats.length} values: ${format.some(repeats.map(textOf), 5)}`,
      line.std &&
        `± ${format.number(line.std[at] ?? 0, 3)}, ${format.plural(line.count[at], "run")}`,
      line.raw && line.raw[at] != null && `raw ${yText(line.raw[at])}`,
      line.x[at] !== here && `at ${xText(line.x[at])}`,
      line.tail != null && `superseded, attempt ${line.tail}`,
      ...events.map(remark),
    ];
    return h(
      "tr",
      { class: each === closest && "closest" },
      h("td", swatch(line.color), format.shorten(line.name, 56)),
      h("td.number", textOf(valueOf(each))),
      h("td.muted", remarks.filter(Boolean).join(" · ")),
    );
  };
  const listed = rows.slice(0, TIP_ROWS).sort((a, b) => valueOf(b) - valueOf(a));
  const rest = rows.length > TIP_ROWS && h("p.muted", `and ${rows.length - TIP_ROWS} further away`);
  const dot = ({ line, at }) =>
    Number.isFinite(line.xs[at] + line.ys[at]) &&
    path(circle(line.xs[at], line.ys[at], 3.5), { fill: line.ink, stroke: inks.surface });
  const rule = path(`M${Math.floor(x) + 0.5},${box[1]}v${box[3]}`, { stroke: inks.muted });
  return {
    tip: [h("h4", `${look.xTitle} ${xText(here)}`), h("table", listed.map(row)), rest],
    owners: closest.covers && closest.distance <= NEAR ? closest.line.runs : [],
    stops: closest.line.xs,
    over: [rule, clip(box, listed.map(dot))],
  };
}
