// Ties the controls to the URL, and the URL to the parts of the page.

import { followCluster } from "./cluster.js";
import { followDetail } from "./detail.js";
import { byId, say } from "./dom.js";
import { followKeys, markOpenKey } from "./keys.js";
import { live } from "./live.js";
import { fragment, place } from "./place.js";

const form = byId("search");
let shown = {};

function arrive() {
  const [before, now] = [shown, (shown = place())];
  for (const name of ["kind", "prefix", "find"]) {
    if (form.elements[name].value !== now[name]) form.elements[name].value = now[name];
  }
  form.elements.waiting.checked = now.waiting;
  byId("waiting-only").hidden = now.kind === "stock";
  if (["kind", "prefix", "find", "waiting"].some((name) => now[name] !== before[name])) followKeys();
  else markOpenKey();
  if (now.key !== before.key) followDetail();
}

function close() {
  if (place().key) location.hash = fragment({ key: "" });
}

form.oninput = () => {
  const { kind, prefix, find, waiting } = form.elements;
  const search = { kind: kind.value, prefix: prefix.value, find: find.value, waiting: waiting.checked };
  // Typing is not worth a step of the history for each letter.
  history.replaceState(null, "", fragment(search));
  arrive();
};
form.onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  followKeys();
};
byId("close").onclick = close;
byId("pause").onclick = () => {
  live.paused = !live.paused;
  byId("paused").hidden = !live.paused;
  say(byId("pause"), live.paused ? "Resume" : "Pause");
};
addEventListener("keydown", (event) => {
  if (event.target.type === "search" || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") close();
  if (event.key === "/") {
    event.preventDefault();
    form.elements.prefix.focus();
  }
});
addEventListener("hashchange", arrive);

followCluster();
arrive();
