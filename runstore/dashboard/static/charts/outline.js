// The keys that some runs have logged. Only those of runs that have changed are fetched again.

import { ask } from "../core/api.js";
import { naturally } from "../core/format.js";

export const prefixOf = (key) => key.slice(0, Math.max(0, key.indexOf("/")));

/** Gives a function from the chosen runs to `{runs, keys}`. Each run has a map of its `keys`. */
export function outline() {
  let [held, keys, curved, summary] = [new Map(), [], new Set(), null];

  /** By prefix. The prefixes that have no curve, but only single values, come last. */
  function list(runs) {
    const [all, many] = [new Set(), new Set()];
    for (const run of runs)
      for (const { key, count } of run.keys.values()) (all.add(key), count > 1 && many.add(key));
    const prefixes = new Set([...many].map(prefixOf));
    const isSame = (a, b) => a.size === b.size && [...a].every((each) => b.has(each));
    if (isSame(all, new Set(keys)) && isSame(prefixes, curved)) return;
    curved = prefixes;
    keys = [...Map.groupBy(all, prefixOf)]
      .sort(([a], [b]) => curved.has(b) - curved.has(a) || naturally(a, b))
      .flatMap(([, own]) => own.sort(naturally));
  }

  return async (chosen) => {
    const ids = [...chosen.keys()];
    held = new Map([...held].filter(([id]) => chosen.has(id)));
    const found = new Map();
    // An answer holds only so many keys, so the runs that it had no room for are asked for again.
    for (let wanted = ids; wanted.length;) {
      const known = Object.fromEntries([...held].map(([id, { version }]) => [id, version]));
      const answer = await ask("outline", { runs: wanted, known });
      for (const run of answer) {
        found.set(run.run_id, run);
        if (run.keys)
          held.set(run.run_id, { ...run, keys: new Map(run.keys.map((e) => [e.key, e])) });
      }
      wanted = answer
        .filter((run) => held.get(run.run_id)?.version !== run.version)
        .map((run) => run.run_id);
    }
    const runs = ids
      .filter((id) => found.has(id))
      .map((id) => ({ ...found.get(id), ...chosen.get(id), keys: held.get(id).keys }));
    if (summary !== (summary = String(runs.map((run) => [run.run_id, run.version])))) list(runs);
    return { runs, keys };
  };
}
