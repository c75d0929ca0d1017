// One run's page: its heading and its tabs.

import { polled } from "./api.js";
import { board } from "./board.js";
import { arrange, changes, fill, h, status } from "./dom.js";
import { gallery } from "./gallery.js";
import { consoleTab, systemTab } from "./output.js";
import { filesTab, overviewTab } from "./overview.js";
import * as state from "./state.js";
import { colors } from "./theme.js";

function ofOne(content) {
  const colorsOf = colors();
  return { node: content.node, refresh: (id) => content.refresh(colorsOf([id])) };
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
  let tab = null;

  return {
    node,
    async refresh() {
      const id = state.get("run");
      const name = TABS.has(state.get("tab")) ? state.get("tab") : "overview";
      const details = await askRun({ run: id });
      const { facts } = details;
      if (headChanged(facts.name, facts.status, facts.tags, state.text())) {
        const link = ([key, [caption]]) =>
          h(
            "a",
            { href: state.link({ tab: key }), "aria-current": key === name && "page" },
            caption,
          );
        const compare = h(
          "a.button",
          { href: state.link({ view: "compare", a: id, b: null, run: null, tab: null }) },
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
      if (tabChanged(id, name)) tab = TABS.get(name)[1]();
      arrange(node, [head, tab.node]);
      await tab.refresh(id, details);
    },
  };
}
