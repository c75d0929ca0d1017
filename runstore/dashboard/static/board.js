// The charts of some runs, in a section for each key prefix, under the controls that they share.

import { ask } from "./api.js";
import { chart, settings } from "./chart.js";
import { arrange, changes, fill, h, searchBox, select, swatch } from "./dom.js";
import { empty } from "./empty.js";
import { count, naturally } from "./format.js";
import * as listing from "./listing.js";
import * as state from "./state.js";
import { colors } from "./theme.js";

const CARDS_AT_FIRST = 24; // in a section

const prefixOf = (key) => key.slice(0, Math.max(0, key.indexOf("/")));

/** By prefix. The prefixes that have no curve, but only single values, come last. */
function keysOf(runs) {
  const entries = runs.flatMap((run) => [...run.keys.values()]);
  const curved = new Set(
    entries.filter((each) => each.count > 1).map((each) => prefixOf(each.key)),
  );
  const bySection = (a, b) => curved.has(b) - curved.has(a) || naturally(a, b);
  return [...new Set(entries.map((each) => each.key))].sort(
    (a, b) => bySection(prefixOf(a), prefixOf(b)) || naturally(a, b),
  );
}

function toolbar(mayGroup) {
  const search = searchBox("Search metrics", (text) => state.set({ find: text }));
  const amount = h("output");
  const slider = h("input", {
    ...{ type: "range", min: 0, max: 0.99, step: 0.01, "aria-label": "Smoothing" },
    oninput: () => (amount.value = Number(slider.value).toFixed(2)),
    onchange: () => state.set({ smooth: Number(slider.value) || null }),
  });
  const [menus, switches] = [h(".group"), h(".group")];
  const [menusChanged, switchesChanged, smoothChanged] = [changes(), changes(), changes()];

  const toggle = (name, caption, title, on, disabled = false) =>
    h(
      "button",
      {
        title,
        disabled,
        "aria-pressed": String(on),
        onclick: () => state.set({ [name]: !state.has(name) }),
      },
      caption,
    );

  return {
    node: h(
      ".toolbar",
      search.node,
      menus,
      h("label.field", "Smoothing", slider, amount),
      switches,
    ),
    show(keys, config) {
      const { x, smooth, by, superseded } = settings();
      search.show(state.get("find"));
      if (smoothChanged(smooth)) [slider.value, amount.value] = [smooth, smooth.toFixed(2)];
      if (menusChanged(keys, config, x, by)) {
        const axes = [
          ["step", "Step"],
          ["elapsed", "Seconds elapsed"],
          ["time", "Wall time"],
          ["Metrics", keys.map((key) => [key, key])],
        ];
        const entries = config.map((key) => [`config:${key}`, key]);
        const groups = [
          ["", "None"],
          ["seeds", "Over seeds"],
          ["run:group", "By group"],
          ["By config", entries],
        ];
        fill(
          menus,
          h(
            "label.field",
            "X",
            select("X axis", axes, x, (value) =>
              state.set({ x: value === "step" ? null : value, zoom: null }),
            ),
          ),
          mayGroup &&
            h(
              "label.field",
              "Bands",
              select("Bands", groups, by ?? "", (value) => state.set({ by: value })),
            ),
        );
      }
      if (switchesChanged(x, by, superseded, state.has("log"), state.has("unmarked"))) {
        const markable = x === "step" && !by;
        fill(
          switches,
          toggle("log", "Log scale", "Of every chart", state.has("log")),
          toggle(
            "unmarked",
            "Marks",
            "◆ checkpoint, ★ best checkpoint, ▶ resume, ▷ resume that differs",
            markable && !state.has("unmarked"),
            !markable,
          ),
          toggle(
            "superseded",
            "Superseded",
            "Show, dotted, what a resume took back",
            superseded,
            Boolean(by),
          ),
        );
      }
    },
  };
}

