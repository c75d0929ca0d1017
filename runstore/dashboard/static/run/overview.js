// A run's overview. If the run died, the reason comes first.

import { diff } from "../compare/code.js";
import { polled } from "../core/api.js";
import {
  actionButton,
  arrange,
  facts,
  grid,
  h,
  note,
  numbers,
  pages,
  part,
  select,
  status,
} from "../core/dom.js";
import { copy } from "../core/files.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import * as listing from "../runs/listing.js";

const METRICS = 30; // on a page
const LAST_LINES = 8; // of the output of a run that crashed
const REASONS = {
  failed: "It failed",
  crashed: "It crashed",
  interrupted: "It was interrupted",
};
const KILLED =
  "Its process ended with no chance to record why. That happens when it is killed, as for lack " +
  "of memory or at a job's time limit, and when its machine goes down. What it had logged is here.";

const mono = (text) => text && h("code", text);
const fold = (title, content) => h("details.fold", h("summary", title), content);
const lasted = ({ started_at, ended_at }) =>
  started_at && ended_at && format.duration((ended_at - started_at) / 1000);
const runLink = (id) => h("a", { href: listing.runLink(id) }, id);

/** The last attempt of each rank that ended as the run did. */
function culprits({ facts: { status }, attempts }) {
  const ranks = Map.groupBy(
    attempts.filter((a) => !a.attached),
    (a) => a.rank,
  );
  return [...ranks.values()].map((own) => own.at(-1)).filter((a) => a.status === status);
}

function reason(run, ended, lines) {
  const first = ended.toSorted(
    (a, b) => Boolean(b.traceback) - Boolean(a.traceback) || a.ended_at - b.ended_at,
  )[0];
  const where =
    first &&
    `Attempt ${first.attempt}, rank ${first.rank}, on ${first.host}, at ${format.time(first.ended_at)}`;
  const more =
    ended.length > 1 ? `. So did ${format.plural(ended.length - 1, "other rank")}.` : ".";
  const code = first?.exit_code != null && `It ended with the exit code ${first.exit_code}.`;
  const output = h("a", { href: state.link({ tab: "console" }) }, "its output");
  return [
    h("p.reason", run.status === "crashed" ? KILLED : h("strong", first?.error ?? code)),
    where && note(where + more),
    first?.traceback && h("pre", { tabindex: 0 }, first.traceback),
    lines.length > 0 && [
      note("The end of ", output, ":"),
      h("pre", lines.map((line) => line.text).join("\n")),
    ],
  ];
}

function about(run, objective) {
  return facts([
    ["Id", mono(run.run_id)],
    ["Group", run.run_group],
    ["Started", format.time(run.started_at)],
    ["Ended", run.ended_at && `${format.time(run.ended_at)}, after ${lasted(run)}`],
    ["Step", format.count(run.step)],
    ["Objective", objective && `${objective.mode}imize ${objective.key}`],
    ["Exit code", run.exit_code],
    ["Notes", run.notes],
  ]);
}

const config = (entries) =>
  entries.length
    ? facts(entries.map(([key, text]) => [key, h("code", text)]))
    : note("It has no config.");

function summary(rows, page) {
  const at = (value, step) => [
    h("span", { title: value }, format.number(value)),
    h("span.muted", format.count(step)),
  ];
  const row = (s) => [
    s.key,
    ...at(s.last, s.last_step),
    ...at(s.min, s.min_step),
    ...at(s.max, s.max_step),
    format.count(s.count),
  ];
  const columns = ["Last", "Min", "Max"].flatMap((label) => [...numbers(label), "at step"]);
  const shown = rows.slice(page * METRICS, (page + 1) * METRICS);
  const go = (metrics) => state.set({ metrics });
  if (!rows.length) return note("It has logged no numbers.");
  return [
    grid(["Key", ...columns, ...numbers("Points")], shown.map(row)),
    shown.length < rows.length && h("footer", pages(page, METRICS, rows.length, go, "metrics")),
  ];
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
  return grid(["Attempt", "Rank", "Status", "Started", "Duration", "Host", "Error"], rows.map(row));
}

function alerts({ total, alerts }) {
  const row = (a) => [
    format.time(a.time),
    format.count(a.step),
    h("strong", a.title),
    h("span.prose", a.text),
  ];
  const sql = `from alerts where run_id = ${format.literal(state.get("run"))} order by time`;
  const whole = h(
    "a",
    { href: state.link({ ...listing.OFF_RUN, view: "sql", sql }) },
    "All of them",
  );
  return [
    grid(["Time", ...numbers("Step"), "Title", "Text"], alerts.map(row)),
    total > alerts.length && note(`The latest ${alerts.length} of ${format.count(total)}. `, whole),
  ];
}

