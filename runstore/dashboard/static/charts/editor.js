// The dialog in which a chart of one's own is made.

import { ask } from "../core/api.js";
import { dialog, fill, h } from "../core/dom.js";
import { plural } from "../core/format.js";
import * as state from "../core/state.js";
import { asPart, ownCharts, pinned, resolve } from "./settings.js";

const LISTED = 8;

const linesOf = (box) =>
  [...new Set(box.value.split("\n").map((line) => line.trim()))].filter(Boolean);

export function remove(id) {
  const pin = state.list("pin").filter((each) => each !== id);
  state.set({
    ...state.withEntry("chart", 4, id, null),
    ...state.withEntry("size", 3, id, null),
    pin: pin.length ? pin : null,
  });
}

function freeId() {
  const taken = ownCharts().map(({ id }) => id);
  for (let number = 1; ; number++) if (!taken.includes(`chart:${number}`)) return `chart:${number}`;
}

/** Changes a chart, or with no `id` adds one. `keys` are the metrics that there are. */
export function edit(keys, { id, title = "", names = [], expressions = [] }) {
  const box = (lines, placeholder) =>
    h("textarea", { rows: 3, spellcheck: "false", placeholder }, lines.join("\n"));
  const heading = h("input", { value: title });
  const metrics = box(names, "train/loss\n^val/");
  const formulas = box(expressions, '"val/loss" - "train/loss"\nexp("val/loss")');
  const [matches, message] = [h("p.muted"), h("p.error", { role: "status" })];

  function preview() {
    const found = resolve(linesOf(metrics), keys);
    const listed = found.slice(0, LISTED).join(", ") + (found.length > LISTED ? ", …" : "");
    const isPart = (name) => !resolve([name], keys).length && resolve([asPart(name)], keys).length;
    const part = linesOf(metrics).find(isPart);
    const advice = part && `. For all with ${part} in their names, write ${asPart(part)}`;
    fill(matches, plural(found.length, "metric"), listed && `: ${listed}`, advice);
  }

  async function submit(close) {
    const [wanted, computed] = [linesOf(metrics), linesOf(formulas)];
    if (!wanted.length && !computed.length) throw new Error("Name a metric, or an expression.");
    const operands = await ask("operands", { expressions: computed });
    const unknown = operands.flat().find((key) => !keys.includes(key));
    if (unknown != null) {
      const isQuoted = [`"${unknown}"`, `'${unknown}'`].some((key) => formulas.value.includes(key));
      const advice = isQuoted ? "" : " Put each key in quotes.";
      throw new Error(`These runs have no metric "${unknown}".${advice}`);
    }
    const [own, name] = [
      id ?? freeId(),
      heading.value.trim() || [...wanted, ...computed].join(", "),
    ];
    close();
    state.set({
      ...state.withEntry("chart", 4, own, [name, wanted, computed]),
      pin: [...new Set([...pinned(), own])],
    });
  }

  metrics.oninput = preview;
  preview();
  dialog("A chart of your own", (close) => {
    const onsubmit = (event) => {
      event.preventDefault();
      submit(close).catch((error) => fill(message, error.message));
    };
    return h(
      "form.stack",
      { onsubmit },
      h("h3", "A chart of your own"),
      h("label", "Title", heading),
      h("label", "Metrics: a name or a regular expression on each line", metrics),
      matches,
      h("label", "Expressions: one on each line, with keys in quotes", formulas),
      message,
      h(
        ".group.end",
        h("button", { type: "button", onclick: close }, "Cancel"),
        h("button.primary", id ? "Change" : "Add"),
      ),
    );
  });
}
