// The runs that pass the filters, and those of them that are chosen. All views share it.

import { polled } from "../core/api.js";
import * as state from "../core/state.js";
import { colored } from "./colors.js";

export const PAGE = 50;
export const MAX_CHOSEN = 200;
const CHOSEN_AT_FIRST = 10;
const MAX_CHOICES = 20; // text with more values than that is a path or a name, not a setting

const askFields = polled("fields", 5);
const askRuns = polled("runs", 0.7);
const askFirst = polled("runs", 0.7);
const askChosen = polled("chosen", 0.7);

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

export const pageNumber = () => state.pageOf("page");

/**
 * One page of runs, and the `chosen` ones by id. Until some are picked, they are the first. Of the
 * picked ids, some may be `unknown`, `unmatched` by the filters, or `beyond` the limit.
 */
export async function load(columns = []) {
  const offset = pageNumber() * PAGE;
  const all = state.has("show") ? [...new Set(state.list("show"))] : null;
  const [picked, field] = [all?.slice(0, MAX_CHOSEN), state.get("color")];
  const colors = { ...matching(), columns: field.startsWith("config:") ? [field] : [] };
  const [page, first, known] = await Promise.all([
    askRuns({ ...matching(), columns, offset, limit: PAGE }),
    !picked && (offset > 0 || field) && askFirst({ ...colors, limit: CHOSEN_AT_FIRST }),
    picked?.length ? askChosen({ ...colors, runs: picked }) : [],
  ]);
  const byId = new Map(known.map((run) => [run.run_id, run]));
  const runs =
    picked?.flatMap((id) => byId.get(id) ?? []) ?? (first || page).runs.slice(0, CHOSEN_AT_FIRST);
  return {
    ...{ ...page, offset, chosen: colored(runs, field) },
    unknown: picked?.filter((id) => !byId.has(id)) ?? [],
    unmatched: known.filter((run) => !run.matches).map((run) => run.run_id),
    beyond: all?.slice(MAX_CHOSEN) ?? [],
  };
}

export const isFiltered = () => ["project", "search", "filter"].some(state.has) || pageNumber() > 0;

/** The fields that a table or a sweep starts with: the settings that vary, and the objective. */
export function interesting({ config, metrics, objective }, settings, others) {
  const varying = config
    .filter(({ varies, values, numeric }) => varies && (numeric || values <= MAX_CHOICES))
    .sort((a, b) => (b.values > 1) - (a.values > 1))
    .slice(0, settings);
  const telling = ({ key }) => /loss|acc|err|score|reward|perplex|ppl/i.test(key);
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

/** What the address says of one run's page, and must not carry over to the next. */
export const OFF_RUN = { run: null, tab: null, grep: null, attempt: null, metrics: null };

export const runLink = (id) => state.link({ ...OFF_RUN, view: "run", run: id });
