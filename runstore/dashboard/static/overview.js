// The tabs of a run that list things: its overview, and its checkpoints and files.

import { downloadUrl, polled } from "./api.js";
import { diff } from "./compare.js";
import { arrange, changes, facts, fill, grid, h, icon, note, status } from "./dom.js";
import * as format from "./format.js";
import * as listing from "./listing.js";

const numbers = (...labels) => labels.map((label) => ({ label, number: true }));
const mono = (text) => text && h("code", text);
const fold = (title, content) => h("details.fold", h("summary", title), content);
const lasted = ({ started_at, ended_at }) =>
  started_at && ended_at && format.duration((ended_at - started_at) / 1000);
const download = (text, route, query) =>
  h("a.button", { href: downloadUrl(route, query) }, icon("download"), text);

/** A panel that is redrawn only when its own data changes, so that what is unfolded stays so. */
function part(title, draw) {
  const [node, changed] = [h("section.panel"), changes()];
  return (...data) =>
    changed(data) ? fill(node, h("header", h("h3", title)), draw(...data)) : node;
}

function about(run, objective) {
  const parent = run.parent_id && [
    h("a", { href: listing.runLink(run.parent_id) }, run.parent_id),
    ` at step ${format.count(run.parent_step)}`,
  ];
  return facts([
    ["Id", mono(run.run_id)],
    ["Group", run.run_group],
    ["Started", format.time(run.started_at)],
    ["Ended", run.ended_at && `${format.time(run.ended_at)}, after ${lasted(run)}`],
    ["Step", format.count(run.step)],
    ["Objective", objective && `${objective.mode}imize ${objective.key}`],
    ["Exit code", run.exit_code],
    ["Forked from", parent],
    ["Notes", run.notes],
  ]);
}

const config = (entries) =>
  entries.length
    ? facts(entries.map(({ key, text }) => [key, h("code", text ?? "null")]))
    : note("It has no config.");

function summary(rows) {
  const at = (value, step) => [format.number(value), h("span.muted", format.count(step))];
  const row = (s) => [
    s.key,
    ...at(s.last, s.last_step),
    ...at(s.min, s.min_step),
    ...at(s.max, s.max_step),
    format.count(s.count),
  ];
  const columns = ["Last", "Min", "Max"].flatMap((label) => [...numbers(label), "at step"]);
  return rows.length
    ? grid(["Key", ...columns, ...numbers("Points")], rows.map(row))
    : note("It has logged no numbers.");
}

function attempts(rows) {
  const row = (a) => [
    a.attempt,
    a.rank,
    [status(a.status), a.attached && h("span.tag", "attached")],
    format.time(a.started_at),
    lasted(a),
    a.host,
    a.error,
  ];
  const traceback = (a) =>
    a.traceback && fold(`Traceback of attempt ${a.attempt}, rank ${a.rank}`, h("pre", a.traceback));
  return [
    grid(["Attempt", "Rank", "Status", "Started", "Duration", "Host", "Error"], rows.map(row)),
    rows.map(traceback),
  ];
}

function resumes(rows) {
  const row = (r) => [
    r.attempt,
    r.rank,
    format.count(r.step),
    r.verdict === "differs" ? h("strong", r.verdict) : r.verdict,
    format.count(r.compared),
    r.key != null && `${r.key} at step ${r.first_step} was ${r.before}, then ${r.after}`,
  ];
  return rows.length
    ? grid(["Attempt", "Rank", "From step", "Verdict", "Compared", "Difference"], rows.map(row))
    : note("It has not been resumed.");
}

function provenance(found) {
  if (!found) return note("None was recorded.");
  const [packages, files] = [Object.entries(found.packages ?? {}), found.source_files ?? []];
  return [
    facts([
      ["Command", mono(found.command?.join(" "))],
      ["Directory", mono(found.directory)],
      [
        "Commit",
        found.git_commit && [
          mono(found.git_commit),
          found.git_dirty && h("span.tag", "with changes"),
        ],
      ],
      ["Branch", found.git_branch],
      ["Remote", found.git_remote],
      ["Host", found.host],
      ["Platform", found.platform],
      ["Python", found.python],
      ["GPUs", found.gpus?.join(", ")],
      ["SLURM job", found.slurm_job],
    ]),
    Boolean(found.git_diff) && fold("Uncommitted changes", diff(found.git_diff.split("\n"))),
    packages.length > 0 && fold(format.plural(packages.length, "package"), facts(packages)),
    files.length > 0 &&
      fold(format.plural(files.length, "source file"), h("pre", files.join("\n"))),
  ];
}

export function overviewTab() {
  const parts = [
    part("Run", about),
    part("Config", config),
    part("Metrics", summary),
    part("Attempts", attempts),
    part("Resumes", resumes),
    part("Provenance", provenance),
  ];
  const [left, right, askOrigin] = [h(".stack"), h(".stack"), polled("origin", 10)];
  return {
    node: h(".content.columns", left, right),
    async refresh(run, details) {
      const origin = await askOrigin({ run });
      arrange(left, [parts[0](details.facts, origin.objective), parts[1](details.config)]);
      arrange(right, [
        parts[2](details.summary),
        parts[3](details.attempts),
        parts[4](details.resumes),
        parts[5](origin.provenance),
      ]);
    },
  };
}

function checkpoints(run, rows) {
  if (!rows.length) return note("It has none. ", h("code", "run.checkpoint()"), " saves one.");
  const row = ({ step, name, score, is_best, is_last, bytes, time }) => [
    format.count(step),
    [
      name && h("span.tag", name),
      is_best && h("span.tag.lit", "best"),
      is_last && h("span.tag", "last"),
    ],
    format.number(score),
    format.bytes(bytes),
    format.time(time),
    h(
      ".group.end",
      [".safetensors", ".pt"].map((suffix) =>
        download(suffix, "checkpoint", { run, step, name, suffix }),
      ),
    ),
  ];
  const which = rows.some((each) => each.is_best) ? "best" : "last";
  const recipe = h(
    "code",
    `runstore.open().run("${run}").checkpoint("${which}").load_into(model=model)`,
  );
  return [
    grid(["Step", "", ...numbers("Score", "Size"), "Saved", ""], rows.map(row)),
    note("In Python: ", recipe),
  ];
}

function files(run, rows) {
  if (!rows.length) return note("It has none. ", h("code", "run.save(path)"), " stores one.");
  const row = ({ path, bytes, time }) => [
    mono(path),
    format.bytes(bytes),
    format.time(time),
    h(".group.end", download("Download", "file", { run, path })),
  ];
  return grid(["Path", ...numbers("Size"), "Saved", ""], rows.map(row));
}

export function filesTab() {
  const [parts, stack] = [
    [part("Checkpoints", checkpoints), part("Files", files)],
    h(".content.stack.narrow"),
  ];
  return {
    node: stack,
    refresh: (run, details) =>
      arrange(stack, [parts[0](run, details.checkpoints), parts[1](run, details.files)]),
  };
}
