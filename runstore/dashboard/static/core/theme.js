// Light and dark, and the colours from which those of runs are taken.

const INKS = ["surface", "line", "grid", "text", "muted", "accent", "peak", "bad", "sans"];
const RAMP = [
  [91, 76, 196],
  [58, 134, 224],
  [32, 178, 160],
  [150, 196, 48],
  [247, 171, 22],
];

/** The inks of a saved chart, whatever the theme. */
export const PAPER = {
  ...{ surface: "#ffffff", line: "#555555", grid: "#e6e6e6", text: "#000000", muted: "#333333" },
  ...{ accent: "#3f63e6", peak: "#16206b", bad: "#d03238", sans: "Helvetica, Arial, sans-serif" },
};

export const PALETTE = [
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

const known = {};

/** The style sheet's colours and font, by name. */
export function inks() {
  const read = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
  return (known[current()] ??= Object.fromEntries(INKS.map((name) => [name, read(name)])));
}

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

export const nth = (number) => PALETTE[number % PALETTE.length];

/** A colour of the ramp, from 0 to 1, or grey for null. */
export function colorAt(share) {
  if (share == null) return "#8a93a6";
  const at = Math.min(Math.floor(share * (RAMP.length - 1)), RAMP.length - 2);
  const rest = share * (RAMP.length - 1) - at;
  const mix = (channel, n) => Math.round(channel + (RAMP[at + 1][n] - channel) * rest);
  return `rgb(${RAMP[at].map(mix)})`;
}
