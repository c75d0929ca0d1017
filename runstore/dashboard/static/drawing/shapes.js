// The three shapes of which every chart is made, drawn on a canvas or written as SVG.
//
// A path has SVG's path data, and may have `stroke`, `width`, `dash`, `fill` and `opacity`. A text
// may have `fill`, `size`, `anchor`, `bold` and `upright`. A clip holds shapes in a box.

import { svg } from "../core/dom.js";

const SIZE = 11; // of text, in pixels
const ALIGNMENTS = { start: "left", middle: "center", end: "right" };
const FAR = 20_000; // pixels, beyond which a renderer loses precision and time

const ruler = document.createElement("canvas").getContext("2d");

export const path = (d, style) => ({ d, ...style });
export const text = (content, x, y, style) => ({ content, x, y, ...style });
export const clip = (box, shapes) => ({ box, shapes: flat(shapes) });

export const flat = (shapes) => shapes.flat(Infinity).filter(Boolean);

const rounded = (value) => Math.round(value * 10) / 10;
const bounded = (value) => Math.max(-FAR, Math.min(FAR, value));
const pair = (x, y) => `${rounded(x)},${rounded(bounded(y))}`;

export const rectangle = (x, y, width, height) =>
  `M${pair(x, y)}H${rounded(x + width)}V${rounded(bounded(y + height))}H${rounded(x)}Z`;

export const circle = (x, y, r) =>
  `M${pair(x - r, y)}a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0Z`;

/** Path data through points. NaN breaks the line, and a far end is drawn in along its segment. */
export function through(xs, ys) {
  let d = "";
  const isDrawn = (at) => at >= 0 && at < xs.length && !Number.isNaN(xs[at] + ys[at]);
  for (let at = 0; at < xs.length; at++) {
    if (!isDrawn(at)) continue;
    const x = bounded(xs[at]);
    const towards = (other) =>
      x === xs[at] || !isDrawn(other) || bounded(xs[other]) === x
        ? ys[at]
        : ys[other] + ((ys[at] - ys[other]) * (x - xs[other])) / (xs[at] - xs[other]);
    d += `${isDrawn(at - 1) ? "L" : "M"}${pair(x, towards(at - 1))}`;
    if (x !== xs[at]) d += `L${pair(x, towards(at + 1))}`;
  }
  return d;
}

/** A regular polygon, or with several `radii` a star. `turn` is where its first corner points. */
export function polygon(x, y, corners, radii, turn = -0.25) {
  const corner = (_, at) => {
    const [angle, radius] = [2 * Math.PI * (turn + at / corners), radii[at % radii.length]];
    return pair(x + radius * Math.cos(angle), y + radius * Math.sin(angle));
  };
  return `M${Array.from({ length: corners }, corner).join("L")}Z`;
}

const fontOf = ({ size = SIZE, bold }, family) => `${bold ? 600 : 400} ${size}px ${family}`;

export function widthOf(content, family, style = {}) {
  ruler.font = fontOf(style, family);
  return ruler.measureText(content).width;
}

/** Clears a canvas, gives it `ratio` pixels for each of the shapes', and paints them. */
export function paint(canvas, shapes, { width, height, inks }, ratio = devicePixelRatio) {
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.height / height);
  pen.lineJoin = "bevel";
  const draw = (shape) => {
    pen.save();
    pen.globalAlpha = shape.opacity ?? 1;
    pen.fillStyle = shape.fill ?? inks.muted;
    if (shape.box) {
      pen.clip(new Path2D(rectangle(...shape.box)));
      shape.shapes.forEach(draw);
    } else if (shape.d != null) {
      const outline = new Path2D(shape.d);
      if (shape.fill) pen.fill(outline);
      [pen.strokeStyle, pen.lineWidth] = [shape.stroke, shape.width ?? 1];
      pen.setLineDash(shape.dash ?? []);
      if (shape.stroke) pen.stroke(outline);
    } else {
      [pen.font, pen.textAlign] = [fontOf(shape, inks.sans), ALIGNMENTS[shape.anchor ?? "start"]];
      pen.translate(shape.x, shape.y);
      if (shape.upright) pen.rotate(-Math.PI / 2);
      pen.fillText(shape.content, 0, 0);
    }
    pen.restore();
  };
  flat(shapes).forEach(draw);
}

/** The text of an SVG file with the same picture, in nothing but paths and text. */
export function toSvg(shapes, { width, height, inks }) {
  let clips = 0;
  const element = (shape) => {
    if (shape.box) {
      const id = `clip${clips++}`;
      return [
        svg("clipPath", { id }, svg("path", { d: rectangle(...shape.box) })),
        svg("g", { "clip-path": `url(#${id})` }, shape.shapes.map(element)),
      ];
    }
    const { d, fill, stroke, opacity, x, y } = shape;
    if (d != null) {
      const pen = {
        "stroke-width": shape.width,
        "stroke-dasharray": shape.dash?.join(" ") || null,
      };
      return d !== "" && svg("path", { d, fill: fill ?? "none", stroke, opacity, ...pen });
    }
    const attributes = {
      ...{ x: rounded(x), y: rounded(y), fill: fill ?? inks.muted },
      ...{ "font-size": shape.size ?? SIZE, "font-weight": shape.bold && "bold" },
      "text-anchor": shape.anchor,
      transform: shape.upright && `rotate(-90 ${x} ${y})`,
    };
    return svg("text", attributes, shape.content.replace(/[\0-\x1f\ufffe\uffff]/g, " "));
  };
  const whole = { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": inks.sans };
  const root = svg("svg", { ...whole, "stroke-linejoin": "bevel" }, flat(shapes).map(element));
  return new XMLSerializer().serializeToString(root);
}
