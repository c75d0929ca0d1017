// The card of one metric. It fetches only while it is on the screen, and only what has changed.

import { Unreachable, ask } from "./api.js";
import { changes, fill, h, iconButton, note, whenSeen } from "./dom.js";
import * as format from "./format.js";
import { drawLines, sketchLines, stress } from "./lines.js";
import { hasPlotly, loadPlotly } from "./plot.js";
import * as state from "./state.js";
import * as theme from "./theme.js";

const POINTS = 30_000; // in one chart, shared among its runs
const RETRY = 5000; // milliseconds after an error
const LARGEST = 1e304; // that plotly.js can place
const HEAD_START = 1000; // milliseconds that other charts get for their sketches

let queue = Promise.resolve(); // one request at a time, so that the top chart comes first

/** Starting plotly.js holds up the page, so the charts that wait for their lines go first. */
async function loadPlotlyNext() {
  await Promise.race([queue, new Promise((resolve) => setTimeout(resolve, HEAD_START))]);
  await loadPlotly();
}

export function settings() {
  const by = (state.get("view") !== "run" && state.get("by")) || null;
  const smooth = Math.min(Math.max(state.numberOf("smooth"), 0), 0.999);
  return { x: state.get("x", "step"), smooth, by, superseded: !by && state.has("superseded") };
}

/** With nothing to draw, plotly.js would make up an axis. */
function whyEmpty(lines, by, log) {
  const any = (test) => lines.some((line) => line.value.some((y) => y != null && test(y)));
  if (!lines.length)
    return note(
      by ? "Crashed and failed runs are left out of bands." : "No points along this axis.",
    );
  if (!any(Number.isFinite)) return note("Every value is NaN or infinite.");
  if (!any((y) => Math.abs(y) < LARGEST)) return note("Every value is too large to draw.");
  return log && !any((y) => y > 0) && note("No value is above zero, as a log scale needs.");
}

