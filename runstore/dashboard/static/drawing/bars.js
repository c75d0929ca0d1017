// Bars for keys with one value a run: a list on the page, and a picture for saving.
//
// A bar is `{name, color, owners, value}`, with `std` and `count` if it is a mean. A `label`
// takes the place of its number.

import { clipped, h } from "../core/dom.js";
import * as format from "../core/format.js";
import { owned } from "../core/pointing.js";
import { extent } from "./axes.js";
import { path, rectangle, text, widthOf } from "./shapes.js";

export const BAR_ROW = 22; // pixels

/** Each bar with its `label`, and its `span` and `error` as shares of the width. */
function measured(bars) {
  const ends = ({ value, std }) => [value - std, value + std];
  const drawn = bars.filter(({ value }) => Number.isFinite(value));
  const [low, high] = extent([[0], ...drawn.map((bar) => [bar.value, ...ends(bar)])]);
  const share = (value) => (value / 2 - low / 2) / (high / 2 - low / 2 || 1);
  return bars.map((bar) => {
    const length = Number.isFinite(bar.value) ? bar.value : 0;
    const hasError = Number.isFinite(bar.value) && Number.isFinite(bar.std);
    const spread = hasError ? ` ± ${format.number(bar.std, 2)}` : "";
    const among = bar.count ? `, ${format.plural(bar.count, "run")}` : "";
    return {
      ...bar,
      label: bar.label ?? format.number(bar.value) + spread + among,
      span: [Math.min(0, length), Math.max(0, length)].map(share),
      error: hasError && ends(bar).map(share),
    };
  });
}

export function barList(bars) {
  const across = ([from, to]) => ({ left: `${100 * from}%`, width: `${100 * (to - from)}%` });
  const row = ({ name, color, owners, value, label, span, error }) =>
    owned(
      h(
        "div",
        h("span", { title: name }, clipped(name)),
        h(
          "span.track",
          h("span.bar", { style: { "--color": color, ...across(span) } }),
          error && h("span.error-mark", { style: across(error) }),
        ),
        h("span.number", { title: value }, label),
      ),
      owners,
    );
  return h(".bars", measured(bars).map(row));
}

export const barPicture =
  (bars, title) =>
  ({ width, inks }) => {
    const rows = measured(bars).map((bar) => ({ ...bar, name: format.shorten(bar.name, 36) }));
    const widest = (name) => Math.max(...rows.map((bar) => widthOf(bar[name], inks.sans)));
    const [left, right] = [widest("name") + 24, width - widest("label") - 24];
    const place = (share) => left + share * (right - left);
    const row = ({ name, color, label, span, error }, at) => {
      const [y, [from, to]] = [BAR_ROW * (at + 2), span.map(place)];
      const mark = error && error.map((end) => `M${place(end)},${y - 8}v8m0,-4H${place(error[0])}`);
      return [
        text(name, left - 8, y, { anchor: "end", fill: inks.text }),
        path(rectangle(from, y - 11, to - from, 14), { fill: color }),
        mark && path(mark.join(""), { stroke: inks.text }),
        text(label, right + 8, y),
      ];
    };
    const heading = { anchor: "middle", size: 12, fill: inks.text };
    return { shapes: [text(format.shorten(title, 80), width / 2, 20, heading), rows.map(row)] };
  };
