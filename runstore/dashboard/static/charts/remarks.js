// What a chart of lines says of all that it leaves out, below it and in its saved picture.

import * as format from "../core/format.js";
import { MANY_LINES } from "../drawing/lines.js";

const has = (run, keys) => keys.every((key) => run.keys.has(key));

/** The runs or bands that have no line for a key or an expression, and why. */
function absent(lines, { question, runs, operands, xKey }, owners) {
  const { key, expressions, between } = question;
  const byId = new Map(runs.map((run) => [run.run_id, run]));
  const drawn = Map.groupBy(lines, (line) => line.key);
  const needs = [...key.map((each) => [each]), ...operands];
  const missing = [...key, ...expressions].flatMap((text, at) => {
    const isComputed = at >= key.length;
    const reason = (owner) => {
      const members = owner.runs.flatMap((id) => byId.get(id) ?? []);
      const having = members.filter((run) => has(run, needs[at] ?? []));
      if (!having.length) return isComputed && `a metric of ${text} is missing`;
      if (xKey && !having.some((run) => run.keys.has(xKey))) return `${xKey} is missing`;
      if (between) return "a curve lies outside the zoom";
      const steps = xKey ? `no step from the first ${xKey} on` : "no step";
      return `${steps} has ${isComputed ? "all the metrics of " : ""}${text}`;
    };
    const ids = new Set(drawn.get(text)?.map((line) => line.id));
    return owners.filter(({ id }) => !ids.has(id)).map((owner) => [reason(owner), owner.name]);
  });
  return [...Map.groupBy(missing, ([why]) => why)].map(
    ([why, own]) => why && `${why} in ${format.some(own.map(([, name]) => name))}`,
  );
}

/** The bands that are, everywhere or at some steps, the mean of only some of their runs. */
function incomplete(bands) {
  const most = (band) => Math.max(...band.count);
  const short = bands.filter((band) => most(band) < band.runs.length);
  const uneven = bands.filter((band) => Math.min(...band.count) < most(band));
  const share = (band) => `${most(band)} of ${band.runs.length} in ${band.name}`;
  return [
    "mean ± standard deviation",
    short.length > 0 && `not every run counts: ${format.some(short.map(share))}`,
    uneven.length > 0 && `some steps have fewer runs in ${format.some(uneven.map((b) => b.name))}`,
  ];
}

/**
 * `wanted` is what the `lines` answer, and `owners` are the runs or bands that might have one, each
 * with an `id`, a `name` and its `runs`. Remarks that do not apply are false.
 */
export function remarksOn(lines, wanted, owners, allMarks) {
  const { by, smooth } = wanted.question;
  const sum = (count) => lines.reduce((total, line) => total + count(line), 0);
  const [points, total] = [sum((line) => line.x.length), sum((line) => line.total)];
  const early = sum((line) => line.early);
  const marks = allMarks.filter((mark) => lines.some((line) => line.id === mark.run_id));
  const saves = marks.filter((mark) => mark.kind === "checkpoint");
  return [
    points < total && `thinned to ${format.count(points)} of ${format.count(total)} points`,
    early > 0 &&
      `${format.plural(early, "point")} before the first ${wanted.xKey}, seen with the step as X`,
    ...absent(lines, wanted, owners),
    smooth > 0 && `smoothed by ${smooth}`,
    saves.length > 0 &&
      (lines.length > MANY_LINES || saves.some((mark) => mark.thinned)) &&
      "not every checkpoint is marked",
    marks.some((mark) => mark.isPending) && "resumes are being checked",
    ...(by ? incomplete(lines) : []),
  ];
}
