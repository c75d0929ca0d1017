// Images, text, sound, tables, shapes and histograms: a card for each key, with a step slider.

import { polled } from "../core/api.js";
import { arrange, changes, clipped, fill, h, searchBox, whenSeen } from "../core/dom.js";
import { count, naturally } from "../core/format.js";
import { matcher } from "../core/search.js";
import * as state from "../core/state.js";
import { empty } from "../runs/empty.js";
import { tables, tile } from "./tiles.js";

const RUNS_AT_FIRST = 12; // side by side
const KINDS = [
  "image",
  "animation",
  "histogram",
  "mesh",
  "points",
  "audio",
  "text",
  "array",
  "table",
];

function card(key, isNamed) {
  let [entries, steps, tiles, table, visible, dragging] = [[], [], new Map(), null, false, false];
  const [shown, body] = [h("output"), h(".tiles")];
  const slider = h("input", {
    ...{ type: "range", min: 0, "aria-label": `Step of ${key}` },
    oninput: () => ((dragging = true), show()),
    onchange: () => {
      dragging = false;
      // At its end it follows the run.
      const step = slider.value === slider.max ? null : [steps[slider.value]];
      state.set(state.withEntry("step", 2, key, step), true);
    },
  });
  const kept = () => state.entry("beside", 2, key)?.filter(Number.isFinite) ?? [];
  const keep = h("button", {
    title: "Keep this step's table beside that of the slider",
    onclick: () => state.setEntry("beside", 2, key, kept().length ? null : [steps[slider.value]]),
  });
  const more = h("button.more", { onclick: () => state.toggle("everyone", key) });
  const header = h(
    "header",
    h("h3", { title: key }, clipped(key)),
    keep,
    h("label.field", slider, shown),
  );
  const node = h("article.card.media", { "data-key": key }, header, body, more);

  function show() {
    const step = steps[slider.value];
    shown.value = slider.ariaValueText = `step ${count(step)}`;
    if (!visible) return;
    const tabled = entries.filter(({ kind }) => kind === "table");
    const tiled = entries.filter(({ kind }) => kind !== "table");
    const nameOf = ({ run_id, kind }) => `${run_id} ${kind}`;
    tiles = new Map(tiled.map((e) => [nameOf(e), tiles.get(nameOf(e)) ?? tile(e, isNamed)]));
    table = tabled.length ? (table ?? tables(key)) : null;
    arrange(
      body,
      [...tiles.values(), table].filter(Boolean).map((each) => each.node),
    );
    for (const entry of tiled) tiles.get(nameOf(entry)).show(entry, step);
    table?.show(tabled, [...kept(), step]);
  }

  whenSeen(node, (seen) => ((visible = seen), steps.length && show()));
  return {
    node,
    update(given) {
      if (dragging) return;
      entries = state.list("everyone").includes(key) ? given : given.slice(0, RUNS_AT_FIRST);
      steps = [...new Set(entries.flatMap((entry) => entry.steps))].sort((a, b) => a - b);
      const [[wanted], [{ kind }]] = [state.entry("step", 2, key) ?? [Infinity], entries];
      slider.max = steps.length - 1;
      slider.value = Math.max(
        0,
        steps.findLastIndex((step) => step <= wanted),
      );
      slider.hidden = steps.length < 2;
      keep.hidden = kind !== "table" || (slider.hidden && !kept().length);
      keep.ariaPressed = kept().length > 0;
      more.hidden = entries.length === given.length;
      for (const [button, caption] of [
        [keep, kept().length ? `Beside step ${count(kept()[0])}` : "Keep this step"],
        [more, `These are ${entries.length} of ${given.length} runs: show all`],
      ])
        if (button.textContent !== caption) button.textContent = caption;
      node.dataset.kind = kind;
      node.classList.toggle("across", entries.length > 1 || kind === "table");
      show();
    },
  };
}

export function gallery(isNamed) {
  const search = searchBox("Search keys", (text) => state.set({ key: text }, true));
  const [body, message, askIndex, messageChanged] = [
    h(".cards"),
    h("div"),
    polled("media", 1),
    changes(),
  ];
  let cards = new Map();
  return {
    node: h(".board", h(".toolbar", search.node), h(".content", body, message)),
    /** `chosen` has the runs by their ids, with their names and colours. */
    async refresh(chosen) {
      const [runs, passes] = [[...chosen.keys()], matcher(state.get("key"))];
      const index = runs.length ? await askIndex({ runs }) : [];
      const entries = index
        .filter(({ key }) => passes(key))
        .map((entry) => ({ ...entry, ...chosen.get(entry.run_id) }))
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
      if (!messageChanged(byKey.length > 0, index.length > 0, runs.length > 0)) return;
      const advice = h(
        "p",
        "Log text, or a ",
        h("code", "runstore.Image"),
        ", Histogram, Audio, Table or Mesh, and it appears here.",
      );
      const why = !runs.length
        ? empty("No run is chosen", h("p", "Tick some in the list."))
        : index.length
          ? empty("No key matches")
          : empty("No media", advice);
      fill(message, !byKey.length && why);
    },
  };
}
