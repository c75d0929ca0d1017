// Meshes and point clouds, drawn by plotly.js. It reads markup, so it is never given logged text.
//
// A browser allows a page only a few WebGL contexts. So each shape is a still picture, and the one
// under the pointer is covered by the page's only live plot.

import { askForFile } from "../core/api.js";
import { h } from "../core/dom.js";
import * as theme from "../core/theme.js";
import { saveMenu } from "../drawing/saving.js";

const STILL = { width: 480, height: 260 }; // pixels
const SAVED = { width: 560, height: 420, scale: 4 };
const CONFIG = { displayModeBar: false, showTips: false, scrollZoom: false };
const TURN = Math.PI / 8;

const live = h(".live");
const cameras = new Map(); // by run and key, so that each stays as the step changes
let [loading, queue, shown] = [null, Promise.resolve(), null];

function loadPlotly() {
  return (loading ??= new Promise((onload, reject) => {
    const onerror = ({ target }) => {
      target.remove();
      loading = null;
      reject(new Error("plotly.js did not load."));
    };
    document.head.append(h("script", { src: "static/plotly.min.js", onload, onerror }));
  }));
}

/** plotly.js draws all stills in one context, so they take turns. */
const inTurn = (job) => (queue = queue.then(loadPlotly, loadPlotly).then(job));

function figure({ points: [x, y, z], faces, colors }, camera, inks = theme.inks()) {
  const rgb = colors?.map((color) => `rgb(${color})`);
  const trace = faces
    ? {
        ...{ type: "mesh3d", i: faces[0], j: faces[1], k: faces[2] },
        ...{ vertexcolor: rgb, color: inks.accent, lighting: { ambient: 0.6, diffuse: 0.7 } },
      }
    : {
        ...{ type: "scatter3d", mode: "markers" },
        marker: { size: 2, color: rgb ?? z, colorscale: "Viridis" },
      };
  const side = () => ({
    ...{ title: { text: "" }, showticklabels: false, showbackground: false },
    ...{ gridcolor: inks.line, zeroline: false, showspikes: false },
  });
  const axes = { xaxis: side(), yaxis: side(), zaxis: side() };
  return {
    data: [{ ...trace, x, y, z, hoverinfo: "skip" }],
    layout: {
      scene: { ...axes, aspectmode: "data", hovermode: false, camera: structuredClone(camera) },
      ...{ margin: { l: 0, r: 0, t: 0, b: 0 }, paper_bgcolor: inks.surface },
    },
  };
}

const nameOf = ({ run, key }) => JSON.stringify([run, key]);
const cameraOf = (name) => cameras.get(name) ?? { eye: { x: 1.5, y: 1.5, z: 1.25 } };

/** The menu that saves a shape as it is turned, on white. */
export function saveScene(value, where) {
  const { run, key, step } = where;
  async function png() {
    const onWhite = figure(value, cameraOf(nameOf(where)), theme.PAPER);
    const url = await inTurn(() => window.Plotly.toImage(onWhite, { format: "png", ...SAVED }));
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
    return new Blob([bytes], { type: "image/png" });
  }
  const chart = {
    ...{ name: `${run}-${key}-${step}`, png },
    csv: () => askForFile("points-csv", where),
    call: async () => `store.run(${JSON.stringify(run)}).load(${JSON.stringify(key)}, ${step})`,
    about: "The CSV has every point. This call gives the last shape logged at this step",
  };
  return saveMenu(() => chart, "Save a picture or its points", "picture");
}

export async function scene(value, url, where) {
  if (!window.WebGLRenderingContext) throw new Error("3D needs WebGL, which this browser lacks.");
  const [name, { key }] = [nameOf(where), where];
  const camera = () => cameraOf(name);
  const still = h("img", { alt: value.caption ?? key });
  const label = `${key}. Drag it, or turn it with the left and right arrow keys.`;
  const node = h(".scene", { tabindex: 0, role: "group", "aria-label": label }, still);

  async function photograph() {
    const options = { format: "png", ...STILL, scale: devicePixelRatio };
    still.src = await window.Plotly.toImage(figure(value, camera()), options);
    await still.decode();
  }

  async function enliven() {
    if (!node.matches(":hover") || live.parentNode === node) return;
    const [before, isFirst] = [shown, !live.data];
    const { data, layout } = figure(value, camera());
    shown = { node, name, photograph, isTurned: false };
    node.append(live);
    const size = { width: node.clientWidth, height: node.clientHeight };
    await window.Plotly.react(live, data, { ...layout, ...size }, CONFIG);
    if (isFirst)
      live.on("plotly_relayout", (change) => {
        if (change["scene.camera"]) cameras.set(shown.name, change["scene.camera"]);
        shown.isTurned = true;
      });
    if (before?.isTurned && before.node.isConnected) await before.photograph();
  }

  node.onpointerenter = () => inTurn(enliven);
  node.onkeydown = (event) => {
    const angle = { ArrowLeft: TURN, ArrowRight: -TURN }[event.key];
    if (!angle || event.altKey) return;
    const [{ x, y, z }, cos, sin] = [camera().eye, Math.cos(angle), Math.sin(angle)];
    cameras.set(name, { ...camera(), eye: { x: x * cos - y * sin, y: x * sin + y * cos, z } });
    if (live.parentNode === node) live.remove();
    inTurn(photograph);
  };
  await inTurn(photograph);
  return node;
}
