// What a view says when it has nothing to show.

import { h } from "../core/dom.js";
import * as listing from "./listing.js";
import * as state from "../core/state.js";

const EXAMPLE = `import runstore

with runstore.init(project="digits", config={"lr": 0.01}) as run:
    for step in range(1, 101):
        run.log({"train/loss": 1 / step}, step=step)`;

export const empty = (title, ...content) => h(".empty", h("h2", title), content);

/** `absent` is the path of the store, if there is none there yet. */
export function noRuns(absent) {
  if (listing.isFiltered()) {
    const clear = () => state.set({ project: null, search: null, filter: null, page: null });
    return empty("No run matches", h("button", { onclick: clear }, "Clear the filters"));
  }
  return empty(
    "No runs yet",
    absent && h("p", "There is no store at ", h("code", absent), " yet."),
    h("p", "Record one in this store, and it appears here by itself."),
    h("pre", EXAMPLE),
    h(
      "p",
      "Or run ",
      h("code", "runstore demo"),
      ". For another store, start with ",
      h("code", "runstore ui --store DIR"),
      ".",
    ),
  );
}
