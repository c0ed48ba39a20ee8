// How claims and the use of a limit look, in the listing and in a key's details.

import { badge, bar, el, text } from "./dom.js";
import { count, duration } from "./format.js";

export function holder({ host, pid, label }) {
  return [text(host), pid > 0 && el("span", { class: "quiet" }, ` pid ${pid}`), label && el("small", {}, text(label))];
}

export function wants(claim) {
  const what = claim.mode ?? `${count(claim.permits)} ${claim.permits === 1 ? "permit" : "permits"}`;
  const notes = [
    claim.revoked && "revoked",
    claim.detached && "detached",
    claim.lingering && "minimum hold",
    claim.ends_in_ms != null && `ends in ${duration(claim.ends_in_ms)}`,
  ].filter(Boolean);
  return [
    what,
    claim.tenant && [" for ", text(claim.tenant)],
    claim.id && el("small", {}, "id ", text(claim.id)),
    notes.length > 0 && el("small", {}, notes.join(", ")),
  ].flat();
}

/** Columns for the use of a capacity or a quota. `of` finds the usage in a row. */
export function usageColumns(title, limit, of = (row) => row) {
  const meter = (usage) => usage[limit] != null && bar(usage.used, usage[limit], usage.free ? "blue" : "amber");
  return [
    ["Use", (row) => meter(of(row)), "wide"],
    ["Held", (row) => count(of(row).used), "number"],
    [title, (row) => [of(row).set_by === "operator" && [badge("operator"), " "], count(of(row)[limit])].flat(), "number"],
    ["Waiters", (row) => count(of(row).waiting), "number"],
  ];
}

export const STOCK_COLUMNS = [
  ["Share reserved", ({ level }) => bar(level.reserved, level.available + level.reserved, "amber"), "wide"],
  ["Available", ({ level }) => count(level.available), "number"],
  ["Reserved", ({ level }) => count(level.reserved), "number"],
];
