// What the visitor is looking at. It lives in the URL's fragment, so a link shares it.

import { el, text } from "./dom.js";

const KINDS = ["lock", "semaphore", "stock"];

export function place() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [kind, prefix, find, waiting, key] = ["kind", "prefix", "find", "waiting", "key"].map(
    (name) => given.get(name) ?? "",
  );
  return { kind: KINDS.includes(kind) ? kind : KINDS[0], prefix, find, waiting: waiting === "true", key };
}

export function fragment(changes) {
  const wanted = Object.entries({ ...place(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(wanted)}`;
}

/** A link that opens the details of `key`. */
export function keyLink(key) {
  return el("a", { href: fragment({ key }), "aria-current": key === place().key || null }, text(key));
}
