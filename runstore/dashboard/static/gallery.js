// Images, text, sound, tables, shapes and histograms: a card for each key, with a step slider.

import { ask, polled } from "./api.js";
import { arrange, changes, fill, h, searchBox, swatch, whenSeen } from "./dom.js";
import { empty } from "./empty.js";
import { count, naturally } from "./format.js";
import * as listing from "./listing.js";
import * as state from "./state.js";
import * as theme from "./theme.js";
import { heatMap, render } from "./values.js";

const MAX_RUNS = 12; // side by side, which is also about how many 3D views a browser allows
const KINDS = [
  "image",
  "animation",
  "histogram",
  "mesh",
  "points",
  "audio",
  "text",
  "table",
  "array",
];

/** One run's value of a key. While one is loading, only the last that was asked for waits. */
function tile(key, isNamed) {
  const [head, body] = [h("header"), h(".value")];
  const [headChanged, valueChanged] = [changes(), changes()];
  let [waiting, busy] = [null, false];

  async function load() {
    busy = true;
    while (waiting) {
      const { entry, step } = waiting;
      waiting = null;
      const question = { run: entry.run_id, key };
      try {
        if (entry.kind === "histogram") await heatMap(body, await ask("histograms", question));
        else await render(body, await ask("value", { ...question, step }), { ...question, step });
        body.dataset.step = step;
      } catch (error) {
        fill(body, h("p.note.error", error.message));
        valueChanged(null);
      }
    }
    busy = false;
  }

  return {
    node: h("figure", head, body),
    show(entry, wanted) {
      const step = entry.steps.findLast((each) => each <= wanted) ?? entry.steps[0];
      if (isNamed && headChanged(entry.name, entry.color, step, wanted)) {
        const link = h("a", { href: listing.runLink(entry.run_id) }, entry.name);
        fill(
          head,
          swatch(entry.color),
          link,
          step !== wanted && h("span.muted", `step ${count(step)}`),
        );
      }
      if (!valueChanged(step, step === entry.steps.at(-1) && entry.time, theme.current())) return;
      waiting = { entry, step };
      if (!busy) load();
    },
  };
}

function card(key, isNamed) {
  let [entries, steps, tiles, visible, dragging] = [[], [], new Map(), false, false];
  const [shown, body] = [h("output"), h(".tiles")];
  const slider = h("input", {
    ...{ type: "range", min: 0, "aria-label": `Step of ${key}` },
    oninput: () => ((dragging = true), show()),
    onchange: () => {
      dragging = false;
      // At its end it follows the run.
      state.setEntry("step", 2, key, slider.value === slider.max ? null : [steps[slider.value]]);
    },
  });
  const control = h("label.field", slider, shown);
  const node = h(
    "article.card.media",
    { "data-key": key },
    h("header", h("h3", { title: key }, key), control),
    body,
  );

  function show() {
    shown.value = `step ${count(steps[slider.value])}`;
    if (!visible) return;
    tiles = new Map(entries.map(({ run_id }) => [run_id, tiles.get(run_id) ?? tile(key, isNamed)]));
    arrange(
      body,
      [...tiles.values()].map((each) => each.node),
    );
    for (const entry of entries) tiles.get(entry.run_id).show(entry, steps[slider.value]);
  }

  whenSeen(node, (seen) => ((visible = seen), steps.length && show()));
  return {
    node,
    update(given) {
      if (dragging) return;
      entries = given.slice(0, MAX_RUNS);
      steps = [...new Set(entries.flatMap((entry) => entry.steps))].sort((a, b) => a - b);
      const isHistogram = entries[0].kind === "histogram";
      const [wanted] = (!isHistogram && state.entry("step", 2, key)) || [Infinity];
      slider.max = steps.length - 1;
      slider.value = Math.max(
        0,
        steps.findLastIndex((step) => step <= wanted),
      );
      [slider.hidden, control.hidden] = [steps.length < 2, isHistogram];
      node.dataset.kind = entries[0].kind;
      node.classList.toggle("across", entries.length > 1);
      show();
    },
  };
}

export function gallery(isNamed) {
  const search = searchBox("Search keys", (text) => state.set({ key: text }));
  const [body, message, remark] = [h(".cards"), h("div"), h("span.muted")];
  const [askIndex, askOutline, messageChanged] = [
    polled("media", 1),
    polled("outline", 5),
    changes(),
  ];
  let cards = new Map();
  return {
    node: h(".board", h(".toolbar", search.node, remark), h(".content", body, message)),
    /** `chosen` has the colours of runs by their ids. */
    async refresh(chosen) {
      const runs = [...chosen.keys()];
      const [index, outline] = runs.length
        ? await Promise.all([askIndex({ runs }), isNamed ? askOutline({ runs }) : []])
        : [[], []];
      const names = new Map(outline.map((run) => [run.run_id, run.name]));
      const entries = index
        .filter(({ key }) => key.toLowerCase().includes(state.get("key").toLowerCase()))
        .map((entry) => ({
          ...entry,
          name: names.get(entry.run_id),
          color: chosen.get(entry.run_id),
        }))
        .sort((a, b) => runs.indexOf(a.run_id) - runs.indexOf(b.run_id));
      const byKey = [...Map.groupBy(entries, (entry) => entry.key)];
      byKey.sort(
        ([a, [first]], [b, [second]]) =>
          KINDS.indexOf(first.kind) - KINDS.indexOf(second.kind) || naturally(a, b),
      );
      cards = new Map(byKey.map(([key]) => [key, cards.get(key) ?? card(key, isNamed)]));
      arrange(
        body,
        [...cards.values()].map((each) => each.node),
      );
      for (const [key, own] of byKey) cards.get(key).update(own);
      search.show(state.get("key"));
      remark.textContent = byKey.some(([, own]) => own.length > MAX_RUNS)
        ? `Each key is shown for its first ${MAX_RUNS} runs.`
        : "";
      if (!messageChanged(byKey.length > 0, index.length > 0)) return;
      const advice = h(
        "p",
        "Log text, or a ",
        h("code", "runstore.Image"),
        ", Histogram, Audio, Table or Mesh, and it appears here.",
      );
      fill(
        message,
        !byKey.length && (index.length ? empty("No key matches") : empty("No media", advice)),
      );
    },
  };
}
