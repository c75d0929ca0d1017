// Asking the server. Every address is relative, so a tunnel or a path prefix changes nothing.

const MAX_MESSAGE = 2000; // characters

let expiredAt = -1;

export class Unreachable extends Error {}
export class Missing extends Error {}

/** Resolves once the tab is in sight, so that a hidden one asks nothing. */
async function inSight() {
  while (document.hidden)
    await new Promise((resolve) =>
      document.addEventListener("visibilitychange", resolve, { once: true }),
    );
}

async function post(route, question, read) {
  await inSight();
  let response, content;
  try {
    response = await fetch(`api/${route}`, { method: "POST", body: JSON.stringify(question) });
    content = await (response.ok ? read(response) : response.text());
  } catch {
    throw new Unreachable("The server does not answer. Is runstore ui still running?");
  }
  const type = response.headers.get("content-type") ?? "";
  if (type.includes("html") || !(response.ok || type.startsWith("text/plain")))
    throw new Unreachable(
      `Something in between, such as a proxy, answered in the server's place (${response.status}).`,
    );
  if (response.ok) return content;
  const message = content.slice(0, MAX_MESSAGE) || `The server answered ${response.status}.`;
  throw new (response.status === 404 ? Missing : Error)(message);
}

const underWay = new Set();

export function ask(route, question = {}) {
  const answer = post(route, question, (response) => response.text()).then(JSON.parse);
  const forget = () => underWay.delete(answer);
  underWay.add(answer);
  answer.then(forget, forget);
  return answer;
}

/** Resolves once the requests that are now under way have ended. */
export const answered = () => Promise.allSettled(underWay);

export const askForFile = (route, question) => post(route, question, (response) => response.blob());

/** Makes every polled route ask anew, and wait for the new answer. */
export const expireAll = () => (expiredAt = performance.now());

/**
 * Gives a function that asks a route over and over. It keeps an answer for `seconds`, and for
 * longer if that was slow, so that polling never keeps the server busy. After that it still gives
 * the old answer to the same question, while it fetches the next.
 */
export function polled(route, seconds) {
  let last = null;
  return (question) => {
    const text = JSON.stringify(question);
    if (last?.text !== text || last.failed || last.since < expiredAt)
      last = { text, expires: 0, since: performance.now() };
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

/** Gives a function that asks a route again only when its `version` has changed. */
export function versioned(route) {
  let [last, answer] = [null, null];
  return async (question, version) => {
    const text = JSON.stringify([question, version]);
    if (text !== last) [answer, last] = [await ask(route, question), text];
    return answer;
  };
}

export function downloadUrl(route, query) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return `download/${route}?${new URLSearchParams(given)}`;
}