function aliases(rows) {
  const row = (a) => [
    [
      mono(a.name),
      h(a.is_current ? "span.tag.lit" : "span.tag", a.is_current ? "current" : "earlier"),
    ],
    format.count(a.step),
    format.time(a.time),
  ];
  return grid(["Alias", ...numbers("Step"), "Set"], rows.map(row));
}

function lineage(inputs, consumers) {
  const at = (step) => step != null && ` at step ${format.count(step)}`;
  const input = (i) => [
    i.kind === "fork" ? "Forked from" : `Used the ${i.kind}`,
    i.source_run_id
      ? [i.name !== i.source_run_id && `${i.name} of `, runLink(i.source_run_id), at(i.source_step)]
      : i.name,
    h("code", { title: i.fingerprint }, i.fingerprint.slice(0, 12)),
  ];
  const consumer = (i) => [
    i.kind === "fork" ? "Forked as" : "Used by",
    [runLink(i.run_id), at(i.source_step)],
    h("code", { title: i.fingerprint }, i.fingerprint.slice(0, 12)),
  ];
  return grid(["", "What", "Fingerprint"], [...inputs.map(input), ...consumers.map(consumer)]);
}

function resumes(rows) {
  const row = (r) => [
    r.attempt,
    r.rank,
    format.count(r.step),
    r.verdict === "differs" ? h("strong.error", r.verdict) : r.verdict,
    format.count(r.compared),
    r.key != null && `${r.key} at step ${r.first_step} was ${r.before}, then ${r.after}`,
  ];
  return grid(["Attempt", "Rank", "From step", "Verdict", "Compared", "Difference"], rows.map(row));
}

/** One attempt's tracebacks, beside the command and the code that it ran. */
function attempt(number, all, found) {
  const options = [...Map.groupBy(all, (a) => a.attempt)].map(([own, [first]]) => [
    String(own),
    `Attempt ${own}: ${first.status}${first.attached ? ", attached" : ""}`,
  ]);
  const traceback = (a) =>
    fold(`Traceback of attempt ${a.attempt}, rank ${a.rank}`, h("pre", a.traceback));
  const choose = (value) => state.set({ attempt: value });
  return [
    options.length > 1 && h(".group.inset", select("Attempt", options, String(number), choose)),
    provenance(found),
    all.filter((a) => a.attempt === number && a.traceback).map(traceback),
  ];
}

function provenance(found) {
  if (!found) return note("None was recorded.");
  const [packages, files] = [Object.entries(found.packages ?? {}), found.source_files ?? []];
  const said = h("span.muted", { role: "status" });
  const command = h(
    ".group",
    mono(found.command_line),
    actionButton("Copy", said, () => copy(found.command_line)),
    said,
  );
  return [
    facts([
      ["Command", found.command_line && command],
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
  const parts = {
    ...{
      run: part("Run", about),
      config: part("Config", config),
      metrics: part("Metrics", summary),
    },
    ...{ alerts: part("Alerts", alerts), resumes: part("Resumes", resumes) },
    ...{ aliases: part("Aliases", aliases), lineage: part("Lineage", lineage) },
    attempts: part("Attempts", attempts),
    attempt: part((number) => `Provenance of attempt ${number}`, attempt),
    reason: part(({ status }) => REASONS[status], reason, "trouble"),
  };
  const [node, left, right] = [h(".content.columns"), h(".stack"), h(".stack")];
  const [askOrigin, askAlerts] = [polled("origin", 5), polled("alerts", 2)];
  const [askConsumers, askLines] = [polled("consumers", 10), polled("console", 10)];
  return {
    node,
    async refresh(run, details) {
      const { facts, inputs } = details;
      const latest = details.attempts.findLast((a) => !a.attached) ?? details.attempts.at(-1);
      const number = Math.floor(state.numberOf("attempt", latest?.attempt ?? 1));
      const [hasDied, ended] = [Object.hasOwn(REASONS, facts.status), culprits(details)];
      const [origin, raised, consumers, output] = await Promise.all([
        askOrigin({ run, attempt: number }),
        askAlerts({ run }),
        askConsumers({ run }),
        hasDied && !ended.some((a) => a.traceback) && askLines({ run, limit: LAST_LINES }),
      ]);
      const place = (parent, nodes) => arrange(parent, nodes.filter(Boolean));
      place(left, [
        parts.run(facts, origin.objective),
        details.aliases.length && parts.aliases(details.aliases),
        parts.config(details.entries),
      ]);
      place(right, [
        raised.total && parts.alerts(raised),
        details.resumes.length && parts.resumes(details.resumes),
        parts.metrics(details.summary, state.pageOf("metrics")),
        inputs.length + consumers.length && parts.lineage(inputs, consumers),
        parts.attempts(details.attempts),
        parts.attempt(number, details.attempts, origin.provenance),
      ]);
      place(node, [hasDied && parts.reason(facts, ended, output.lines ?? []), left, right]);
    },
  };
}
