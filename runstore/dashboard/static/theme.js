// Light and dark, and the colours of runs.

const PALETTE = [
  "#4c78f0",
  "#f08a24",
  "#1fa97a",
  "#e5484d",
  "#9b66e8",
  "#14a9c9",
  "#e561b1",
  "#8aa816",
  "#b5764a",
  "#7583a0",
  "#d4b012",
  "#5bc4a8",
  "#7ba7ff",
  "#ff8f80",
  "#c08bd9",
  "#3c8c4a",
];
const system = matchMedia("(prefers-color-scheme: dark)");

export const current = () => document.documentElement.dataset.theme;

/** The value of one of the style sheet's colours. */
export const ink = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export function start(onchange) {
  const apply = () => {
    document.documentElement.dataset.theme =
      localStorage.getItem("runstore-theme") ?? (system.matches ? "dark" : "light");
  };
  const changed = () => (apply(), onchange());
  system.addEventListener("change", changed);
  apply();
  return () => {
    localStorage.setItem("runstore-theme", current() === "dark" ? "light" : "dark");
    changed();
  };
}

/**
 * Gives a function from names to their colours. A name keeps its colour for as long as it is given.
 */
export function colors() {
  let slots = new Map();
  return (names) => {
    slots = new Map(names.filter((name) => slots.has(name)).map((name) => [name, slots.get(name)]));
    const taken = new Set(slots.values());
    let free = 0;
    for (const name of names.filter((name) => !slots.has(name))) {
      while (taken.has(free)) free++;
      slots.set(name, free++);
    }
    return new Map(names.map((name) => [name, PALETTE[slots.get(name) % PALETTE.length]]));
  };
}
