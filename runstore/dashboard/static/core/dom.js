// Building elements. Text enters the page only as text nodes and attribute values.

import { count } from "./format.js";
import { matcher } from "./search.js";

const SVG = "http://www.w3.org/2000/svg";

const MAX_OPTIONS = 200; // in a list. Any more are searched for.

const KEPT_END = 12; // letters of a long name

const ICONS = {
  close: "M4 4l8 8M12 4l-8 8",
  down: "M8 3v10M4.5 9.5L8 13l3.5-3.5",
  up: "M8 13V3M4.5 6.5L8 3l3.5 3.5",
  left: "M10 4L6 8l4 4",
  right: "M6 4l4 4-4 4",
  download: "M8 2v8M4.5 7L8 10.5 11.5 7M3 13.5h10",
  expand: "M9.5 2.5h4v4M6.5 13.5h-4v-4M13.5 2.5L9 7M2.5 13.5L7 9",
  filter: "M2 4h12M4.5 8h7M7 12h2",
  columns: "M2.5 3h11v10h-11zM6.2 3v10M9.8 3v10",
  search: "M7 2.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zM10.5 10.5L14 14",
  more: "M3 8h.5M7.75 8h.5M12.5 8h.5",
  picture: "M2.5 3h11v10h-11zM2.5 11l3.5-3.5 4.5 5.5M9 11l2-2 2.5 2.5M10.5 6h.5",
  pin: "M5.5 2.5h5M6.5 2.5v4L4 9.5h8l-2.5-3v-4M8 9.5V14",
  plus: "M8 3v10M3 8h10",
  theme: "M13.5 9.5A6 6 0 016.5 2.5a6 6 0 107 7z",
};

/**
 * `h("td.number", {title, onclick}, "text", child)`. Children that are null or false are left out.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, rest);
}

function build(node, classes, rest) {
  node.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style")
      for (const entry of Object.entries(value)) node.style.setProperty(...entry);
    else if (name === "class") node.classList.add(value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, rest);
}

/** Replaces the children. The keyboard's focus moves to the new control of the same name. */
export function fill(node, ...children) {
  const present = document.createDocumentFragment();
  for (const child of children.flat(Infinity))
    if (child != null && child !== false) present.append(child);
  const focused = node.contains(document.activeElement) && document.activeElement;
  node.replaceChildren(present);
  if (focused && !focused.isConnected) {
    const nameOf = (control) => control.getAttribute("aria-label") ?? control.textContent;
    const twin = [...node.querySelectorAll(focused.tagName)].find(
      (each) => nameOf(each) === nameOf(focused),
    );
    twin?.focus({ preventScroll: true });
  }
  return node;
}

/** Gives a test of whether its arguments differ from the last ones. */
export function changes() {
  let last;
  return (...values) => last !== (last = JSON.stringify(values));
}

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick, disabled = false) =>
  h("button.plain", { title: label, "aria-label": label, onclick, disabled }, icon(name));

export const toggleButton = (caption, on, onclick, more = {}) =>
  h("button", { "aria-pressed": String(Boolean(on)), onclick, ...more }, caption);

/** A name that loses its middle where it lacks room, since names tend to differ at their ends. */
export function clipped(name) {
  const letters = [...name];
  if (letters.length <= 2 * KEPT_END) return name;
  const pieces = [letters.slice(0, -KEPT_END), letters.slice(-KEPT_END)];
  return h(
    "span.clipped",
    { title: name },
    pieces.map((piece) => h("span", piece.join(""))),
  );
}

export const note = (...text) => h("p.note", ...text);

export const panel = (title, ...content) =>
  h("section.panel", h("header", h("h3", title)), ...content);

/**
 * Gives a function from data to a panel. That is redrawn only when the data changes, so that what
 * is unfolded stays so. `title` may be a function of the data.
 */
export function part(title, draw, kind) {
  const [node, changed] = [h("section.panel", { class: kind }), changes()];
  const heading = (data) => h("header", h("h3", title.call ? title(...data) : title));
  return (...data) => (changed(data) ? fill(node, heading(data), draw(...data)) : node);
}

export const status = (name) => h("span.status", { "data-status": name }, name);

export const swatch = (color) => h("span.swatch", { style: { "--color": color } });

/**
 * `options` are pairs of a value and its label, or of a group's label and its pairs. A `value` that
 * is not among them is added, so that the control never shows another.
 */
export function select(label, options, value, onchange) {
  const flat = options.flatMap((pair) => (Array.isArray(pair[1]) ? pair[1] : [pair]));
  const current = flat.find(([own]) => own === value);
  if (flat.length > MAX_OPTIONS) return longSelect(label, flat, current?.[1] ?? value, onchange);
  const option = ([first, second]) =>
    Array.isArray(second)
      ? second.length > 0 && h("optgroup", { label: first }, second.map(option))
      : h("option", { value: first, selected: first === value }, second);
  return h(
    "select",
    { "aria-label": label, onchange: (e) => onchange(e.target.value) },
    options.map(option),
    !current && option([value, `${value} (not found)`]),
  );
}

