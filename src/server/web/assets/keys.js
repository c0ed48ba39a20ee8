// The listing: one kind of key at a time, searched and paged.

import { STOCK_COLUMNS, holder, usageColumns } from "./claims.js";
import { byId, el, say, show, table } from "./dom.js";
import { count, duration } from "./format.js";
import { ask, poller } from "./live.js";
import { keyLink, place } from "./place.js";

const ROWS = 50;

const KEY = ["Key", ({ key }) => keyLink(key)];
const COLUMNS = {
  lock: [
    KEY,
    ["Holder", ({ holders: [first], holder_count: all }) =>
      first && [...holder(first), all > 1 && el("small", {}, `and ${count(all - 1)} more`)]],
    ["Mode", ({ holders: [first] }) => first?.mode],
    ["Held for", ({ holders: [first] }) => duration(first?.age_ms), "number"],
    ["Waiters", ({ waiter_count: all }) => count(all), "number"],
  ],
  semaphore: [KEY, ...usageColumns("Capacity", "capacity", ({ usage }) => usage)],
  stock: [KEY, ...STOCK_COLUMNS],
};
const NONE = { lock: "No lock is held.", semaphore: "No semaphore is in use.", stock: "There is no stock." };

/** The key after which each page so far begins, and the same for the page to come, if there is one. */
let starts = [""];
let next = null;
let rows = [];

/** Shows the rows, or `whenEmpty`. */
function draw(whenEmpty, progress) {
  show(byId("keys"), table(COLUMNS[place().kind], rows, whenEmpty));
  say(byId("progress"), progress);
  // A button that is truly disabled would drop the keyboard's focus.
  byId("previous").ariaDisabled = starts.length === 1;
  byId("next").ariaDisabled = next === null;
}

async function refresh(signal) {
  const { kind, prefix, find, waiting } = place();
  const search = { kind, prefix, find, waiting: waiting && kind !== "stock" };
  const found = [];
  let [after, examined] = [starts.at(-1), 0];
  // The node looks at only so many keys for one request.
  for (let requests = 1; ; requests++) {
    const page = await ask("keys", { ...search, after, limit: ROWS - found.length }, signal);
    found.push(...page.keys);
    [rows, after, examined] = [found, page.next, examined + page.examined];
    if (after !== null && found.length < ROWS) {
      next = null;
      draw("Searching…", `Searched ${count(examined)} keys so far`);
      continue;
    }
    next = after;
    const none = starts.length > 1 ? "No more keys." : prefix || find || search.waiting ? "No key matches." : NONE[kind];
    const isLive = requests === 1;
    const cost = isLive ? "" : ` · searched ${count(examined)} keys; press Enter to search again`;
    draw(none, `Page ${starts.length}${cost}`);
    return isLive;
  }
}

const follow = poller(refresh, (error) => {
  if (!error.refused) return;
  [rows, next] = [[], null];
  draw(error.message, "");
});

function turnTo(pages) {
  [starts, next, rows] = [pages, null, []];
  byId("keys").scrollTop = 0;
  follow();
}

/** Lists from the first page. */
export const followKeys = () => turnTo([""]);

/** Marks the key whose details are open, without searching again. */
export function markOpenKey() {
  if (rows.length) show(byId("keys"), table(COLUMNS[place().kind], rows));
}

byId("next").onclick = () => void (next !== null && turnTo([...starts, next]));
byId("previous").onclick = () => void (starts.length > 1 && turnTo(starts.slice(0, -1)));
