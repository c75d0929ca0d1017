// The tabs of what a run records unasked: its console, and its system readings.

import { polled } from "./api.js";
import { arrange, changes, fill, h, note, searchBox } from "./dom.js";
import { empty } from "./empty.js";
import * as format from "./format.js";
import { drawLines } from "./lines.js";
import * as state from "./state.js";
import * as theme from "./theme.js";

const [LINES, MAX_LINES] = [1000, 100_000];
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))/g;

export function consoleTab() {
  let limit = LINES;
  const search = searchBox("Search the output", (text) => state.set({ grep: text }));
  const [size, screen] = [h("span.muted"), h(".screen")];
  const earlier = h(
    "button",
    { hidden: true, onclick: () => (limit = Math.min(limit * 5, MAX_LINES)) },
    "Show earlier lines",
  );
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
    node: h(".board", h(".toolbar", search.node, size, earlier), screen),
    async refresh(run) {
      search.show(state.get("grep"));
      const { total, lines } = await askLines({ run, search: state.get("grep"), limit });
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

export function systemTab() {
  const [body, askSystem, changed, colorsOf] = [
    h(".cards"),
    polled("system", 5),
    changes(),
    theme.colors(),
  ];
  const nothing = empty(
    "No system readings",
    h("p", "A run takes one every 15 seconds, unless its capture is off."),
  );
  const [node, cards] = [h(".content"), new Map()];
  return {
    node,
    async refresh(run) {
      const curves = await askSystem({ run });
      if (!changed(curves, theme.current())) return;
      const colors = colorsOf([...new Set(curves.map((curve) => curve.rank))]);
      const byKey = Map.groupBy(curves, (curve) => curve.key);
      for (const key of byKey.keys()) {
        if (!cards.has(key))
          cards.set(
            key,
            h("article.card", { "data-key": key }, h("header", h("h3", key)), h(".plot")),
          );
      }
      arrange(node, curves.length ? [body] : [nothing]);
      arrange(
        body,
        [...byKey.keys()].map((key) => cards.get(key)),
      );
      for (const [key, own] of byKey) {
        const lines = own.map(({ rank, x, y }) => ({
          name: `rank ${rank}`,
          color: colors.get(rank),
          x,
          value: y.map((v) => (Number.isFinite(v) ? v : null)),
        }));
        await drawLines(cards.get(key).lastChild, lines, {
          x: "time",
          fromZero: true,
          unit: key.endsWith("bytes") ? "B" : null,
        });
      }
    },
  };
}
