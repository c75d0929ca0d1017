// Links from earlier versions narrow an axis by a `brush`: two shares of its height as it was then.

import * as state from "../core/state.js";
import { isGiven, order } from "./scales.js";

/** The height that each of some distinct values, in order, had on such an axis. */
function heights(values) {
  if (values.length < 2 || values.some((value) => typeof value !== "number"))
    return values.map((_, at) => (at + 0.5) / values.length);
  const [low, high] = [values[0], values.at(-1)];
  const bend = low > 0 && high / low >= 10 ? Math.log : (value) => value;
  return values.map((value) => (bend(value) - bend(low)) / (bend(high) - bend(low)));
}

/** Turns the address's brushes into ranges. `cellsOf` gives a field's value in each run. */
export function replaceBrushes(cellsOf) {
  const ranges = state.tuples("brush", 3).map(([field, from, to]) => {
    const values = [...new Set(cellsOf(field).filter(isGiven))].sort(order);
    const places = heights(values);
    const held = values.filter((_, at) => places[at] >= from && places[at] <= to);
    return [field, held[0] ?? null, held.at(-1) ?? null];
  });
  const all = [...state.tuples("range", 3), ...ranges];
  state.replace(state.link({ brush: null, range: all.length ? all : null }).slice(1));
}
