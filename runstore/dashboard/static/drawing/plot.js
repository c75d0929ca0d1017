// A picture on the page, with its tooltip, zoom and highlight, by pointer and by keyboard.
//
// A picture is a function of a sheet, `{width, height, inks}`. It gives what `frame` does, with all
// its `shapes`, and perhaps `probe(x, y)`. That gives the `tip` for a pixel, the `owners` to
// highlight, shapes to draw `over` the chart, a `link`, and the `stops` of the left and right keys.

import { h } from "../core/dom.js";
import { hideTip, isAnyStressed, isStressed, showTip, stress } from "../core/pointing.js";
import { inks } from "../core/theme.js";
import { clip, flat, paint, path, rectangle } from "./shapes.js";

const LEAST_DRAG = 8; // pixels across, below which a drag leaves that axis alone

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries)
    if (target.isConnected) target.onresized();
    else resizing.unobserve(target);
});

/** `onzoom` gets `{x, y}`, each a range or null, or else null for a reset. */
export function plot(label, onzoom) {
  const [base, overlay] = [h("canvas"), h("canvas")];
  const keys = `Arrow keys read it.${onzoom ? " + and - zoom, and 0 resets." : ""}`;
  const node = h(".plot", { tabindex: 0, role: "img" });
  node.append(base, overlay);
  let [picture, sheet, drawn, point, start, probed, waiting, pressed] = [];

  function draw() {
    sheet = { width: node.clientWidth, height: node.clientHeight, inks: inks() };
    if (!picture || !sheet.width || !sheet.height) return;
    node.drawn = drawn = picture(sheet);
    paint(base, drawn.shapes, sheet);
    if (point) pointAt(point);
    drawOver();
  }

  /** What changes with the pointer is on a canvas of its own, so the chart is not drawn again. */
  function drawOver() {
    waiting ||= requestAnimationFrame(() => {
      waiting = null;
      if (!drawn || !sheet.width) return;
      const parts = isAnyStressed() ? flat(drawn.shapes).flatMap((s) => s.shapes ?? s) : [];
      const lit = parts.filter((shape) => isStressed(shape.owners));
      const veil = (box) => path(rectangle(...box), { fill: sheet.inks.surface, opacity: 0.75 });
      const shapes = flat([
        lit.length > 0 && lit.length < parts.filter((shape) => shape.owners).length
          ? [veil(drawn.box), clip(drawn.box, lit)]
          : null,
        start && point
          ? path(rectangle(...dragged()), { fill: sheet.inks.accent, opacity: 0.16 })
          : probed?.over,
      ]);
      node.lit = lit;
      overlay.hidden = !shapes.length;
      if (shapes.length) paint(overlay, shapes, sheet);
    });
  }

  const spans = () => [0, 1].map((axis) => Math.abs(point[axis] - start[axis]));

  function dragged() {
    const [across, down] = spans();
    const [isX, isY] = [across >= LEAST_DRAG, down >= 3 * LEAST_DRAG];
    return [
      isX ? Math.min(point[0], start[0]) : drawn.box[0],
      isY ? Math.min(point[1], start[1]) : drawn.box[1],
      isX ? across : isY ? drawn.box[2] : 0,
      isY ? down : drawn.box[3],
    ];
  }

  function pointAt([x, y]) {
    const [left, top, width, height] = drawn.box;
    point = [Math.max(left, Math.min(left + width, x)), Math.max(top, Math.min(top + height, y))];
    probed = start ? null : drawn.probe?.(...point);
    const corner = node.getBoundingClientRect();
    const place = { clientX: corner.left + point[0], clientY: corner.top + point[1] };
    if (probed?.tip) showTip(node, place, probed.tip);
    else hideTip();
    stress(probed?.owners ?? []);
    node.classList.toggle("linked", Boolean(probed?.link));
    drawOver();
  }

  function leave() {
    point = start = probed = null;
    hideTip();
    stress([]);
    drawOver();
  }

  /** A range too narrow for floats to tell its pixels apart is no zoom. */
  function rangeOf(scale, from, to) {
    const [low, high] = [from, to].map(scale.valueAt);
    return high - low > Math.abs(high) * 1e-13 ? [low, high] : null;
  }

  function release() {
    const [across, down] = start ? spans() : [0, 0];
    const [left, top, width, height] = start ? dragged() : [];
    const x = across >= LEAST_DRAG ? rangeOf(drawn.x, left, left + width) : null;
    const y = down >= 3 * LEAST_DRAG ? rangeOf(drawn.y, top + height, top) : null;
    start = null;
    drawOver();
    if (x || y) ((pressed = null), onzoom({ x, y }));
  }

  function press(event) {
    if (!drawn || event.ctrlKey || event.metaKey || event.altKey) return;
    const [left, top, width, height] = drawn.box;
    const [x, y] = point ?? [left + width / 2, top + height / 2];
    const stride = event.shiftKey ? 1 : width / 40;
    const sideways = (sign) => {
      const stops = drawn.probe?.(x, y)?.stops;
      if (!stops) return pointAt([x + sign * stride, y]);
      const ahead = stops.map((stop) => sign * (stop - x)).filter((gap) => gap > 1e-6);
      const gap = event.shiftKey || !ahead.length ? width / 40 : Math.min(...ahead);
      pointAt([x + sign * gap, y]);
    };
    const zoom = (by) => {
      const range = onzoom && rangeOf(drawn.x, x - (x - left) * by, x + (left + width - x) * by);
      if (range) onzoom({ x: range, y: null });
    };
    const action = {
      ArrowLeft: () => sideways(-1),
      ArrowRight: () => sideways(1),
      ArrowUp: () => pointAt([x, y - stride]),
      ArrowDown: () => pointAt([x, y + stride]),
      "+": () => zoom(0.5),
      "-": () => zoom(2),
      0: () => onzoom?.(null),
      Enter: () => follow(probed),
      Escape: leave,
    }[event.key];
    if (action) (event.preventDefault(), action());
  }

  function follow(found) {
    if (found?.link) location.hash = found.link;
  }

  function move({ clientX, clientY }) {
    const corner = node.getBoundingClientRect();
    if (drawn) pointAt([clientX - corner.left, clientY - corner.top]);
  }

  Object.assign(node, {
    onpointermove: move,
    onpointerdown(event) {
      move(event);
      pressed = probed;
      if (!onzoom || !drawn || event.button) return;
      start = point;
      node.setPointerCapture(event.pointerId);
    },
    onpointerup: release,
    onpointerleave: leave,
    onblur: () => start || node.matches(":hover") || leave(),
    onclick: () => follow(pressed),
    ondblclick: () => onzoom?.(null),
    onkeydown: press,
    onstress: drawOver,
    onresized: () =>
      (node.clientWidth !== sheet?.width || node.clientHeight !== sheet.height) && draw(),
  });

  return {
    node,
    show(next, name = label) {
      picture = next;
      node.ariaLabel = `${name}. ${keys}`;
      resizing.observe(node);
      draw();
    },
  };
}
