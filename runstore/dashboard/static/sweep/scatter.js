// The picture of one field against another, with a dot for each run.

import * as format from "../core/format.js";
import { frame } from "../drawing/axes.js";
import { circle, path } from "../drawing/shapes.js";
import { described } from "./parallel.js";

const NEAR = 14; // pixels

/** Takes two axes and the runs, as `coordinates` does. Gives the `picture` and its `remarks`. */
export function scatter(across, up, runs) {
  const placed = runs.filter((run) =>
    [across, up].every(({ field, scale }) => scale.place(run.cells.get(field)) != null),
  );
  const lacking = runs.length - placed.length;
  const remarks = [
    lacking > 0 && `${format.plural(lacking, "run")} without a finite value of both`,
    ...[across, up].map(
      ({ field, scale }) => scale.isLog && `${format.label(field)} on a log scale`,
    ),
    across.scale.isByRank && `the values of ${format.label(across.field)} are spaced evenly`,
  ].filter(Boolean);

  function picture(sheet) {
    const axes = frame(
      sheet,
      ...[across, up].map(({ field, scale }) => ({ scale, title: format.label(field) })),
    );
    const dots = placed.map((run) => ({
      run,
      x: axes.x.place(run.cells.get(across.field)),
      y: axes.y.place(run.cells.get(up.field)),
    }));
    const dot = ({ run: { inside, color, run_id }, x, y }) =>
      path(circle(x, y, 4), {
        fill: inside ? color : sheet.inks.muted,
        opacity: inside ? 0.85 : 0.2,
        owners: [run_id],
      });
    const probe = (x, y) => {
      const distance = (each) => Math.hypot(each.x - x, each.y - y);
      const [closest] = dots
        .filter((each) => distance(each) < NEAR)
        .sort((a, b) => distance(a) - distance(b));
      return closest && described(closest.run, [across.field, up.field]);
    };
    return { ...axes, shapes: [axes.shapes, dots.toReversed().map(dot)], probe, dots };
  }
  return { picture, remarks };
}
