// The views that show something of the chosen runs, beside the list that chooses them.

import { board } from "./board.js";
import { arrange, changes, fill, h } from "./dom.js";
import { noRuns } from "./empty.js";
import { gallery } from "./gallery.js";
import * as listing from "./listing.js";
import { sidebar } from "./sidebar.js";

function beside(content) {
  const side = sidebar(content.stress);
  const [main, nothing, changed] = [h("main"), h(".content"), changes()];
  return {
    node: h(".split", side.node, main),
    async refresh() {
      const { runs, chosen } = await side.refresh();
      const isEmpty = !runs.length && !chosen.size;
      if (isEmpty && changed(listing.isFiltered())) fill(nothing, noRuns());
      side.node.hidden = isEmpty && !listing.isFiltered();
      arrange(main, [isEmpty ? nothing : content.node]);
      await Promise.all([isEmpty || content.refresh(chosen), side.showFields()]);
    },
  };
}

export const chartsView = () => beside(board(true));
export const mediaView = () => beside(gallery(true));
