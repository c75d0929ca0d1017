// Numbers, times and fields as short text.

export function number(value, digits = 4) {
  if (value == null) return "";
  if (typeof value !== "number") return String(value);
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const size = Math.abs(value);
  if (size < 1e-4 || size >= 1e7) return Number(value.toPrecision(digits)).toExponential();
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

export const count = (value) => value?.toLocaleString("en-US") ?? "";

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** The first few of some names, without repeats, and the number of the others. */
export function some(names, most = 3) {
  const all = [...new Set(names)];
  const rest = all.length > most ? ` and ${count(all.length - most)} more` : "";
  return all.slice(0, most).join(", ") + rest;
}

export function bytes(size, digits = 3) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${number(size / 1000 ** power, digits)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds == null) return "";
  const whole = Math.max(0, Math.round(seconds));
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const first = parts.findIndex(([amount, unit]) => amount >= 1 || unit === "s");
  return parts
    .slice(first, first + 2)
    .map(([amount, unit]) => Math.floor(amount) + unit)
    .join(" ");
}

/** In the browser's zone, as in 2026-12-25 08:31:20. */
export function time(milliseconds, length = 19) {
  if (milliseconds == null) return "";
  const local = new Date(milliseconds - new Date(milliseconds).getTimezoneOffset() * 60000);
  return local.toISOString().replace("T", " ").slice(0, length);
}

/** A field is `run:COLUMN`, `config:KEY`, `last:KEY`, `min:KEY` or `max:KEY`. */
export function split(field) {
  const at = field.indexOf(":");
  return [field.slice(0, at), field.slice(at + 1)];
}

export function label(field) {
  const [kind, key] = split(field);
  return kind === "run" || kind === "config" ? key : `${kind} ${key}`;
}

/** A config entry or a cell of a logged table, with every digit. */
export function whole(value) {
  return typeof value === "object" && value !== null ? JSON.stringify(value) : String(value ?? "");
}

/** A field's value. Settings are never rounded, since two could then look alike. */
export const cell = (field, value) => (field.startsWith("config:") ? whole(value) : number(value));

/** Text as a constant of SQL. */
export const literal = (text) => `'${text.replaceAll("'", "''")}'`;

/** In the middle, since names tend to differ at their ends. */
export function shorten(text, most) {
  const half = Math.floor(most / 2);
  return text.length > most ? `${text.slice(0, half - 1)}…${text.slice(-half)}` : text;
}

export const naturally = new Intl.Collator("en", { numeric: true }).compare;
