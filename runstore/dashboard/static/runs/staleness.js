// The bar that says how old the answers may be. On a network file system, the server looks at
// only some runs for each.

import { ask, expireAll, polled } from "../core/api.js";
import { actionButton, h } from "../core/dom.js";
import { duration } from "../core/format.js";

const WORTH_SAYING = 5; // seconds

/** Gives the bar's `node`, and a `show` that brings it up to date. `refresh` redraws the page. */
export function staleness(refresh) {
  const [text, message, askAge] = [h("span.muted"), h("span"), polled("staleness", 1)];

  async function renew() {
    if ((await ask("staleness", { renew: true })) === null) return;
    expireAll();
    refresh();
  }

  const button = actionButton("Refresh now", message, renew);
  button.classList.add("plain");
  const node = h(".group.staleness", { hidden: true }, text, button, message);
  renew().catch(() => {}); // for a reload. `show` meets the same error, and tells it.
  return {
    node,
    async show() {
      const seconds = await askAge({});
      node.hidden = !(seconds >= WORTH_SAYING);
      if (node.hidden) return;
      text.textContent = `Some runs were last checked for changes ${duration(seconds)} ago.`;
    },
  };
}