function section(prefix) {
  const [size, cards] = [h("span.count"), h(".cards")];
  const more = h("button.more", { onclick: () => state.toggle("all", `${prefix}/`) });
  const onclick = (event) => {
    event.preventDefault();
    state.toggle("closed", `${prefix}/`);
  };
  const node = h(
    "details.section",
    h("summary", { onclick }, prefix || "metrics", size),
    cards,
    more,
  );
  return {
    node,
    show(keys, cardOf) {
      const shown = state.list("all").includes(`${prefix}/`) ? keys : keys.slice(0, CARDS_AT_FIRST);
      node.open = !state.list("closed").includes(`${prefix}/`);
      size.textContent = keys.length;
      more.textContent = `Show all ${count(keys.length)}`;
      more.hidden = shown.length === keys.length;
      arrange(
        cards,
        shown.map((key) => cardOf(key).node),
      );
    },
  };
}

export function board(mayGroup) {
  const bar = toolbar(mayGroup);
  const [legend, body, message] = [h(".legend"), h(".sections"), h("div")];
  const [groupColors, legendChanged, messageChanged] = [colors(), changes(), changes()];
  let [cards, sections, groups] = [new Map(), new Map(), new Map()];
  let marked = { version: null, marks: [] };

  function showLegend() {
    const all = groupColors([...new Set([...groups.values()].flat())]);
    if (legendChanged([...all]))
      fill(
        legend,
        [...all].map(([name, color]) => h("span", swatch(color), name)),
      );
    return all;
  }

  function show(runs, keys, marks) {
    const [oldCards, oldSections] = [cards, sections];
    [cards, sections] = [new Map(), new Map()];
    const cardOf = (key) => {
      const card =
        oldCards.get(key) ?? chart(key, (labels) => (groups.set(key, labels), showLegend()));
      card.update(
        runs.filter((run) => run.keys.has(key)),
        marks,
      );
      cards.set(key, card);
      return card;
    };
    for (const [prefix, own] of Map.groupBy(keys, prefixOf)) {
      sections.set(prefix, oldSections.get(prefix) ?? section(prefix));
      sections.get(prefix).show(own, cardOf);
    }
    arrange(
      body,
      [...sections.values()].map((each) => each.node),
    );
    groups = new Map(settings().by ? [...groups].filter(([key]) => cards.has(key)) : []);
    showLegend();
  }

  function explain(runs, keys, found) {
    if (!runs.length) return ["No run is chosen", "Tick some in the list."];
    if (!keys.length)
      return ["No metrics yet", "Numbers that run.log() is given appear here as they come."];
    return found.length ? null : ["No metric matches", "Try another search."];
  }

  return {
    node: h(".board", bar.node, h(".content", legend, body, message)),
    stress: (id) => cards.forEach((card) => card.stress(id)),
    /** `chosen` has the colours of runs by their ids. */
    async refresh(chosen) {
      const ids = [...chosen.keys()];
      const outline = ids.length ? await ask("outline", { runs: ids }) : [];
      const runs = outline
        .map((run) => ({
          ...run,
          color: chosen.get(run.run_id),
          keys: new Map((run.keys ?? []).map((each) => [each.key, each])),
        }))
        .sort((a, b) => ids.indexOf(a.run_id) - ids.indexOf(b.run_id));
      const keys = keysOf(runs);
      const found = keys.filter((key) =>
        key.toLowerCase().includes(state.get("find").toLowerCase()),
      );
      const reason = explain(runs, keys, found);
      if (messageChanged(reason)) fill(message, reason && empty(reason[0], h("p", reason[1])));
      const wantsMarks = runs.length > 0 && !state.has("unmarked") && !settings().by;
      show(runs, found, wantsMarks ? marked.marks : []);
      const config = mayGroup ? (await listing.fields()).config : [];
      bar.show(
        keys,
        config.filter((entry) => entry.values > 1).map((entry) => entry.key),
      );

      // A restore follows the start of its attempt, and may change nothing but the counts.
      const counts = (run) => run.attempts > 1 && [...run.keys.values()].map((each) => each.count);
      const version = JSON.stringify(
        runs.map((run) => [run.run_id, run.started_at, run.saved, counts(run)]),
      );
      if (wantsMarks && version !== marked.version) {
        marked = { version, marks: await ask("marks", { runs: ids }) };
        if (!state.has("unmarked")) cards.forEach((card) => card.mark(marked.marks));
      }
    },
  };
}
