// Handing text and files to the user.

import { downloadUrl } from "./api.js";
import { h } from "./dom.js";

/** As a `download`, a link that fails leaves the page where it is. */
export const downloadLink = (selector, route, query, attributes, ...content) =>
  h(selector, { href: downloadUrl(route, query), download: true, ...attributes }, ...content);

export function save(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name.replace(/[\\/:*?"<>|\s]+/g, "_") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Over plain HTTP a browser has no `navigator.clipboard`, so this takes the older way. */
export function copy(text) {
  const put = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
  document.addEventListener("copy", put);
  const isDone = document.execCommand("copy");
  document.removeEventListener("copy", put);
  if (!isDone) throw new Error("The browser did not allow the copy.");
  return "Copied.";
}
