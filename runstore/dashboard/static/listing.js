// The runs that pass the filters, and those of them that are chosen. All views share it.

import { polled } from "./api.js";
import * as state from "./state.js";
import { colors } from "./theme.js";

export const PAGE = 50;
export const MAX_CHOSEN = 200;
const CHOSEN_AT_FIRST = 10;
const MAX_CHOICES = 20; // text with more values than that is a path or a name, not a setting

const askFields = polled("fields", 5);
const askRuns = polled("runs", 0.7);
const askFirst = polled("runs", 0.7);
const colorsOf = colors();

export const fields = () => askFields({ project: state.get("project") || null });

export const sorting = () => [state.get("sort", "run:started"), !state.has("ascending")];

export function matching() {
  const [sort, descending] = sorting();
  const filters = state.tuples("filter", 3);
  return {
    project: state.get("project") || null,
    search: state.get("search"),
    filters,
    sort,
    descending,
  };
}

export const pageNumber = () => Math.max(0, Math.floor(state.numberOf("page")));

/**
 * One page of runs, and the colours of the chosen ones by id. Until some are picked, they are the
 * first.
 */
export async function load(columns = []) {
  const offset = pageNumber() * PAGE;
  const picked = state.has("show") ? state.list("show") : null;
  const [page, first] = await Promise.all([
    askRuns({ ...matching(), columns, offset, limit: PAGE }),
    offset > 0 && !picked && askFirst({ ...matching(), limit: CHOSEN_AT_FIRST }),
  ]);
  const ids = picked ?? (first || page).runs.slice(0, CHOSEN_AT_FIRST).map((run) => run.run_id);
  return { ...page, offset, chosen: colorsOf([...new Set(ids)].slice(0, MAX_CHOSEN)) };
}

export const isFiltered = () => ["project", "search", "filter"].some(state.has) || pageNumber() > 0;

/** The fields that a table or a sweep starts with: the settings that vary, and the objective. */
export function interesting({ config, metrics, objective }, settings, others) {
  const varying = config
    .filter(({ values, numeric }) => values > 1 && (numeric || values <= MAX_CHOICES))
    .slice(0, settings);
  const telling = ({ key }) => /loss|acc|err|score|reward/i.test(key);
  const common = metrics
    .filter(({ key }) => key !== objective?.key)
    .sort((a, b) => telling(b) - telling(a) || b.runs - a.runs);
  const results = common.map(({ key }) => `last:${key}`);
  if (metrics.some(({ key }) => key === objective?.key))
    results.unshift(`${objective.mode}:${objective.key}`);
  return {
    settings: varying.map(({ key }) => `config:${key}`),
    results: results.slice(0, 1 + others),
  };
}

export const runLink = (id) => state.link({ view: "run", run: id, tab: null });
