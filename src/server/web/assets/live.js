// Asking the node, again and again.

const INTERVAL_MS = 1000;
const PATIENCE_MS = 5000;

export const live = { paused: false };

/** The JSON at `api/PATH`. An error's message is fit to show, and `refused` says that the node answered. */
export async function ask(path, parameters, signal) {
  // `fetch` refuses a relative URL if the page's own has a password in it.
  const url = new URL(`api/${path}`, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  let response, body;
  try {
    response = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]) });
    body = await response.text();
  } catch {
    signal.throwIfAborted();
    throw new Error("This node does not answer.");
  }
  signal.throwIfAborted();
  if (response.ok) return JSON.parse(body);
  const isJson = response.headers.get("content-type") === "application/json";
  const message = isJson ? JSON.parse(body).error.message : body.trim().slice(0, 300);
  throw Object.assign(new Error(`Refused: ${message || response.status}.`), { refused: true });
}

/**
 * Gives a function that starts calling `refresh` at once and then every second, in place of any
 * earlier run. A run ends when `refresh` returns false, and rests while the page is paused or hidden.
 */
export function poller(refresh, failed) {
  let run = new AbortController();
  return async () => {
    run.abort();
    const { signal } = (run = new AbortController());
    for (let isFirst = true; !signal.aborted; isFirst = false) {
      try {
        const isDue = isFirst || !(live.paused || document.hidden);
        if (isDue && (await refresh(signal)) === false) return;
      } catch (error) {
        if (!signal.aborted) failed(error);
      }
      await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    }
  };
}
