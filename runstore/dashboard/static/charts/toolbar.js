// The controls that all charts share.

import { changes, fill, h, icon, searchBox, select, toggleButton } from "../core/dom.js";
import * as state from "../core/state.js";
import { edit } from "./editor.js";
import { AXES, asPart, axisOf, isZoomed, resetZoom, settings, xKey } from "./settings.js";

const MARKS = "◆ checkpoint, ★ best checkpoint, ▶ resume, ▷ resume that differs";

export function toolbar(mayGroup) {
  let known = [];
  const search = searchBox("Search metrics", (text) => state.set({ find: text }, true));
  const amount = h("output");
  const slider = h("input", {
    ...{ type: "range", min: 0, max: 0.99, step: 0.01, "aria-label": "Smoothing" },
    oninput: () => (amount.value = Number(slider.value).toFixed(2)),
    onchange: () => state.set({ smooth: Number(slider.value) || null }, true),
  });
  const start = () => edit(known, { names: [asPart(state.get("find"))].filter(Boolean) });
  const add = h("button", { onclick: start }, icon("plus"), "New chart");
  const reset = h("button", { onclick: resetZoom }, "Reset zoom");
  const [menus, switches] = [h(".group"), h(".group")];
  const [menusChanged, switchesChanged, smoothChanged] = [changes(), changes(), changes()];

  const toggle = (name, caption, title, on = state.has(name), disabled = false) =>
    toggleButton(caption, on, () => state.set({ [name]: !state.has(name) }), { title, disabled });

  function showMenus(keys, config, { x, by }) {
    const metrics = keys.map((key) => [axisOf(key), axisOf(key) === key ? key : `${key} (metric)`]);
    if (xKey() && !keys.includes(xKey())) metrics.push([x, `${xKey()} (not in these runs)`]);
    const entries = config.map((key) => [`config:${key}`, key]);
    const groups = [
      ["", "None"],
      ["seeds", "Over seeds"],
      ["run:group", "By group"],
      ["By config", entries],
    ];
    const colors = [
      ["", "By run"],
      ["run:group", "By group"],
      ["By config", entries],
    ];
    const setAxis = (value) =>
      state.set({ x: value === "step" ? null : value, zoom: null, span: null });
    const field = (caption, ...control) => h(".field", caption, select(...control));
    fill(
      menus,
      field("X", "X axis", [...AXES, ["Metrics", metrics]], x, setAxis),
      mayGroup && field("Bands", "Bands", groups, by ?? "", (value) => state.set({ by: value })),
      mayGroup &&
        !by &&
        field("Colour", "Colour", colors, state.get("color"), (color) => state.set({ color })),
    );
  }

  return {
    node: h(
      ".toolbar",
      search.node,
      menus,
      h("label.field", "Smoothing", slider, amount),
      switches,
      h(".group", reset, add),
    ),
    show(keys, config) {
      const { x, smooth, by, superseded } = settings();
      known = keys;
      search.show(state.get("find"));
      reset.disabled = !isZoomed();
      if (smoothChanged(smooth)) [slider.value, amount.value] = [smooth, smooth.toFixed(2)];
      if (menusChanged(keys, config, x, by, state.get("color")))
        showMenus(keys, config, settings());
      if (!switchesChanged(x, by, superseded, ["log", "typical", "unmarked"].map(state.has)))
        return;
      const markable = x === "step" && !by;
      fill(
        switches,
        toggle("log", "Log scale", "Of every chart"),
        toggle("typical", "Ignore outliers", "Fit the y range to most of the points"),
        toggle("unmarked", "Marks", MARKS, markable && !state.has("unmarked"), !markable),
        toggle(
          "superseded",
          "Superseded",
          "Show, dotted, what a resume took back",
          superseded,
          Boolean(by),
        ),
      );
    },
  };
}
