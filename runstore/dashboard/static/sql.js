// The SQL console.

import { ask } from "./api.js";
import { fill, grid, h, note } from "./dom.js";
import * as format from "./format.js";
import * as state from "./state.js";

const EXAMPLES = [
  [
    "Runs by status",
    `select project, status, count(*) as runs
from runs
group by all
order by all`,
  ],
  [
    "Extremes of each metric",
    `select key, min(min) as least, arg_min(run_id, min) as least_in,
       max(max) as most, arg_max(run_id, max) as most_in
from summary
group by key
order by key`,
  ],
  [
    "Attempts that died",
    `select run_id, attempt, status, error, ended_at
from attempts
where status in ('failed', 'crashed')
order by ended_at desc`,
  ],
];
const NUMERIC = /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\))$/;

export function sqlView() {
  const onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit();
  const editor = h("textarea", { rows: 7, spellcheck: "false", "aria-label": "Query", onkeydown });
  const [views, outcome, summary] = [
    h(".views"),
    h("section.panel.answer", { hidden: true }),
    h("span.muted"),
  ];
  let ran = null;

  function submit() {
    ran = null;
    state.set({ sql: editor.value });
  }

  async function run(sql) {
    const started = performance.now();
    summary.textContent = "Running…";
    const answer = await ask("sql", { sql }).catch((error) => error);
    if (ran !== sql) return;
    outcome.hidden = false;
    if (answer instanceof Error) {
      summary.textContent = "";
      return fill(outcome, h("pre.error", answer.message));
    }
    const { columns, types, rows, more } = answer;
    const heads = columns.map((name, at) => ({
      label: [h("small", types[at].toLowerCase()), name],
      number: NUMERIC.test(types[at]),
    }));
    const cells = rows.map((row) => row.map((cell) => cell ?? h("span.muted", "null")));
    const size = (more ? "The first " : "") + format.plural(rows.length, "row");
    summary.textContent = `${size}, ${Math.round(performance.now() - started)} ms`;
    fill(outcome, grid(heads, cells), !rows.length && note("No rows."));
  }

  async function listViews() {
    const view = ([name, columns]) => h("details", h("summary", name), h("p", columns.join(", ")));
    fill(views, Object.entries(await ask("views")).map(view));
  }

  const examples = EXAMPLES.map(([caption, sql]) =>
    h("button.plain", { onclick: () => ((editor.value = sql), submit()) }, caption),
  );
  const controls = h(
    ".group",
    h("button.primary", { onclick: submit, title: "Ctrl+Enter" }, "Run"),
    summary,
    h("span.spacer"),
    examples,
  );
  return {
    node: h(
      ".split",
      h("aside.schema", h("h4", "Views"), views),
      h("main.sql", editor, controls, outcome),
    ),
    async refresh() {
      const sql = state.get("sql", EXAMPLES[0][1]);
      if (sql !== ran) run((editor.value = ran = sql));
      if (!views.children.length) await listViews();
    },
  };
}
