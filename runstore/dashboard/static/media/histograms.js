// Histograms: a heat map of all steps, and one step's bins as they were logged.

import { ask } from "../core/api.js";
import { changes, fill, h } from "../core/dom.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import * as theme from "../core/theme.js";
import { frame, nearest } from "../drawing/axes.js";
import { plot } from "../drawing/plot.js";
import { fromSql, saveMenu } from "../drawing/saving.js";
import { clip, path, rectangle, through } from "../drawing/shapes.js";

const LEVELS = 12; // of shade
const MAX_EDGES = 6; // labels under uneven bins

const percent = (share) => `${format.number(100 * share, 3)}%`;

const queryOf = (run, key) =>
  "select step, edges, counts, non_finite from histograms " +
  `where run_id = ${format.literal(run)} and key = ${format.literal(key)}`;

/** Uneven bins are drawn equally wide, or a narrow one would be a spike and a wide one a floor. */
export function asLogged({ edges, counts, non_finite }, url, { run, key, step }) {
  const [size, widths] = [counts.length, counts.map((_, at) => edges[at + 1] - edges[at])];
  const isEven = widths.every((width) => Math.abs(width - widths[0]) <= 1e-3 * widths[0]);
  const every = Math.ceil(edges.length / MAX_EDGES);
  const byBin = {
    ticks: [...edges.keys()].filter((at) => at % every === 0),
    place: (at) => at / size,
    label: (at) => format.number(edges[at], 3),
  };
  function picture(sheet) {
    const axes = frame(
      sheet,
      { title: key, range: [edges[0], edges.at(-1)], spare: 0.02, scale: !isEven && byBin },
      { title: "count", range: [0, Math.max(1, ...counts)], unit: "step" },
    );
    const xs = edges.map((edge, at) => axes.x.place(isEven ? edge : at));
    const foot = axes.y.place(0);
    const bar = (count, at) => {
      const [width, height] = [xs[at + 1] - xs[at], Math.max(1, foot - axes.y.place(count))];
      return count ? rectangle(xs[at], foot - height, width - (width > 6), height) : "";
    };
    const probe = (x) => {
      const at = Math.max(
        0,
        xs.slice(0, -1).findLastIndex((each) => each <= x),
      );
      const [from, to] = [at, at + 1].map((each) => format.number(edges[each], 6));
      return {
        tip: [h("h4", `${from} to ${to}`), format.plural(counts[at], "value")],
        over: path(bar(counts[at], at), { fill: sheet.inks.peak }),
      };
    };
    const bars = path(counts.map(bar).join(""), { fill: sheet.inks.accent });
    return { ...axes, probe, shapes: [axes.shapes, bars], xs };
  }
  const drawing = plot(`${key} at step ${step}`);
  drawing.node.classList.add("bins");
  drawing.show(picture);
  const total = counts.reduce((sum, count) => sum + count, non_finite);
  const lost = `${format.count(non_finite)} NaN or infinite (${percent(non_finite / total)})`;
  const remarks = h(
    "p.remarks",
    `Step ${format.count(step)}: ${format.plural(total, "value")}`,
    non_finite > 0 && [", ", h("span.error", lost)],
    !isEven && " · uneven bins, drawn equally wide",
  );
  const saving = saveMenu(() => ({
    ...{ name: `${run}-${key}-${step}`, picture, remarks: [remarks.textContent] },
    ...fromSql(`${queryOf(run, key)} and step = ${step}`),
  }));
  return [drawing.node, h(".group.end", remarks, saving)];
}

