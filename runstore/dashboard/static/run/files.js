// The tab of a run's checkpoints and files.

import { arrange, grid, h, icon, note, numbers, part } from "../core/dom.js";
import { downloadLink } from "../core/files.js";
import * as format from "../core/format.js";

const download = (text, route, query) =>
  downloadLink("a.button", route, query, {}, icon("download"), text);

function checkpoints(run, rows) {
  if (!rows.length) return note("It has none. ", h("code", "run.checkpoint()"), " saves one.");
  const row = ({ step, name, score, is_best, is_last, bytes, time }) => [
    format.count(step),
    [
      name && h("span.tag", name),
      is_best && h("span.tag.lit", "best"),
      is_last && h("span.tag", "last"),
    ],
    format.number(score),
    format.bytes(bytes),
    format.time(time),
    h(
      ".group.end",
      [".safetensors", ".pt"].map((suffix) =>
        download(suffix, "checkpoint", { run, step, name, suffix }),
      ),
    ),
  ];
  const which = rows.some((each) => each.is_best) ? "best" : "last";
  const recipe = h(
    "code",
    `runstore.open().run("${run}").checkpoint("${which}").load_into(model=model)`,
  );
  return [
    grid(["Step", "", ...numbers("Score", "Size"), "Saved", ""], rows.map(row)),
    note("In Python: ", recipe),
  ];
}

function files(run, rows) {
  if (!rows.length) return note("It has none. ", h("code", "run.save(path)"), " stores one.");
  const row = ({ path, bytes, time }) => [
    h("code", path),
    format.bytes(bytes),
    format.time(time),
    h(".group.end", download("Download", "file", { run, path })),
  ];
  return grid(["Path", ...numbers("Size"), "Saved", ""], rows.map(row));
}

export function filesTab() {
  const [parts, stack] = [
    [part("Checkpoints", checkpoints), part("Files", files)],
    h(".content.stack.narrow"),
  ];
  return {
    node: stack,
    refresh: (run, details) =>
      arrange(stack, [parts[0](run, details.checkpoints), parts[1](run, details.files)]),
  };
}
