// One key: its holders, its queue in order, its tenants and its stock.

import { STOCK_COLUMNS, holder, usageColumns, wants } from "./claims.js";
import { byId, el, say, show, table, text } from "./dom.js";
import { count, duration } from "./format.js";
import { ask, poller } from "./live.js";
import { place } from "./place.js";

function part(title, columns, rows, total = rows.length, aside = "") {
  const shown = total > rows.length ? `${count(rows.length)} of ${count(total)} shown` : aside;
  const heading = el("h3", {}, title, " ", el("span", { class: "quiet" }, shown));
  return rows.length ? [heading, table(columns, rows)] : [];
}

function claims(title, rows, total, time) {
  const columns = [
    ["Process", holder],
    ["Claim", wants],
    ["Token", ({ token }) => text(token)],
    [time, ({ age_ms }) => duration(age_ms), "number"],
  ];
  return part(title, columns, rows, total);
}

function semaphore(info) {
  const tenants = [["Tenant", ({ tenant }) => text(tenant)], ...usageColumns("Quota", "quota")];
  const aside = info.more_tenants ? "there are more" : "";
  return [
    ...part("Semaphore", usageColumns("Capacity", "capacity"), [info]),
    ...part("Tenants", tenants, info.tenants, 0, aside),
  ];
}

async function refresh(signal) {
  const { key } = place();
  if (!key) return false;
  const found = await ask("key", { key }, signal);
  const parts = found.kinds.flatMap((info) => [
    ...(info.usage ? semaphore(found.semaphore) : []),
    ...(info.level ? part("Stock", STOCK_COLUMNS, [info]) : []),
    ...claims(`Holders of the ${info.kind}`, info.holders, info.holder_count, "Held for"),
    ...claims(`Queue for the ${info.kind}`, info.waiters, info.waiter_count, "Waiting for"),
  ]);
  show(byId("detail-body"), parts.length ? parts : el("p", { class: "empty" }, "This key is not in use."));
}

const follow = poller(refresh, (error) => show(byId("detail-body"), el("p", { class: "empty" }, error.message)));

/** What had the focus before the details took it. */
let opener = null;

/** Opens the details of the key in the URL, or closes them if there is none. */
export function followDetail() {
  const { key } = place();
  byId("detail").hidden = !key;
  say(byId("detail-title"), key);
  show(byId("detail-body"));
  if (key) {
    opener = document.activeElement;
    byId("detail-title").focus();
  } else {
    opener?.focus();
  }
  follow();
}
