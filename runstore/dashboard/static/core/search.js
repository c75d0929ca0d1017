// Searching names. A name must have every word, as it is written or as a regular expression.

const SPECIAL = /[|*+?^$[({\\]/;

export const isPattern = (text) => SPECIAL.test(text);

function expression(word) {
  try {
    return isPattern(word) ? new RegExp(word.replace(/^\*/, ".*"), "i") : null;
  } catch {
    return null;
  }
}

/** Gives a test of whether a name, or some names between them, match the search `text`. */
export function matcher(text) {
  const words = text.match(/\S+/g)?.map((word) => [word.toLowerCase(), expression(word)]) ?? [];
  return (names) =>
    words.every(([word, pattern]) =>
      [names].flat().some((name) => name.toLowerCase().includes(word) || pattern?.test(name)),
    );
}