function longSelect(label, options, caption, onchange) {
  const shown = h("span.chosen", caption);
  const content = (close) =>
    searchable(label, options, ([value, text]) => {
      const onclick = () => (close(), (shown.textContent = text), onchange(value));
      return h("button.plain", { onclick }, text);
    });
  return menu([shown, icon("down")], content, { "aria-label": label });
}

/** A search box over pairs of a value and its label, each of which `row` draws. */
export function searchable(label, options, row) {
  const list = h(".options");
  const show = (text) => {
    const passes = matcher(text);
    const found = options.filter(([, caption]) => passes(caption));
    const rest = found.length - MAX_OPTIONS;
    fill(
      list,
      found.slice(0, MAX_OPTIONS).map(row),
      rest > 0 && note(`${count(rest)} more: search for them.`),
    );
  };
  show("");
  return [searchBox(`Search in ${label}`, show).node, list];
}

/** A box that reports its text once typing pauses. `show` sets it, unless it is being typed in. */
export function searchBox(placeholder, onchange) {
  let timer = null;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      onchange(input.value);
    }, 150);
  };
  const input = h("input", { type: "search", placeholder, "aria-label": placeholder, oninput });
  const show = (text) => {
    if (timer === null && input.value !== text) input.value = text;
  };
  return { node: h("label.search", icon("search"), input), show };
}

/** A button that opens what `content(close)` makes, until a click elsewhere or Escape. */
export function menu(label, content, attributes = {}) {
  const box = h(".menu", { popover: "auto" });
  const button = h("button", attributes, label);
  button.popoverTargetElement = box;
  box.addEventListener("beforetoggle", ({ newState }) => {
    if (newState !== "open") return;
    const { left, top, bottom } = button.getBoundingClientRect();
    const isLow = bottom > innerHeight * 0.6;
    Object.assign(box.style, {
      left: `${Math.max(8, Math.min(left, innerWidth - 368))}px`,
      top: isLow ? "auto" : `${bottom + 6}px`,
      bottom: isLow ? `${innerHeight - top + 6}px` : "auto",
      maxHeight: `${(isLow ? top : innerHeight - bottom) - 14}px`,
    });
    fill(
      box,
      content(() => box.hidePopover()),
    );
  });
  return h("span", button, box);
}

/** Opens a modal dialog with what `content(close)` makes. */
export function dialog(label, content, kind = "form") {
  const node = h("dialog", { class: kind, "aria-label": label, onclose: () => node.remove() });
  document.body.append(
    fill(
      node,
      content(() => node.close()),
    ),
  );
  node.showModal();
  return node;
}

/** A button whose `action` may take a while or fail. What it throws is shown in `message`. */
export function actionButton(caption, message, action) {
  async function onclick() {
    button.ariaBusy = "true";
    try {
      fill(message, await action());
    } catch (error) {
      fill(message, h("span.error", error.message));
    }
    button.ariaBusy = null;
  }
  const button = h("button", { type: "button", onclick }, caption);
  return button;
}

export const numbers = (...labels) => labels.map((label) => ({ label, number: true }));

/** `columns` are labels, or `{label, number: true}`. Cells are nodes or text. */
export function grid(columns, rows) {
  const kind = (column) => ({ class: column.number && "number" });
  const head = h(
    "tr",
    columns.map((column) => h("th", kind(column), column.label ?? column)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((cell, at) => h("td", kind(columns[at]), cell)),
    ),
  );
  return h(".scroll", h("table", h("thead", head), h("tbody", body)));
}

/** The place of a page of `size` among a `total`, and buttons that call `go` with another page. */
export function pages(page, size, total, go, noun = "page") {
  const [first, last] = [page * size + 1, Math.min(total, (page + 1) * size)];
  return h(
    ".pager",
    h("span", first <= last ? `${count(first)}–${count(last)} of ${count(total)}` : "None"),
    iconButton("left", `Previous ${noun}`, () => go(page - 1), !page),
    iconButton("right", `Next ${noun}`, () => go(page + 1), last >= total),
  );
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h(
    "dl",
    given.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

const onSeen = new WeakMap();
const inPageOrder = ({ target }, other) =>
  target.compareDocumentPosition(other.target) & Node.DOCUMENT_POSITION_FOLLOWING ? -1 : 1;
const viewport = new IntersectionObserver(
  (entries) => {
    const latest = new Map(entries.map((entry) => [entry.target, entry]));
    for (const { target, isIntersecting } of [...latest.values()].sort(inPageOrder))
      onSeen.get(target)(isIntersecting);
  },
  { rootMargin: "100px" },
);

/** Calls back with whether the node is on or near the screen. Those further up hear first. */
export function whenSeen(node, callback) {
  onSeen.set(node, callback);
  viewport.observe(node);
}

/** Makes `nodes` the children, and leaves in place those that already are. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach(
    (node, at) =>
      parent.children[at] === node || parent.insertBefore(node, parent.children[at] ?? null),
  );
}
