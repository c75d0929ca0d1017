// What the pointer or the keyboard is on: the tooltip, and the runs that stand out in every chart.

import { fill, h } from "./dom.js";

const tip = h(".tooltip", { hidden: true, role: "tooltip" });
let [stressed, source] = [[], null];

/** Shows the tooltip beside a point of the window, for as long as `node` is on the page. */
export function showTip(node, { clientX, clientY }, ...content) {
  source = node;
  if (!tip.isConnected) document.body.append(tip);
  fill(tip, content).hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const left = clientX + 18 + width > innerWidth ? clientX - 18 - width : clientX + 18;
  const top = Math.min(clientY + 12, innerHeight - height - 8);
  Object.assign(tip.style, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
}

export function hideTip() {
  tip.hidden = true;
}

/** An element that is removed under the pointer never reports that the pointer has left. */
export function forgetRemoved() {
  if (source && !source.checkVisibility()) (hideTip(), stress([]), (source = null));
}

export const isAnyStressed = () => stressed.length > 0;
export const isStressed = (owners) => owners?.some((owner) => stressed.includes(owner)) ?? false;

/** Makes all that belongs to these owners stand out. Owners are mostly the ids of runs. */
export function stress(owners) {
  if (String(owners) === String(stressed)) return;
  stressed = owners;
  for (const node of document.querySelectorAll(".owned, .plot")) node.onstress?.();
}

/** Ties an element to its owners, so that each stands out with the other. */
export function owned(node, owners) {
  const enter = () => ((source = node), stress(owners));
  for (const name of ["mouseenter", "focusin"]) node.addEventListener(name, enter);
  for (const name of ["mouseleave", "focusout"]) node.addEventListener(name, () => stress([]));
  node.onstress = () => node.classList.toggle("stressed", isStressed(owners));
  node.classList.add("owned");
  return node;
}

addEventListener("scroll", hideTip, true);
