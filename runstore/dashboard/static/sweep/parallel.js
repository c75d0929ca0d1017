// Parallel coordinates, with a handle on each axis that narrows it to a range of values.
//
// An axis has a `field`, a `scale` and perhaps a `range`. A run has a `color`, its `cells` by field,
// and is `inside` all ranges or not.

import { fill, h } from "../core/dom.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import { plot } from "../drawing/plot.js";
import { path, rectangle, text, widthOf } from "../drawing/shapes.js";
import * as listing from "../runs/listing.js";
import { isWithin } from "./scales.js";

const [TOP, BOTTOM, SIDE, LEAST_GAP] = [48, 34, 100, 120]; // pixels
export const HEIGHT = 400;
const SPAN = HEIGHT - TOP - BOTTOM;
const SPREAD = 10; // pixels, or runs with one setting would hide each other
const NEAR = 8;
const PRESSES = 40; // of an arrow key, at most, from one end of an axis to the other
export const KEYS = "Up and down move the upper end, and with Shift the lower. Escape clears.";

const yOf = (share) => (share == null ? HEIGHT - 10 : TOP + SPAN * (1 - share));
export const widthFor = (axes) => 2 * SIDE + LEAST_GAP * (axes.length - 1);

/** What the tooltip says of a run. */
export function described(run, fields) {
  const row = (field) =>
    h("tr", h("td.muted", format.label(field)), h("td.number", format.whole(run.cells.get(field))));
  return {
    tip: [h("h4", format.shorten(run.name, 56)), h("table", fields.map(row))],
    ...{ owners: [run.run_id], link: listing.runLink(run.run_id) },
  };
}

export const coordinates =
  (axes, runs) =>
  ({ width, inks }) => {
    const gap = (width - 2 * SIDE) / (axes.length - 1);
    const lines = runs.map((run, number) => {
      const spread = SPREAD * (0.5 - (number + 0.5) / runs.length);
      const height = ({ field, scale }) =>
        yOf(scale.place(run.cells.get(field))) - (field.startsWith("config:") ? spread : 0);
      return { ...run, ys: axes.map(height) };
    });
    const stroke = ({ ys, color, inside, run_id }) => {
      const bend = (y, at) => {
        const [x, middle] = [SIDE + at * gap, SIDE + (at - 0.5) * gap].map(Math.round);
        return at
          ? `C${middle},${ys[at - 1].toFixed(1)} ${middle},${y.toFixed(1)} ${x},${y.toFixed(1)}`
          : `M${x},${y.toFixed(1)}`;
      };
      const isDense = runs.length > 100;
      const pen = {
        stroke: inside ? color : inks.muted,
        width: isDense ? 1 : 1.8,
        owners: [run_id],
      };
      return path(ys.map(bend).join(""), { ...pen, opacity: !inside ? 0.1 : isDense ? 0.45 : 0.8 });
    };
    const axis = ({ field, scale, range }, at) => {
      const [x, [kind, key]] = [Math.round(SIDE + at * gap), format.split(field)];
      const tick = (label, y) => {
        const size = widthOf(label, inks.sans);
        return [
          path(rectangle(x - 12 - size, y - 7, size + 4, 14), {
            fill: inks.surface,
            opacity: 0.85,
          }),
          text(label, x - 10, y + 4, { anchor: "end", fill: inks.text }),
        ];
      };
      const held = range ? scale.values.filter((value) => isWithin(value, range)) : [];
      const [low, high] = [held[0], held.at(-1)].map((value) => yOf(scale.place(value)));
      return [
        path(`M${x + 0.5},${TOP}v${SPAN}`, { stroke: inks.muted }),
        held.length > 0 &&
          path(rectangle(x - 7, high - 7, 15, low - high + 14), {
            fill: inks.accent,
            opacity: 0.3,
          }),
        text(kind + (scale.isLog ? ", log" : ""), x, 14, { anchor: "middle" }),
        text(format.shorten(key, Math.min(26, gap / 7)), x, 30, {
          anchor: "middle",
          size: 12,
          bold: true,
          fill: inks.text,
        }),
        scale.ticks.map((value) => tick(scale.label(value), yOf(scale.place(value)))),
        runs.some((run) => scale.place(run.cells.get(field)) == null) && tick("none", yOf(null)),
      ];
    };
    const probe = (x, y) => {
      const at = Math.max(0, Math.min(axes.length - 2, Math.floor((x - SIDE) / gap)));
      // The curve's own parameter at this x, by bisection, and then its height there.
      let t = 0.5;
      for (let step = 0.25; step > 0.002; step /= 2)
        t += 1.5 * t * (1 - t) + t ** 3 < (x - SIDE) / gap - at ? step : -step;
      const distance = ({ ys }) =>
        Math.abs(ys[at] + (ys[at + 1] - ys[at]) * t * t * (3 - 2 * t) - y);
      const [closest] = lines
        .filter((line) => line.inside && distance(line) < NEAR)
        .sort((a, b) => distance(a) - distance(b));
      return (
        closest &&
        described(
          closest,
          axes.map(({ field }) => field),
        )
      );
    };
    const ordered = lines.toReversed().sort((a, b) => a.inside - b.inside);
    return {
      shapes: [ordered.map(stroke), axes.map(axis)],
      box: [SIDE, TOP - 8, width - 2 * SIDE, HEIGHT - TOP + 8],
      probe,
      lines,
      axes,
    };
  };

