// The view, which lives in the address's fragment, so that a link or a reload restores it.

let params = new URLSearchParams(location.hash.slice(1));
let lastTyped = false;
const listeners = [];

export const get = (name, otherwise = "") => params.get(name) ?? otherwise;
export const has = (name) => params.has(name);
export const text = () => String(params);
export const onChange = (listener) => listeners.push(listener);

/** A list is a name repeated. An empty one is the name alone, which tells it from the default. */
export const list = (name) => params.getAll(name).filter(Boolean);

export function numberOf(name, otherwise = 0) {
  const value = Number(get(name) || NaN);
  return Number.isFinite(value) ? value : otherwise;
}

export const pageOf = (name) => Math.max(0, Math.floor(numberOf(name)));

/** Entries that are JSON arrays of one length. Others are passed over: a link may have been cut. */
export function tuples(name, length) {
  return list(name).flatMap((text) => {
    try {
      const parsed = JSON.parse(text);
      return Array.isArray(parsed) && parsed.length === length ? [parsed] : [];
    } catch {
      return [];
    }
  });
}

/** Two numbers from the address as a range, or null if they are none. */
export const rangeOf = (ends) => (ends?.every(Number.isFinite) && ends[0] < ends[1] ? ends : null);

/** What follows `key` in its tuple. */
export const entry = (name, length, key) =>
  tuples(name, length)
    .find(([own]) => own === key)
    ?.slice(1);

/** Replaces the tuple that starts with `key`, or with null for `rest` removes it. */
export const setEntry = (...what) => set(withEntry(...what));

/** The change that `setEntry` would make. */
export function withEntry(name, length, key, rest) {
  const all = tuples(name, length).filter(([own]) => own !== key);
  if (rest) all.push([key, ...rest]);
  return { [name]: all.length ? all : null };
}

/** The address with some changes. Null, false and "" remove a name. */
export function link(changes) {
  const next = new URLSearchParams(params);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    if (Array.isArray(value)) {
      for (const item of value.length ? value : [""])
        next.append(name, Array.isArray(item) ? JSON.stringify(item) : item);
    } else if (value != null && value !== false && value !== "")
      next.set(name, value === true ? "1" : value);
  }
  return `#${String(next).replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
}

/**
 * Goes to the address with some changes, which Back undoes. Changes that are `typed` into one
 * control count as one.
 */
export function set(changes, typed = false) {
  const [address, names] = [link(changes), typed && Object.keys(changes).join()];
  const isStep = address !== link({}) && !(names && names === lastTyped);
  history[isStep ? "pushState" : "replaceState"](null, "", address);
  read();
  lastTyped = names;
}

/** Records in the address what the page has decided by itself. */
export function keep(changes) {
  // The address may have moved on before the page has been told.
  if (String(new URLSearchParams(location.hash.slice(1))) !== text()) return;
  history.replaceState(null, "", link(changes));
  params = new URLSearchParams(location.hash.slice(1));
}

/** Goes to a whole address, in place of the current one. */
export function replace(address) {
  history.replaceState(null, "", `#${address}`);
  read();
}

export function toggle(name, item, among = list(name)) {
  set({ [name]: among.includes(item) ? among.filter((each) => each !== item) : [...among, item] });
}

function read() {
  lastTyped = false;
  params = new URLSearchParams(location.hash.slice(1));
  for (const listener of listeners) listener();
}

addEventListener("hashchange", read);
