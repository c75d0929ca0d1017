// Named views: addresses that are saved in the store.

import { ask } from "./core/api.js";
import { actionButton, fill, h, iconButton, menu, note } from "./core/dom.js";
import { copy } from "./core/files.js";
import { plural, time } from "./core/format.js";
import * as state from "./core/state.js";
import * as listing from "./runs/listing.js";

const OF_CHOSEN = ["", "media", "compare"]; // the views that show the chosen runs
const OF_MATCHING = ["runs", "sweep"]; // and those that show all that pass the filters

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
  const keep = h("input", { type: "checkbox", checked: true });
  const view = state.get("view");
  const mayKeep = OF_CHOSEN.includes(view) && !state.has("show");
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

  /** Gives what to say of the runs that the saved view will show. */
  async function save() {
    const question = { name: name.value.trim(), replace: isTaken() };
    const ids = mayKeep && keep.checked ? [...(await listing.load()).chosen.keys()] : [];
    const address = ids.length ? state.link({ show: ids }).slice(1) : state.text();
    await ask("save-view", { ...question, address });
    if (ids.length) return `Saved, with its ${plural(ids.length, "run")}.`;
    const follows = mayKeep || OF_MATCHING.includes(view);
    return follows ? "Saved. It will show newer runs too, as they come." : "Saved.";
  }

  function onsubmit(event) {
    event.preventDefault();
    save().then(
      (report) => (fill(message, report), (name.value = ""), load().catch(fail)),
      (error) => fail(error, " The address still holds this view."),
    );
  }

  load().catch(fail);
  const address = actionButton("Copy the address", message, () => copy(location.href));
  return h(
    ".stack.saving",
    list,
    h("form.group.end", { onsubmit }, name, button),
    mayKeep && h("label.field", keep, "Keep these runs, when newer ones come"),
    h(".group", address),
    message,
  );
}

export const viewsMenu = () => menu("Named views", content);