/** Moves the upper end of an axis's range by a value or a few, or with Shift the lower. */
function press(event, field, values) {
  const way = { ArrowUp: 1, ArrowDown: -1, Escape: 0 }[event.key];
  if (way == null || event.altKey || !values.length) return;
  event.preventDefault();
  const [range, last] = [state.entry("range", 3, field), values.length - 1];
  const isHeld = (value) => range && isWithin(value, range);
  let [low, high] = values.some(isHeld)
    ? [values.findIndex(isHeld), values.findLastIndex(isHeld)]
    : [0, last];
  const by = way * Math.ceil(values.length / PRESSES);
  if (event.shiftKey) low = Math.max(0, Math.min(high, low + by));
  else high = Math.max(low, Math.min(last, high + by));
  const isWhole = !way || (low === 0 && high === last);
  state.set(
    state.withEntry("range", 3, field, isWhole ? null : [values[low], values[high]]),
    way !== 0,
  );
}

/** It keeps in the address the least and the greatest value that were dragged over. */
function handle({ field, scale }, share) {
  const band = h("div");
  const style = {
    left: `calc(${SIDE}px + ${share} * (100% - ${2 * SIDE}px))`,
    top: `${TOP - 8}px`,
    height: `${SPAN + 16}px`,
  };
  const label = `Range of ${format.label(field)}. ${KEYS}`;
  const names = { role: "group", title: label, "aria-label": label, "data-field": field };
  const node = h(".handle", { style, tabindex: 0, ...names }, band);
  let start = null;
  const ends = (event) => [start, event.offsetY].sort((a, b) => a - b);
  return Object.assign(node, {
    onkeydown: (event) => press(event, field, scale.values),
    onpointerdown: (event) => ((start = event.offsetY), node.setPointerCapture(event.pointerId)),
    onpointermove(event) {
      const [from, to] = ends(event);
      if (start !== null) Object.assign(band.style, { top: `${from}px`, height: `${to - from}px` });
    },
    onpointerup(event) {
      if (start === null) return;
      const [from, to] = ends(event).map((end) => end + TOP - 8);
      const held = scale.values.filter(
        (v) => yOf(scale.place(v)) >= from && yOf(scale.place(v)) <= to,
      );
      [start, band.style.height] = [null, 0];
      state.setEntry(
        "range",
        3,
        field,
        to - from > 3 && held.length ? [held[0], held.at(-1)] : null,
      );
    },
  });
}

export function parallel() {
  const [drawing, handles] = [plot("Parallel coordinates"), h("div")];
  const inner = h(".parallel", { style: { height: `${HEIGHT}px` } }, drawing.node, handles);
  return {
    node: h(".scroll", inner),
    show(axes, picture) {
      inner.style.minWidth = `${widthFor(axes)}px`;
      fill(
        handles,
        axes.map((axis, at) => handle(axis, at / (axes.length - 1))),
      );
      drawing.show(picture);
    },
  };
}
