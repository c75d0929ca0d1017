// The checkpoints and resumes of some runs.
//
// A resume's verdict takes its run's numbers to work out. So verdicts come later, a run at a time,
// and until then a resume `isPending`.

import { ask, versioned } from "../core/api.js";
import { inTurn } from "./source.js";

/** A restore follows the start of its attempt, and may change nothing but the counts. */
const versionOf = (run) => String([run.started_at, run.saved, run.attempts > 1 && run.version]);

/** Gives a function from runs to their marks. It asks for verdicts while `node` is on the page. */
export function marksOf(node) {
  const [askMarks, known] = [versioned("marks"), new Map()];
  let [wanted, busy] = [[], false];
  const isStale = (run) => known.get(run.run_id)?.version !== versionOf(run);

  async function judge() {
    busy = true;
    for (const run of wanted.filter(isStale)) {
      if (!node.isConnected || !wanted.some(({ run_id }) => run_id === run.run_id)) continue;
      const rows = await inTurn(() => ask("verdicts", { run: run.run_id })).catch(() => null);
      if (rows) known.set(run.run_id, { version: versionOf(run), rows });
    }
    busy = false;
  }

  function judged(mark) {
    if (mark.kind !== "resume") return mark;
    const rows = known.get(mark.run_id)?.rows;
    const verdict = rows?.find(({ step }) => step === mark.step)?.verdict;
    return { ...mark, verdict, isPending: !rows };
  }

  return async (runs) => {
    const marks = await askMarks({ runs: runs.map((run) => run.run_id) }, runs.map(versionOf));
    const resumed = new Set(marks.filter(({ kind }) => kind === "resume").map((m) => m.run_id));
    wanted = runs.filter(({ run_id }) => resumed.has(run_id));
    if (!busy) judge();
    return marks.map(judged);
  };
}
