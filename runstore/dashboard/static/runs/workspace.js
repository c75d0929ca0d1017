// The views that show something of the chosen runs, beside the list that chooses them.

import { arrange, changes, fill, h } from "../core/dom.js";
import { noRuns } from "./empty.js";
import * as listing from "./listing.js";
import { sidebar } from "./sidebar.js";

export function beside(content) {
  const side = sidebar();
  const [main, nothing, changed] = [h("main"), h(".content"), changes()];
  return {
    node: h(".split", side.node, main),
    async refresh() {
      const { runs, chosen, unknown } = await side.refresh();
      const isEmpty = !runs.length && !chosen.size;
      const absent = isEmpty && (await listing.fields()).absent;
      if (isEmpty && changed(listing.isFiltered(), absent)) fill(nothing, noRuns(absent));
      side.node.hidden = isEmpty && !unknown.length && !listing.isFiltered();
      arrange(main, [isEmpty ? nothing : content.node]);
      await Promise.all([isEmpty || content.refresh(chosen), side.showFields()]);
    },
  };
}
