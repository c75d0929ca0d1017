// One chart: which lines it has, and what it says of those it leaves out. It works only in sight.

import { ask, askForFile } from "../core/api.js";
import { changes, fill, h, note, whenSeen } from "../core/dom.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import * as theme from "../core/theme.js";
import { BAR_ROW, barList, barPicture } from "../drawing/bars.js";
import { curves } from "../drawing/lines.js";
import { plot } from "../drawing/plot.js";
import { fromSql, saveMenu } from "../drawing/saving.js";
import { card, isLog } from "./card.js";
import { legendEntry } from "./legend.js";
import { remarksOn } from "./remarks.js";
import { resolve, setZoom, settings, xKey, zoomOf } from "./settings.js";
import { source } from "./source.js";

const MAX_KEYS = 32; // in one chart
const DASHES = [[], [7, 4], [1.5, 3], [9, 3, 2, 3], [14, 4], [3, 7]];
const WHOLE = "Spikes, gaps and both ends are kept. Zoom in for detail, or save the CSV for all.";

/**
 * A `scene` has the `runs`, all their `keys`, the `marks`, the `legend`, the `top` charts, and the
 * `remarks` that hold for every chart, which the page shows once and each saved picture repeats.
 */
export function chart(id) {
  let [definition, scene, saved] = [null, null, null];
  let [visible, busy, parsed] = [false, false, { text: "[]", operands: [] }];
  const drawing = plot(id, (zoom) => setZoom(id, zoom));
  const [other, keyLegend, footer] = [h(".other"), h(".legend.keys"), h("p.remarks")];
  const saving = saveMenu(() => saved);
  const frame = card(id, () => ({ definition, scene }), saving, [
    keyLegend,
    drawing.node,
    other,
    footer,
  ]);
  const [{ node }, load, needsDrawing] = [frame, source(), changes()];

  whenSeen(node, (seen) => {
    visible = seen;
    sync();
  });

  async function parse() {
    const text = JSON.stringify(definition.expressions);
    if (text !== parsed.text)
      parsed = { text, operands: await ask("operands", { expressions: definition.expressions }) };
  }

  /** What to fetch, with the `remarks` on what that leaves out. */
  function want() {
    const { expressions, names, isOwn } = definition;
    const [found, axis] = [isOwn ? resolve(names, scene.keys) : names, xKey()];
    const key = found.slice(0, MAX_KEYS);
    const needs = [...key.map((each) => [each]), ...parsed.operands];
    const having = scene.runs.filter((run) =>
      needs.some((all) => all.every((k) => run.keys.has(k))),
    );
    const shared = settings();
    const single =
      key.length === 1 &&
      !expressions.length &&
      !shared.superseded &&
      having.every((run) => run.keys.get(key[0]).count === 1);
    const drawn = single || !axis ? having : having.filter((run) => run.keys.has(axis));
    const unknown = isOwn ? names.filter((name) => !resolve([name], scene.keys).length) : [];
    const remarks = [
      found.length > key.length && `the first ${key.length} of ${found.length} metrics`,
      unknown.length > 0 && `no metric matches ${unknown.join(", ")}`,
    ];
    const why = !having.length
      ? "These runs have none of its metrics."
      : !drawn.length && `These runs have no metric ${axis}, which is the X axis.`;
    const between = single ? null : zoomOf(id).xRange;
    return {
      question: { key, expressions, ...shared, between, single },
      // Every chart must group the same runs, or its bands would have other labels.
      runs: shared.by ? scene.runs : drawn,
      ...{ operands: parsed.operands, xKey: axis, remarks, why },
      widest: node.clientWidth > 800 ? 2400 : 800,
    };
  }

  /** Who a line or bar belongs to: a run, or a band of runs. */
  function owner(by, own) {
    if (by) return scene.legend.find((entry) => entry.name === own);
    const run = scene.runs.find(({ run_id }) => run_id === own);
    return run && { name: run.name, color: run.color, runs: [own] };
  }

  function legendOf(shown) {
    const runs = new Set(shown.flatMap((each) => each.runs));
    return scene.legend.filter((entry) => entry.runs.some((run) => runs.has(run)));
  }

  function styled({ lines, question: { by, key, expressions } }) {
    const [keys, order] = [[...key, ...expressions], scene.runs.map((run) => run.run_id)];
    const known = lines.filter((line) => owner(by, line.id));
    const isAlone = new Set(known.map((line) => line.id)).size === 1; // so colour can tell the key
    const byKey = keys.map((name, at) => ({
      ...{ name, runs: [`key:${name}`] },
      ...(isAlone ? { color: theme.nth(at) } : { dash: DASHES[at % DASHES.length] }),
    }));
    const style = (line) => {
      const { name, color, runs } = owner(by, line.id);
      const own = keys.length > 1 ? byKey[keys.indexOf(line.key)] : {};
      return {
        ...{ ...line, value: line.mean ?? line.value, color: own.color ?? color, dash: own.dash },
        ...{ name: own.name ? `${name} · ${own.name}` : name, runs },
        owners: [...runs, ...(own.runs ?? [])],
      };
    };
    const drawn = known.map(style).sort((a, b) => order.indexOf(b.id) - order.indexOf(a.id));
    const shown = keys.length > 1 ? byKey : [];
    return [drawn, shown, [...(shown.length && isAlone ? [] : legendOf(drawn)), ...shown]];
  }

  function fromCurves({ question, runs }) {
    const asked = { ...question, runs: runs.map((run) => run.run_id) };
    return { csv: () => askForFile("curves-csv", asked), call: () => ask("curves-call", asked) };
  }

  function asBars(wanted, held) {
    const { by, key } = wanted.question;
    const rows = by
      ? held.lines.map((line) => ({ ...line, value: line.mean }))
      : wanted.runs.map((run) => ({ id: run.run_id, value: run.keys.get(key[0]).last }));
    const bars = rows
      .filter((row) => owner(by, row.id))
      .map((row) => ({ ...row, ...owner(by, row.id), owners: owner(by, row.id).runs }));
    if (!bars.length) return { why: "Crashed and failed runs are left out of bands." };
    const ids = wanted.runs.map((run) => format.literal(run.run_id)).join(", ");
    const sql = `select run_id, last_step as step, last as value from summary where key = ${format.literal(key[0])} and run_id in (${ids})`;
    return {
      list: barList(bars),
      picture: barPicture(bars, definition.title),
      height: BAR_ROW * (bars.length + 2),
      ...(by ? {} : fromSql(sql)),
    };
  }

  function asLines(wanted, held, look) {
    const { by } = held.question;
    const [lines, keys, legend] = styled(held);
    const owners = by
      ? scene.legend.map((band) => ({ ...band, id: band.name }))
      : scene.runs.map(({ run_id }) => ({ ...owner(by, run_id), id: run_id }));
    if (!owners.length) return { why: "No points: crashed and failed runs are left out of bands." };
    const { why, picture, remarks = [] } = curves(lines, look);
    const answered = { ...wanted, question: held.question, runs: scene.runs };
    return {
      ...{ why, picture, keys, legend },
      remarks: [...remarksOn(lines, answered, owners, look.marks), ...remarks],
      points: lines.reduce((sum, line) => sum + line.x.length, 0),
    };
  }

  function show(wanted, held, error) {
    const { x, single } = (held ?? wanted).question;
    const look = {
      ...{ x, title: definition.title, log: isLog(id), typical: state.has("typical") },
      ...{ ...zoomOf(id), marks: x === "step" ? scene.marks : [] },
    };
    const runs = wanted.runs.map((run) => [
      ...[run.run_id, run.name, run.color],
      single && run.keys.get(wanted.question.key[0]),
    ]);
    const inputs = [held?.serial, look, runs, wanted.question, wanted.remarks, wanted.why, error];
    if (!needsDrawing(inputs, scene.legend, scene.remarks, theme.current())) return;
    const why = error ?? wanted.why;
    const shown = why ? { why } : single ? asBars(wanted, held) : asLines(wanted, held, look);
    const remarks = [...wanted.remarks, ...(shown.remarks ?? [])].filter(Boolean);
    const whole = { ...shown, remarks: [...remarks, ...scene.remarks] };
    saved = why ? null : { name: definition.title, ...fromCurves(wanted), ...whole };
    frame.showBars(Boolean(shown.list));
    fill(other, shown.list ?? (shown.why && (error ? h("p.note.error", error) : note(shown.why))));
    fill(keyLegend, (shown.keys ?? []).map(legendEntry));
    fill(footer, remarks.join(" · ")).title = remarks.some((r) => r.startsWith("thinned"))
      ? WHOLE
      : "";
    drawing.node.hidden = Boolean(shown.why || shown.list);
    if (!drawing.node.hidden) drawing.show(shown.picture, definition.title);
    node.dataset.points = shown.points ?? 0;
  }

  async function sync() {
    if (busy || !visible || !scene) return;
    busy = true;
    const asked = scene;
    try {
      frame.show();
      const error = await parse().catch((failure) => failure.message);
      const fetches = ({ why, question }) => !why && (!question.single || question.by);
      const current = () => (visible && fetches(want()) ? want() : null);
      const held = !error && current() ? await load(current, node) : null;
      const wanted = want();
      // The settings may have changed while the lines were on their way.
      const isSameKind =
        held?.question?.single === wanted.question.single &&
        held.question.by === wanted.question.by;
      if (error || !fetches(wanted)) show(wanted, null, error);
      else if (isSameKind) show(wanted, held, held.error);
    } finally {
      busy = false;
    }
    if (scene !== asked) sync();
  }

  return {
    node,
    update(given, next) {
      [definition, scene] = [given, next];
      if (!visible) frame.show();
      sync();
    },
  };
}
