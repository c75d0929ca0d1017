// The frame of a chart: its title, and the controls that scale, pin, move and resize it.

import { clipped, fill, h, icon, iconButton, menu } from "../core/dom.js";
import * as state from "../core/state.js";
import { edit, remove } from "./editor.js";
import { move, pinned } from "./settings.js";

const [HEIGHT, LEAST, MOST] = [300, 180, 1200]; // pixels
const GAP = 12;

export const isLog = (id) => state.has("log") !== state.list("flip").includes(id);

/** `current()` gives the chart's `definition` and the `scene`. */
export function card(id, current, saving, ...content) {
  const title = h("h3");
  const log = h(
    "button.plain",
    { title: "Log scale", onclick: () => state.toggle("flip", id) },
    "log",
  );
  const pin = iconButton("pin", "Pin", () => state.toggle("pin", id));
  const widen = iconButton("expand", "Enlarge", () => state.toggle("wide", id));
  const arranging = menu(icon("more"), actions, { class: "plain", "aria-label": "Arrange" });
  const handle = h("button.resize", { "aria-label": "Resize, by drag or with the arrow keys" });
  const header = h("header", title, h(".tools", log, saving, pin, widen, arranging));
  const node = h("article.card", header, content, handle);
  let drag = null;

  function actions(close) {
    const { definition, scene } = current();
    const item = (caption, action) =>
      h("button.plain", { onclick: () => (close(), action()) }, caption);
    return h(
      ".options",
      item("Move earlier", () => move(id, -1, scene.top)),
      item("Move later", () => move(id, 1, scene.top)),
      definition.isOwn && item("Edit", () => edit(scene.keys, definition)),
      definition.isOwn && item("Remove", () => remove(id)),
    );
  }

  /** Of the grid as it is without this card's own span, which could add some. */
  function columns() {
    const least = parseFloat(getComputedStyle(node).getPropertyValue("--least-card"));
    return Math.max(1, Math.floor((node.parentNode.clientWidth + GAP) / (least + GAP)));
  }

  const bounded = ([span, height]) => [
    Math.max(1, Math.min(columns(), Math.round(span) || 1)),
    Math.max(LEAST, Math.min(MOST, Math.round(height) || HEIGHT)),
  ];
  const size = () => state.entry("size", 3, id) ?? [1, HEIGHT];

  function setSize(wanted) {
    const wide = state.list("wide").filter((each) => each !== id);
    state.set({
      ...state.withEntry("size", 3, id, bounded(wanted)),
      wide: wide.length ? wide : null,
    });
  }

  function apply(wanted) {
    const [span, height] = wanted ? bounded(wanted) : [];
    node.style.gridColumn = span ? `span ${span}` : "";
    node.style.height = height ? `${height}px` : "";
    node.classList.toggle("sized", Boolean(wanted));
  }

  function dragged({ clientX, clientY }) {
    const column = node.parentNode.clientWidth / columns();
    return [(drag.width + clientX - drag.x) / column, drag.height + clientY - drag.y];
  }

  Object.assign(handle, {
    onpointerdown({ pointerId, clientX, clientY }) {
      drag = { x: clientX, y: clientY, width: node.offsetWidth, height: node.offsetHeight };
      handle.setPointerCapture(pointerId);
    },
    onpointermove: (event) => drag && apply(dragged(event)),
    onpointerup: (event) => drag && setSize(dragged(event)),
    onlostpointercapture: () => (drag = null),
    onkeydown(event) {
      const by = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -40], ArrowDown: [0, 40] }[
        event.key
      ];
      if (!by || event.altKey) return;
      event.preventDefault();
      setSize(bounded(size()).map((each, at) => each + by[at]));
    },
  });

  return {
    node,
    /** Whether it is bars, which have no log scale. */
    showBars: (isBars) => (log.hidden = isBars),
    show() {
      const { definition } = current();
      const [isWide, isPinned] = [state.list("wide"), pinned()].map((ids) => ids.includes(id));
      if (title.title !== definition.title)
        node.dataset.key = fill(title, clipped(definition.title)).title = definition.title;
      node.classList.toggle("wide", isWide);
      if (!drag) apply(!isWide && state.entry("size", 3, id));
      [log.ariaPressed, pin.ariaPressed] = [isLog(id), isPinned];
      [pin.hidden, arranging.hidden] = [Boolean(definition.isOwn), !isPinned];
    },
  };
}
