// The top of the page: health, figures, charts, members and the most contended keys.

import { Chart, linear, logarithmic } from "./chart.js";
import { badge, bar, byId, el, say, show, table, text } from "./dom.js";
import { count, duration, roughly } from "./format.js";
import { ask, poller } from "./live.js";
import { keyLink } from "./place.js";

const rate = new Chart(
  byId("rate"),
  [["Requests", "blue"], ["Grants", "green"], ["Refusals", "red"]],
  linear,
  roughly,
);
const latency = new Chart(
  byId("latency"),
  [["Commit, median", "green"], ["Commit, p99", "blue"], ["Wait in a queue, p99", "amber"]],
  logarithmic,
  duration,
);

/** The leader's last figures, and when they came. */
let last = null;

/** A quantile, in ms, of what a histogram has gained. Bucket i ends at 2^i µs. */
function quantile(before, after, share) {
  const gained = after.map((total, bucket) => total - before[bucket]);
  let rank = share * gained.reduce((sum, more) => sum + more, 0);
  for (const [bucket, more] of gained.entries()) {
    // The first bucket has the claims that did not wait at all, which a logarithmic axis cannot show.
    if (more > 0 && rank <= more) return bucket === 0 ? null : 2 ** (bucket - 1 + rank / more) / 1000;
    rank -= more;
  }
  return null;
}

function plot(stats) {
  const [time, before] = [performance.now(), last];
  last = stats && { time, ...stats };
  // Another leader, or the same one restarted, counts from another start.
  if (!stats || stats.run !== before?.run) return [rate, latency].forEach((chart) => chart.add(time, []));
  const perSecond = (name) => (1000 * (stats[name] - before[name])) / (time - before.time);
  rate.add(time, ["requests", "grants", "refusals"].map(perSecond));
  const quantiles = [["commit", 0.5], ["commit", 0.99], ["wait", 0.99]];
  latency.add(time, quantiles.map(([name, share]) => quantile(before[name], stats[name], share)));
}

/** A tone, a word for the cluster's health, and what the visitor should know of it. */
function health({ node, status, unready }) {
  if (!status.cluster) {
    return ["amber", "Not formed", `Node ${node} is in no cluster yet. Its log says what it waits for.`];
  }
  if (!status.quorum) {
    const copy = `The keys below are node ${node}'s own copy, and may be out of date.`;
    return ["red", "No quorum", `Node ${node} cannot reach a majority, so it grants nothing. ${copy}`];
  }
  if (unready) {
    return ["amber", "Not ready", `Node ${node} is not ready: ${unready}. Its copy of the keys may be out of date.`];
  }
  const down = status.members.filter((member) => !member.reachable).map((member) => `node ${member.id}`);
  if (down.length) return ["amber", "Degraded", `The leader does not hear from ${down.join(" or ")}.`];
  return ["green", "Healthy", ""];
}

function showHealth(tone, word, notice) {
  document.title = `${word} · Tenure`;
  byId("health").className = `badge ${tone}`;
  say(byId("health"), word);
  Object.assign(byId("notice"), { className: `notice ${tone}`, hidden: !notice });
  say(byId("notice"), notice);
}

function members({ node, status }) {
  const role = ({ id, voter }) => {
    if (!voter) return badge("learner", "amber");
    return status.quorum && status.leader === id ? badge("leader", "blue") : badge("follower");
  };
  const state = ({ reachable }) => {
    if (reachable) return badge("up", "green");
    return status.quorum ? badge("unreachable", "red") : badge("unknown");
  };
  const columns = [
    ["Node", ({ id }) => [id, id === node && el("span", { class: "quiet" }, " (this one)")]],
    ["Address", ({ address }) => text(address)],
    ["Role", role],
    ["State", state],
    ["Entries behind", ({ lag }) => count(lag), "number"],
  ];
  return table(columns, status.members, "No members are known.");
}

function contended(keys) {
  const columns = [
    ["Key", ({ key }) => keyLink(key)],
    ["Kind", ({ kind }) => kind],
    ["Queue", ({ waiters }) => bar(waiters, keys[0].waiters, "amber"), "wide"],
    ["Waiters", ({ waiters }) => count(waiters), "number"],
  ];
  return table(columns, keys, "Nobody is waiting.");
}

async function refresh(signal) {
  const cluster = await ask("cluster", {}, signal);
  const { node, version, status, stats } = cluster;
  document.body.classList.remove("cut-off");
  showHealth(...health(cluster));
  say(byId("source"), [`node ${node}`, status.cluster && `cluster ${status.cluster}`, `v${version}`].filter(Boolean).join(" · "));
  say(byId("term"), status.term ? `term ${status.term}` : "");
  const figures = [
    ["Holders", count(stats.holders)],
    ["Waiters", count(stats.waiters)],
    ["Sessions", count(stats.sessions)],
    ["Oldest hold", duration(stats.holders ? stats.oldest_hold_ms : null)],
  ];
  show(byId("figures"), figures.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));
  show(byId("members"), members(cluster));
  show(byId("contended"), contended(stats.contended));
  plot(status.quorum && stats.node === status.leader ? stats : null);
}

export const followCluster = poller(refresh, (error) => {
  document.body.classList.add("cut-off");
  const advice = error.refused ? "" : " Try another member's address.";
  showHealth("red", error.refused ? "Refused" : "No answer", `${error.message} The page shows what it last knew.${advice}`);
  plot(null);
});