function heat(key, { steps, edges, shares, low, high, lost }, between, current) {
  return (sheet) => {
    const axes = frame(
      sheet,
      { range: between ?? [steps[0], steps.at(-1)], spare: 0.02, unit: "step", title: "step" },
      { range: [edges[0], edges.at(-1)], title: key },
    );
    const [left, top, width, height] = axes.box;
    const [xs, ys] = [steps.map(axes.x.place), edges.map(axes.y.place)];
    const [shades, strips] = [Array(LEVELS).fill(""), []];
    shares.forEach((column, at) => {
      const from = Math.round(at ? (xs[at - 1] + xs[at]) / 2 : xs[0] - width * 0.02);
      const to = Math.round(at + 1 < xs.length ? (xs[at] + xs[at + 1]) / 2 : xs[at] + width * 0.02);
      const across = Math.max(1, to - from);
      column.forEach((share, bin) => {
        const [upper, lower] = [Math.round(ys[bin + 1]), Math.round(ys[bin])];
        if (share > 0)
          shades[Math.ceil(share * LEVELS) - 1] += rectangle(from, upper, across, lower - upper);
      });
      if (lost[at] > 0) strips.push(rectangle(from, top - 8, across, 6));
    });
    const shade = (d, level) => path(d, { fill: sheet.inks.accent, opacity: (level + 1) / LEVELS });
    const end = (values) =>
      path(through(xs, values.map(axes.y.place)), { stroke: sheet.inks.muted });
    const rule = (x, more) =>
      path(`M${Math.floor(x) + 0.5},${top}v${height}`, { stroke: sheet.inks.text, ...more });
    const probe = (x) => {
      const at = nearest(xs, x);
      return {
        tip: [
          h("h4", `step ${format.count(steps[at])}`),
          h("p", `${format.number(low[at])} to ${format.number(high[at])}`),
          lost[at] > 0 && h("p.error", `${percent(lost[at])} NaN or infinite`),
          h("p.muted", "Click for its bins."),
        ],
        over: rule(xs[at]),
        link: state.link(state.withEntry("step", 2, key, [steps[at]])),
      };
    };
    const now = !sheet.titled && rule(axes.x.place(current), { dash: [2, 3] });
    const inside = clip([left, top, width, height], [shades.map(shade), end(low), end(high), now]);
    const shapes = [axes.shapes, inside, path(strips.join(""), { fill: sheet.inks.bad })];
    return { ...axes, probe, shapes, steps };
  };
}

/** A column for each step, darkest where most values lie. All runs of a key share its zoom. */
export function heatMap(run, key) {
  const zoom = () => {
    const ends = state.entry("heat", 5, key) ?? [];
    return { between: state.rangeOf(ends.slice(0, 2)), within: state.rangeOf(ends.slice(2)) };
  };
  const setZoom = (to) => {
    const [x, y] = [to?.x ?? zoom().between, to?.y ?? zoom().within].map((r) => r ?? [null, null]);
    state.setEntry("heat", 5, key, to && [...x, ...y]);
  };
  const [drawing, remarks, isStale, needsDrawing] = [
    plot(key, setZoom),
    h("p.remarks"),
    changes(),
    changes(),
  ];
  const reset = h("button.plain", { onclick: () => setZoom(null), hidden: true }, "Reset zoom");
  const sql = `${queryOf(run, key)} order by step`;
  let [held, serial, saved] = [null, 0, {}];
  const saving = saveMenu(() => ({ name: `${run}-${key}`, ...fromSql(sql), ...saved }));
  drawing.node.classList.add("heat");
  return {
    node: h("div", drawing.node, h(".group.end", remarks, reset, saving)),
    async show(version, step) {
      const { between, within } = zoom();
      try {
        if (isStale(version, between, within))
          [held, serial] = [await ask("histograms", { run, key, between, within }), serial + 1];
      } catch (error) {
        isStale(null);
        return fill(remarks, h("span.error", error.message));
      }
      if (!needsDrawing(serial, step, theme.current())) return;
      const { steps, total, non_finite, low, high } = held;
      const isCut = within && (Math.min(...low) < within[0] || Math.max(...high) > within[1]);
      const said = [
        !total && "no step in this zoom",
        steps.length < total &&
          `${steps.length} of ${format.count(total)} steps, with the extremes: zoom in for all`,
        isCut && "some values lie beyond the zoom",
        non_finite > 0 && `${format.plural(non_finite, "value")} NaN or infinite, at the red marks`,
      ].filter(Boolean);
      saved = { picture: heat(key, held, between, step), remarks: said };
      reset.hidden = !between && !within;
      fill(remarks, said.join(" · "));
      drawing.show(saved.picture);
    },
  };
}
