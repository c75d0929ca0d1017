// Differences in source code.

import { h, note, panel } from "../core/dom.js";
import * as format from "../core/format.js";

const LINE_KINDS = { "+": "added", "-": "removed", "@": "hunk" };

/** The lines of a unified diff, with their numbers in the old file and the new. */
export function diff(lines) {
  let [before, after] = [null, null];
  const row = (line) => {
    const kind = LINE_KINDS[line[0]];
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (line.startsWith("diff ")) before = after = null;
    if (hunk || before === null) return h("tr.hunk", h("td"), h("td"), h("td", line));
    return h(
      "tr",
      { class: kind },
      h("td", kind !== "added" && before++),
      h("td", kind !== "removed" && after++),
      h("td", line),
    );
  };
  return h(".scroll", h("table.diff", lines.map(row)));
}

/** The panels for an answer of `code-diff`. */
export function code({ files, without }) {
  if (without.length)
    return panel("Code", note(`No source snapshot was recorded for ${without.join(" and ")}.`));
  if (!files.length) return panel("Code", note("The source is the same."));
  return files.map(({ path, change, lines, length }) =>
    panel(
      [h("code", path), h("span.tag", change)],
      lines.length ? diff(lines) : note("It is empty, or only the ends of its lines differ."),
      length > lines.length &&
        note(
          `The first ${format.count(lines.length)} of ${format.count(length)} lines. StoredRun.export_source writes a source whole.`,
        ),
    ),
  );
}
