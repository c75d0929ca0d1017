// What the address says of the charts: their axis, zoom and order, and those of the user's own.

import { isPattern, matcher } from "../core/search.js";
import * as state from "../core/state.js";

const SHADOWED = /^(metric\.)*(step|time|elapsed)$/;

export const AXES = [
  ["step", "Step"],
  ["elapsed", "Seconds elapsed"],
  ["time", "Wall time"],
];

/** A metric as the X axis. One that is named as another axis is gets a prefix, as in `Store`. */
export const axisOf = (key) => (SHADOWED.test(key) ? `metric.${key}` : key);

export function settings() {
  const by = (state.get("view") !== "run" && state.get("by")) || null;
  const smooth = Math.min(Math.max(state.numberOf("smooth"), 0), 0.999);
  return { x: state.get("x") || "step", smooth, by, superseded: !by && state.has("superseded") };
}

/** The key of the metric that is the X axis, if one is. */
export function xKey() {
  const { x } = settings();
  if (AXES.some(([name]) => name === x)) return null;
  return SHADOWED.test(x) ? x.slice("metric.".length) : x;
}

/** All charts share the x range. The y range is each one's own. */
export function zoomOf(id) {
  const own = state.entry("zoom", 5, id) ?? [];
  return {
    xRange: state.rangeOf(own.slice(0, 2)) ?? state.rangeOf(state.tuples("span", 2)[0]),
    yRange: state.rangeOf(own.slice(2)),
  };
}

export function setZoom(id, zoom) {
  if (!zoom) return resetZoom();
  const [x, y] = [zoom.x ?? zoomOf(id).xRange, zoom.y ?? zoomOf(id).yRange];
  state.set({ span: x && [x], ...state.withEntry("zoom", 5, id, y && [null, null, ...y]) });
}

export const isZoomed = () => state.has("span") || state.has("zoom");
export const resetZoom = () => state.set({ span: null, zoom: null });

/** The user's own charts. Each has `names` of metrics, which may be patterns, and `expressions`. */
export function ownCharts() {
  const texts = (list) => (Array.isArray(list) ? list.map(String) : []);
  return state.tuples("chart", 4).map(([id, title, names, expressions]) => ({
    ...{ id: String(id), title: String(title), isOwn: true },
    ...{ names: texts(names), expressions: texts(expressions) },
  }));
}

export const chartOf = (key) => ({ id: key, title: key, names: [key], expressions: [] });

/** A pattern for the keys that a search finds. A plain name stands for that key alone. */
export const asPart = (text) => (isPattern(text) || !text.trim() ? "" : ".*") + text.trim();

/** The keys that some names and patterns stand for. */
export function resolve(names, keys) {
  const found = (name) =>
    keys.includes(name) ? [name] : isPattern(name) ? keys.filter(matcher(name)) : [];
  return [...new Set(names.flatMap(found))];
}

/** The ids of the charts at the top, in their order. One's own are always there. */
export const pinned = () => [
  ...new Set([...state.list("pin"), ...ownCharts().map(({ id }) => id)]),
];

/** Moves a pinned chart past its neighbour among those that are shown. */
export function move(id, by, shown) {
  const [all, other] = [pinned(), shown[shown.indexOf(id) + by]];
  if (other != null)
    state.set({ pin: all.map((each) => (each === id ? other : each === other ? id : each)) });
}
