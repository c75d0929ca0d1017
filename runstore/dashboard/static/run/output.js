// The tabs of what a run records unasked: its console, and its system readings.

import { askForFile, polled } from "../core/api.js";
import { actionButton, arrange, changes, fill, h, note, searchBox } from "../core/dom.js";
import { empty } from "../runs/empty.js";
import * as format from "../core/format.js";
import { curves } from "../drawing/lines.js";
import { plot } from "../drawing/plot.js";
import { fromSql, saveMenu } from "../drawing/saving.js";
import { save } from "../core/files.js";
import * as state from "../core/state.js";
import * as theme from "../core/theme.js";

const [LINES, MAX_LINES] = [1000, 100_000];
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))/g;

export function consoleTab() {
  let limit = LINES;
  const search = searchBox("Search the output", (text) => state.set({ grep: text }, true));
  const [size, screen] = [h("span.muted"), h(".screen")];
  const earlier = h(
    "button",
    { hidden: true, onclick: () => (limit = Math.min(limit * 5, MAX_LINES)) },
    "Show earlier lines",
  );
  const message = h("span", { role: "status" });
  const download = actionButton("Download all", message, async () => {
    const run = state.get("run");
    const sql = `from console where run_id = ${format.literal(run)} order by time, rank, attempt, seq`;
    save(`${run}-console.csv`, await askForFile("sql-csv", { sql }));
  });
  const [askLines, changed] = [polled("console", 0.5), changes()];

  function row(line, at, lines, hasRanks) {
    const isAlarming =
      line.stream === "stderr" || ["WARNING", "ERROR", "CRITICAL"].includes(line.level);
    const prefix = [hasRanks && `[${line.rank}]`, line.level, line.logger]
      .filter(Boolean)
      .join(" ");
    const isResumed = at > 0 && line.attempt !== lines[at - 1].attempt && !hasRanks;
    return [
      isResumed && h(".divider", `attempt ${line.attempt}`),
      h(
        ".line",
        { class: isAlarming && "alarming" },
        h("time", { title: format.time(line.time) }, format.time(line.time).slice(11)),
        h("span", prefix && h("b", `${prefix} `), line.text.replace(ESCAPES, "")),
      ),
    ];
  }

  return {
    node: h(".board", h(".toolbar", search.node, size, earlier, download, message), screen),
    async refresh(run) {
      search.show(state.get("grep"));
      const { total, lines } = await askLines({ run, matching: state.get("grep"), limit });
      if (!changed(total, lines.length, lines.at(-1), state.get("grep"))) return;
      const isFollowing = screen.scrollTop + screen.clientHeight >= screen.scrollHeight - 30;
      const hasRanks = lines.some((line) => line.rank > 0);
      size.textContent =
        (total > lines.length ? `The last ${format.count(lines.length)} of ` : "") +
        format.plural(total, "line");
      earlier.hidden = total <= lines.length || limit === MAX_LINES;
      fill(
        screen,
        lines.map((line, at) => row(line, at, lines, hasRanks)),
        !total && note(state.has("grep") ? "No line matches." : "No output was recorded."),
      );
      if (isFollowing) screen.scrollTop = screen.scrollHeight;
    },
  };
}

function systemCard(run, key) {
  const sql = `select time, rank, value from system where run_id = ${format.literal(run)} and key = ${format.literal(key)} order by time`;
  const [drawing, footer] = [plot(key), h("p.remarks")];
  let saved = {};
  const saving = saveMenu(() => ({ name: key, ...fromSql(sql), ...saved }));
  const header = h("header", h("h3", { title: key }, key), h(".tools", saving));
  return {
    node: h("article.card", { "data-key": key }, header, drawing.node, footer),
    show(own) {
      const lines = own.map(({ rank, x, y }) => ({
        ...{ name: `rank ${rank}`, color: theme.nth(rank), x },
        value: y.map((value) => (Number.isFinite(value) ? value : null)),
      }));
      const unit = key.endsWith("bytes") ? "bytes" : null;
      const { why, picture } = curves(lines, { x: "time", title: key, fromZero: true, unit });
      const isThinned = own.some(({ x, total }) => x.length < total);
      const remarks = [why ?? (isThinned && "thinned, with the extremes: the CSV has all")].filter(
        Boolean,
      );
      saved = { picture, remarks, legend: lines };
      fill(footer, remarks);
      drawing.node.hidden = !picture;
      if (picture) drawing.show(picture);
    },
  };
}

export function systemTab() {
  const [node, body, askSystem, changed] = [
    h(".content"),
    h(".cards"),
    polled("system", 5),
    changes(),
  ];
  const nothing = empty(
    "No system readings",
    h("p", "A run takes one every 15 seconds, unless its capture is off."),
  );
  let cards = new Map();
  return {
    node,
    async refresh(run) {
      const readings = await askSystem({ run });
      if (!changed(readings, theme.current())) return;
      const byKey = Map.groupBy(readings, (curve) => curve.key);
      cards = new Map(
        [...byKey.keys()].map((key) => [key, cards.get(key) ?? systemCard(run, key)]),
      );
      arrange(node, readings.length ? [body] : [nothing]);
      arrange(
        body,
        [...cards.values()].map((card) => card.node),
      );
      for (const [key, own] of byKey) cards.get(key).show(own);
    },
  };
}
