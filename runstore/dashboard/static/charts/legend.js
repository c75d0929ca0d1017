// The legend of all charts. An entry is `{name, color, runs}`, and highlights its runs everywhere.

import { changes, clipped, fill, h, svg, swatch, toggleButton } from "../core/dom.js";
import { count } from "../core/format.js";
import { owned } from "../core/pointing.js";
import * as state from "../core/state.js";

const [ROOM, WIDEST] = [400, 40]; // letters of all entries at first, and of one
const LEAST = 10; // entries at first, so that the runs of a first visit are all there

export function legendEntry({ name, color, dash, runs }) {
  const sample = () =>
    svg("svg.sample", svg("path", { d: "M0,5h22", "stroke-dasharray": dash.join(" ") || null }));
  const label = h("span", { title: name }, clipped(name));
  return owned(h("span", { tabindex: 0 }, dash ? sample() : swatch(color), label), runs);
}

export function legend() {
  const [node, changed] = [h(".legend.all"), changes()];
  return {
    node,
    show(entries, remarks) {
      const isWhole = state.has("legend");
      if (!changed(entries, remarks, isWhole)) return;
      let left = ROOM;
      const first = entries.filter(
        ({ name }, at) => (left -= Math.min(name.length, WIDEST) + 4) >= 0 || at < LEAST,
      );
      const toggle = () => state.set({ legend: !isWhole });
      fill(
        node,
        (isWhole ? entries : first).map(legendEntry),
        entries.length > first.length &&
          toggleButton(`All ${count(entries.length)}`, isWhole, toggle, { class: "plain" }),
        remarks.map((remark) => remark && h("p.muted", remark)),
      );
    },
  };
}