/** `colorGroups` gives the colours of bands by their labels. */
export function chart(key, colorGroups) {
  const [plot, other] = [h(".plot"), h(".other")];
  const setZoom = (bounds) => state.setEntry("zoom", 5, key, bounds);
  const reset = h("button.plain.lit", { onclick: () => setZoom(null), hidden: true }, "Reset zoom");
  const log = h(
    "button.plain",
    { title: "Log scale", onclick: () => state.toggle("flip", key) },
    "log",
  );
  const widen = iconButton("expand", "Enlarge", () => state.toggle("wide", key));
  const node = h(
    "article.card",
    { "data-key": key },
    h("header", h("h3", { title: key }, key), reset, log, widen),
    plot,
    other,
  );
  const needsDrawing = changes();
  let scene = null; // the runs that have the key, and their marks
  let held = { question: null, versions: new Map(), lines: [], serial: 0, error: null };
  let [visible, busy] = [false, false];

  whenSeen(node, (seen) => {
    visible = seen;
    sync();
  });

  function zoom() {
    const bounds = state.entry("zoom", 5, key);
    return bounds?.every((end) => end === null || typeof end === "number") ? bounds : undefined;
  }

  const isLog = () => state.has("log") !== state.list("flip").includes(key);
  const isSingle = () =>
    !state.has("superseded") &&
    !settings().by &&
    scene.runs.every((run) => run.keys.get(key).count === 1);

  /** The question that the lines must answer, and the runs whose lines do not. */
  function wanted() {
    const [low, high] = zoom() ?? [];
    const spare = (high - low) * 0.05; // so that lines run on past the edges
    const widest = state.list("wide").includes(key) ? 2400 : 800;
    const points = Math.min(
      widest,
      Math.floor(POINTS / 2 ** Math.ceil(Math.log2(scene.runs.length))),
    );
    const isThinned = scene.runs.some((run) => run.keys.get(key).count > points);
    const question = {
      key,
      ...settings(),
      points,
      between: low == null || !isThinned ? null : [low - spare, high + spare],
    };
    const version = (run) =>
      JSON.stringify([
        run.started_at,
        run.attempts,
        question.by && run.status,
        run.keys.get(key),
        run.keys.get(question.x),
      ]);
    const versions = new Map(scene.runs.map((run) => [run.run_id, version(run)]));
    let stale = [...versions.keys()].filter((id) => versions.get(id) !== held.versions.get(id));
    const whole =
      JSON.stringify(question) !== held.question ||
      (held.error && stale.length > 0) ||
      (question.by && (stale.length > 0 || versions.size !== held.versions.size));
    if (whole) stale = [...versions.keys()];
    return { question, versions, stale, whole };
  }

  async function fetchStale() {
    const { question, versions, stale, whole } = wanted();
    if (!stale.length || !visible) return;
    let [lines, error] = [[], null];
    try {
      node.classList.toggle("loading", Boolean(whole));
      lines = await ask("curves", { ...question, runs: stale });
    } catch (failure) {
      if (failure instanceof Unreachable) return;
      error = failure.message;
      setTimeout(() => held.error && held.versions.clear(), RETRY);
    } finally {
      node.classList.remove("loading");
    }
    const kept = whole
      ? []
      : held.lines.filter((line) => versions.has(line.id) && !stale.includes(line.id));
    held = {
      question: JSON.stringify(question),
      versions,
      lines: [...kept, ...lines],
      serial: held.serial + 1,
      error,
    };
  }

  function bars() {
    const values = scene.runs.map((run) => run.keys.get(key).last);
    const lengths = values.map((value) => (Number.isFinite(value) ? value : 0));
    const [low, high] = [Math.min(0, ...lengths), Math.max(0, ...lengths)];
    const share = (length) => `${100 * (length / (high - low || 1))}%`;
    const bar = (run, at) => [
      h("span", { title: run.name }, run.name),
      h("span.bar", {
        style: {
          "--color": run.color,
          "margin-left": share(Math.min(0, lengths[at]) - low),
          width: share(Math.abs(lengths[at])),
        },
      }),
      h("span.number", format.number(values[at])),
    ];
    return h(".bars", scene.runs.map(bar));
  }

  function styled(by) {
    if (by) {
      const colors = colorGroups(held.lines.map((line) => line.id));
      return held.lines.map((line) => ({
        ...line,
        name: line.id,
        color: colors.get(line.id),
        value: line.mean,
      }));
    }
    const own = Map.groupBy(held.lines, (line) => line.id);
    return scene.runs
      .toReversed()
      .flatMap(({ run_id, name, color }) =>
        (own.get(run_id) ?? []).map((line) => ({ ...line, name, color })),
      );
  }

  async function show() {
    const { x, by } = JSON.parse(held.question) ?? {};
    const look = {
      x,
      log: isLog(),
      zoom: zoom(),
      marks: x === "step" ? scene.marks : [],
      onzoom: setZoom,
    };
    const labels = scene.runs.map((run) => [
      run.run_id,
      run.name,
      run.color,
      isSingle() && run.keys.get(key),
    ]);
    if (!needsDrawing(held.serial, look, labels, theme.current(), hasPlotly())) return;
    const lines = isSingle() ? [] : styled(by);
    const nothing = !look.zoom && whyEmpty(lines, by, look.log);
    const instead = isSingle() ? bars() : held.error ? h("p.note.error", held.error) : nothing;
    fill(other, instead);
    plot.hidden = Boolean(instead);
    if (!instead) await (hasPlotly() ? drawLines : sketchLines)(plot, lines, look);
    node.dataset.points = lines.reduce((sum, line) => sum + line.x.length, 0);
  }

  async function sync() {
    if (busy || !visible || !scene) return;
    busy = true;
    const asked = scene;
    try {
      if (!isSingle() && wanted().stale.length) await (queue = queue.then(fetchStale, fetchStale));
      // A redraw would end the drag of a zoom.
      if ((held.question || isSingle()) && !plot.matches(":active")) await show();
    } finally {
      busy = false;
    }
    if (scene !== asked) sync();
    // If it fails to load, the sketch stays, and the next refresh tries again.
    else if (!hasPlotly() && plot.firstChild) loadPlotlyNext().then(sync, () => {});
  }

  return {
    node,
    stress: (id) => stress(plot, id),
    mark(marks) {
      scene = { ...scene, marks };
      sync();
    },
    update(runs, marks) {
      scene = { runs, marks };
      node.classList.toggle("wide", state.list("wide").includes(key));
      log.setAttribute("aria-pressed", isLog());
      log.hidden = isSingle();
      reset.hidden = !zoom();
      sync();
    },
  };
}
