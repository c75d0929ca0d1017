// Asking the server. Every address is relative, so a tunnel or a path prefix changes nothing.

export class Unreachable extends Error {}

export async function ask(route, question = {}) {
  let response, text;
  try {
    response = await fetch(`api/${route}`, { method: "POST", body: JSON.stringify(question) });
    text = await response.text();
  } catch {
    throw new Unreachable("The server does not answer. Is runstore ui still running?");
  }
  if (!response.ok) throw new Error(text || `The server answered ${response.status}.`);
  return JSON.parse(text);
}

/**
 * Gives a function that asks a route over and over. It keeps an answer for `seconds`, and for
 * longer if that was slow, so that polling never keeps the server busy. After that it still gives
 * the old answer to the same question, while it fetches the next.
 */
export function polled(route, seconds) {
  let last = null;
  return (question) => {
    const text = JSON.stringify(question);
    if (last?.text !== text || last.failed) last = { text, expires: 0 };
    const [mine, started] = [last, performance.now()];
    if (started < mine.expires) return mine.answer;
    const next = ask(route, question);
    const keep = () => {
      const now = performance.now();
      mine.answer = next;
      mine.expires = now + Math.max(seconds * 1000, (now - started) * 4);
    };
    next.then(keep, () => (mine.failed = true));
    mine.expires = Infinity;
    return (mine.answer ??= next);
  };
}

export function downloadUrl(route, query) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return `download/${route}?${new URLSearchParams(given)}`;
}
