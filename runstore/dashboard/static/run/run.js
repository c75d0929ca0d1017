// One run's page: its heading and its tabs.

import { Missing, polled } from "../core/api.js";
import { board } from "../charts/board.js";
import { arrange, changes, fill, h, status } from "../core/dom.js";
import { gallery } from "../media/gallery.js";
import { consoleTab, systemTab } from "./output.js";
import { filesTab } from "./files.js";
import { overviewTab } from "./overview.js";
import { empty } from "../runs/empty.js";
import { OFF_RUN } from "../runs/listing.js";
import * as state from "../core/state.js";
import { colorOf } from "../runs/colors.js";

function ofOne(content) {
  const chosen = (id, { name }) => new Map([[id, { name, color: colorOf(id) }]]);
  return { node: content.node, refresh: (id, { facts }) => content.refresh(chosen(id, facts)) };
}

// Each tab has a `node`, and a `refresh` that takes the run's id and its details.
const TABS = new Map([
  ["overview", ["Overview", overviewTab]],
  ["charts", ["Charts", () => ofOne(board(false))]],
  ["media", ["Media", () => ofOne(gallery(false))]],
  ["console", ["Console", consoleTab]],
  ["system", ["System", systemTab]],
  ["files", ["Checkpoints and files", filesTab]],
]);

export function runView() {
  const head = h("header.run-head");
  const node = h("main");
  const [askRun, headChanged, tabChanged] = [polled("run", 1), changes(), changes()];
  let [tab, wasSeen] = [null, false];

  function showMissing(id, { message }) {
    if (!headChanged(message)) return;
    const undo = h("p", "Until a gc, ", h("code", `runstore undelete ${id}`), " brings it back.");
    tabChanged(null);
    fill(
      node,
      wasSeen
        ? empty(`The run ${id} was deleted`, undo)
        : empty("No such run: it may have been deleted", h("p", message)),
    );
  }

  return {
    node,
    async refresh() {
      const id = state.get("run");
      const name = TABS.has(state.get("tab")) ? state.get("tab") : "overview";
      let details;
      try {
        details = await askRun({ run: id });
      } catch (error) {
        if (error instanceof Missing) return showMissing(id, error);
        throw error;
      }
      const { facts } = details;
      wasSeen = true;
      if (headChanged(facts.name, facts.status, facts.tags, state.text())) {
        const link = ([key, [caption]]) =>
          h(
            "a",
            { href: state.link({ tab: key }), "aria-current": key === name && "page" },
            caption,
          );
        const show = state.has("show") ? [...new Set([id, ...state.list("show")])] : null;
        const compare = h(
          "a.button",
          { href: state.link({ ...OFF_RUN, view: "compare", a: id, b: null, show }) },
          "Compare",
        );
        const title = [
          h("span.muted", `${facts.project} /`),
          h("h1", facts.name),
          status(facts.status),
          facts.tags.map((tag) => h("span.tag", tag)),
        ];
        fill(head, h(".group", title, h("span.spacer"), compare), h("nav", [...TABS].map(link)));
        document.title = `${facts.name} · runstore`;
      }
      if (tabChanged(id, name, facts.started_at)) tab = TABS.get(name)[1]();
      arrange(node, [head, tab.node]);
      await tab.refresh(id, details);
    },
  };
}
