// Drawing with plotly.js. It reads markup in labels, so logged text is never handed to it.

import { fill, h } from "./dom.js";
import { ink } from "./theme.js";

const SOURCE = "static/plotly.min.js";

let [loading, isLoaded] = [null, false];
const drawn = new Set();
const tip = h(".tooltip", { hidden: true, role: "tooltip" });

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const [width, height] = [target.clientWidth, target.clientHeight];
    const differs = width !== target.layout.width || height !== target.layout.height;
    if (width && height && differs) window.Plotly.relayout(target, { width, height });
  }
});

export const hasPlotly = () => isLoaded;

export function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    const onerror = ({ target }) => {
      target.remove();
      loading = null;
      reject(new Error("plotly.js did not load."));
    };
    const onload = () => {
      isLoaded = true;
      resolve();
    };
    document.head.append(h("script", { src: SOURCE, onload, onerror }));
  });
  return loading;
}

export function axis(more = {}) {
  const lines = { gridcolor: ink("grid"), linecolor: ink("line"), zeroline: false, ticks: "" };
  return { ...lines, exponentformat: "e", nticks: 7, showspikes: false, ...more };
}

/** Draws, or redraws. `events` are Plotly's, and those of the first call stay. */
export async function draw(node, traces, layout, events = {}) {
  await loadPlotly();
  if (!node.isConnected) return;
  const base = {
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { l: 52, r: 16, t: 8, b: 28 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: ink("sans"), size: 11, color: ink("muted") },
    showlegend: false,
  };
  const config = {
    displayModeBar: false,
    doubleClick: false,
    showTips: false,
    showAxisRangeEntryBoxes: false,
  };
  node.querySelector(".sketch")?.remove();
  await window.Plotly.react(node, traces, { ...base, ...layout }, config);
  if (drawn.has(node)) return;
  drawn.add(node);
  resizing.observe(node);
  node.addEventListener("mouseleave", hideTip); // after a redraw Plotly forgets to say so
  for (const [name, listener] of Object.entries(events)) node.on(`plotly_${name}`, listener);
}

/** Frees the plots that have left the page. A browser allows only a few 3D ones. */
export function collect() {
  for (const node of drawn) {
    if (node.isConnected) continue;
    drawn.delete(node);
    resizing.unobserve(node);
    window.Plotly.purge(node);
  }
}

export function showTip({ clientX, clientY }, ...content) {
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
