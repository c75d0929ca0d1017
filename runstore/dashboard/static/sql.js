// The SQL console.

import { ask, askForFile } from "./core/api.js";
import { copy, save } from "./core/files.js";
import { actionButton, fill, grid, h, note } from "./core/dom.js";
import * as format from "./core/format.js";
import * as state from "./core/state.js";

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

/** What was typed over a query and not run. It lasts as long as the tab. */
const draftName = (sql) => `runstore-draft:${sql}`;

/** As tab-separated text, with nothing that a spreadsheet would run. */
function forPasting(rows) {
  const field = (cell) => {
    const text =
      /^\s*[=+\-@]|^[\t\r]/.test(cell) && Number.isNaN(Number(cell)) ? `'${cell}` : (cell ?? "");
    return /["\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  return rows.map((row) => row.map(field).join("\t")).join("\n");
}

/** The line that a syntax error names, with a mark under its column. */
function pointedAt(sql, message) {
  const [, line, column] = message.match(/\(line (\d+), column (\d+)\)$/) ?? [];
  const text = sql.split("\n")[line - 1];
  return (
    text != null &&
    `\n\n${text}\n${[...text]
      .slice(0, column - 1)
      .join("")
      .replace(/[^\t]/gu, " ")}^`
  );
}

export function sqlView() {
  const onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit();
  const current = () => state.get("sql", EXAMPLES[0][1]);
  const oninput = () => sessionStorage.setItem(draftName(current()), editor.value);
  const editor = h("textarea", {
    rows: 7,
    spellcheck: "false",
    "aria-label": "Query",
    onkeydown,
    oninput,
  });
  const [views, outcome, summary] = [
    h(".views"),
    h("section.panel.answer", { hidden: true }),
    h("span.muted"),
  ];
  const whole = h(".group");
  let ran = null;

  function submit() {
    for (const sql of [current(), editor.value]) sessionStorage.removeItem(draftName(sql));
    ran = null;
    state.set({ sql: editor.value });
  }

  async function run(sql) {
    const started = performance.now();
    summary.textContent = "Running…";
    fill(whole);
    const answer = await ask("sql", { sql }).catch((error) => error);
    if (ran !== sql) return;
    outcome.hidden = false;
    if (answer instanceof Error) {
      summary.textContent = "";
      return fill(outcome, h("pre.error", answer.message, pointedAt(sql, answer.message)));
    }
    const { columns, types, rows, more, longest } = answer;
    const heads = columns.map((name, at) => ({
      label: [h("small", types[at].toLowerCase()), name],
      number: NUMERIC.test(types[at]),
    }));
    const isCut = (cell) => cell?.length >= longest;
    const shown = (cell) =>
      isCut(cell) ? [cell, h("span.muted", "… the download has all")] : cell;
    const cells = rows.map((row) => row.map((cell) => shown(cell) ?? h("span.muted", "null")));
    const said = h("span.muted", { role: "status" });
    const download = async () => save("query.csv", await askForFile("sql-csv", { sql }));
    const isPart = more || rows.some((row) => row.some(isCut));
    fill(
      whole,
      actionButton("Download all", said, download),
      actionButton(isPart ? "Copy what is shown" : "Copy", said, () =>
        copy(forPasting([columns, ...rows])),
      ),
      said,
    );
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
    whole,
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
      const sql = current();
      if (sql !== ran) {
        editor.value = sessionStorage.getItem(draftName(sql)) ?? sql;
        run((ran = sql));
      }
      if (!views.children.length) await listViews();
    },
  };
}
