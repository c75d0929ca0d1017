// Named views: addresses that are saved in the store.

import { ask } from "./core/api.js";
import { actionButton, fill, h, iconButton, menu, note } from "./core/dom.js";
import { copy } from "./core/files.js";
import { time } from "./core/format.js";
import * as state from "./core/state.js";

/** Turns the address `#named=NAME` into that view's. */
export async function openNamed() {
  const name = state.get("named");
  const address = new URLSearchParams(await ask("named-view", { name }));
  address.delete("named");
  if (state.get("named") === name) state.replace(address);
}

function content(close) {
  const [list, message] = [h(".options.named"), h("p.muted", { role: "status" })];
  const name = h("input", {
    placeholder: "A name for this view",
    "aria-label": "Name of the view",
    required: true,
    maxlength: 200,
  });
  const button = h("button.primary", "Save");
  const fail = (error, advice = "") => fill(message, h("span.error", error.message), advice);
  let names = [];
  const isTaken = () => names.includes(name.value.trim());
  name.oninput = () => (button.textContent = isTaken() ? "Replace" : "Save");

  function row({ name, time: saved }) {
    const href = `#${new URLSearchParams({ named: name })}`;
    const remove = () =>
      confirm(`Remove the view "${name}" for everyone?`) &&
      ask("remove-view", { name }).then(load, fail);
    const link = h("a", { href, title: `${name}, saved ${time(saved, 16)}`, onclick: close }, name);
    const share = actionButton("Copy link", message, () => copy(link.href));
    share.classList.add("plain");
    return h("div", link, share, iconButton("close", `Remove ${name}`, remove));
  }

  async function load() {
    const { views, damaged } = await ask("named-views");
    names = views.map((view) => view.name);
    name.oninput();
    fill(
      list,
      views.map(row),
      !views.length && note("A named view is kept in the store, for all who open it."),
      damaged.map((report) => h("p.note.error", `A view cannot be read: ${report}`)),
    );
  }

  function onsubmit(event) {
    event.preventDefault();
    ask("save-view", { name: name.value.trim(), address: state.text(), replace: isTaken() }).then(
      () => (fill(message, "Saved."), (name.value = ""), load().catch(fail)),
      (error) => fail(error, " The address still holds this view."),
    );
  }

  load().catch(fail);
  const address = actionButton("Copy the address", message, () => copy(location.href));
  return h(
    ".stack.saving",
    list,
    h("form.group.end", { onsubmit }, name, button),
    h(".group", address),
    message,
  );
}

export const viewsMenu = () => menu("Named views", content);
