// The settings of a sweep, ranked by how much they move its result.

import { askForFile } from "../core/api.js";
import { clipped, fill, h, note } from "../core/dom.js";
import * as format from "../core/format.js";
import * as state from "../core/state.js";
import { PAPER } from "../core/theme.js";
import { BAR_ROW, barPicture } from "../drawing/bars.js";
import { fromSql, saveMenu } from "../drawing/saving.js";

const AT_FIRST = 10;
const METHOD =
  "The share of the variance in the result's rank that each explains alone, less what chance " +
  "would give. Settings that were changed together get the same credit.";
const TOO_FEW = "too few runs share a value";

const percent = (share) => `${Math.round(100 * share)}%`;

function row({ key, share }, across) {
  const onclick = () => state.set({ across: `config:${key}` });
  const bar = h("span.bar", { style: { "--color": "var(--accent)", width: `${100 * share}%` } });
  return h(
    "div",
    h(
      "button.plain",
      { onclick, title: `Plot ${key}`, "aria-pressed": String(across === `config:${key}`) },
      h("span", clipped(key)),
    ),
    share == null ? h("span.muted", TOO_FEW) : h("span.track", bar),
    h("span.number", share != null && percent(share)),
  );
}

export function ranking() {
  let saved = null;
  const body = h("div");
  const header = h(
    "header",
    h("h3", "What moves the result"),
    saveMenu(() => saved),
  );
  return {
    node: h("section.panel", header, body),
    /** Takes the answer of `influence` to a `question`, and the query for what it was made from. */
    show({ settings, runs, without }, question, sql, across) {
      const shown = state.has("ranked") ? settings : settings.slice(0, AT_FIRST);
      const isCut = shown.length < settings.length;
      const lost = without ? `, leaving out ${format.count(without)} with no finite result` : "";
      const basis = `From ${format.plural(runs, "run")}${lost}.`;
      const bars = shown.map(({ key, share }) => ({
        ...{ name: key, value: share, color: PAPER.accent },
        label: share == null ? TOO_FEW : percent(share),
      }));
      const title = `Share of the variance in the rank of ${format.label(question.sort)}`;
      saved = shown.length > 0 && {
        ...{
          name: "ranking",
          picture: barPicture(bars, title),
          height: BAR_ROW * (bars.length + 2),
        },
        remarks: [basis, ...(isCut ? [`The first ${shown.length} of ${settings.length}.`] : [])],
        csv: () => askForFile("influence-csv", question),
        call: fromSql(sql).call,
        about: "The CSV has every share. This call gives the settings and results behind them",
      };
      const all = () => state.set({ ranked: "all" });
      fill(
        body,
        h(
          ".bars.ranking",
          shown.map((setting) => row(setting, across)),
        ),
        isCut && note(h("button", { onclick: all }, `Show all ${settings.length}`)),
        note(`${METHOD} ${basis}`),
      );
    },
  };
}
