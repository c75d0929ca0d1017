// The view, which lives in the address's fragment, so that a link or a reload restores it.

let params = new URLSearchParams(location.hash.slice(1));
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

/** What follows `key` in its tuple. */
export const entry = (name, length, key) =>
  tuples(name, length)
    .find(([own]) => own === key)
    ?.slice(1);

/** Replaces the tuple that starts with `key`, or with null for `rest` removes it. */
export function setEntry(name, length, key, rest) {
  const all = tuples(name, length).filter(([own]) => own !== key);
  if (rest) all.push([key, ...rest]);
  set({ [name]: all.length ? all : null });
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

export function set(changes) {
  history.replaceState(null, "", link(changes));
  read();
}

export function toggle(name, item, among = list(name)) {
  set({ [name]: among.includes(item) ? among.filter((each) => each !== item) : [...among, item] });
}

function read() {
  params = new URLSearchParams(location.hash.slice(1));
  for (const listener of listeners) listener();
}

addEventListener("hashchange", read);
