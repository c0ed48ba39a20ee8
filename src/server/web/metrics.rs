//! `/metrics`: this node's own figures, for Prometheus. No label holds anything that a client chose.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, UNIX_EPOCH};

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabelValue, EncodeMetric, NoLabelSet, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::probes;
use crate::model::{ErrorKind, Member, Status};
use crate::server::CertificateExpiry;
use crate::service::Service;
use crate::wire::pb;

/// The buckets that are shown, as powers of two in microseconds: from 64 µs to 17 s, and to 19 h.
const LATENCY_BUCKETS: RangeInclusive<usize> = 6..=24;
const CLAIM_BUCKETS: RangeInclusive<usize> = 6..=36;

/// These are shown from zero: Prometheus sees no increase in the first sample of a series.
const REFUSALS: [ErrorKind; 12] = {
    use ErrorKind::*;
    [
        CapacityFull,
        TenantQuota,
        OutOfStock,
        Expired,
        Cancelled,
        AlreadyConfirmed,
        NotFound,
        Deadlock,
        Lost,
        NotHeld,
        Invalid,
        Overloaded,
    ]
};

pub(super) async fn scrape(
    State(service): State<Service>,
    expiry: Option<Extension<CertificateExpiry>>,
) -> impl IntoResponse {
    let is_ready = probes::obstacle(&service).await.is_none();
    let stats = service.stats().await;
    let progress = service.standing().map(|it| (it.applied, it.committed));
    let mut registry = Registry::with_prefix("tenure");
    registry.register_collector(Box::new(Scrape {
        stats,
        view: service.view(),
        progress,
        is_ready,
        certificate_expiry: expiry.and_then(|it| it.0.0.duration_since(UNIX_EPOCH).ok()),
    }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a string does not fail");
    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)
}

#[derive(Debug)]
struct Scrape {
    stats: pb::StatsResponse,
    view: Status,
    /// The entries applied and committed, unless the node is out of service.
    progress: Option<(u64, u64)>,
    is_ready: bool,
    /// Since 1970.
    certificate_expiry: Option<Duration>,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut Writer(encoder);
        self.node(out)?;
        self.members(out)?;
        self.claims(out)?;
        self.work(out)
    }
}

impl Scrape {
    fn leads(&self) -> bool {
        self.view.leader == Some(self.view.node)
    }

    fn node(&self, out: &mut Writer) -> fmt::Result {
        let Self { stats, view, progress, is_ready, certificate_expiry } = self;
        let labels = [
            ("node_id", view.node.to_string()),
            ("cluster_id", view.cluster.clone()),
            ("version", env!("CARGO_PKG_VERSION").into()),
        ];
        out.one("node", "Which node this is.", Info::new(labels))?;
        out.one("ready", "Whether /readyz succeeds.", flag(*is_ready))?;
        out.one("in_service", "0 while the node's disk is full.", flag(progress.is_some()))?;
        out.one("has_leader", "Whether it knows a leader.", flag(view.leader.is_some()))?;
        out.one("is_leader", "Whether it leads.", flag(self.leads()))?;
        out.one("term", "The Raft term.", gauge(view.term))?;
        out.one("leader_changes", "New leaders seen.", counter(stats.leader_changes))?;
        if let &Some((applied, committed)) = progress {
            let lag = committed.saturating_sub(applied);
            out.one("applied_entries", "The length of the log applied.", gauge(applied))?;
            out.one("apply_lag_entries", "Entries committed but not applied.", gauge(lag))?;
        }
        if let Some(expiry) = certificate_expiry {
            let name = "certificate_expiry_timestamp_seconds";
            out.one(name, "When the node's certificate ends.", gauge(expiry.as_secs()))?;
        }
        out.histogram(
            "sync_seconds",
            "Time to make an append durable.",
            &stats.sync,
            LATENCY_BUCKETS,
        )
    }

    /// Only the leader knows how the others are.
    fn members(&self, out: &mut Writer) -> fmt::Result {
        // An emptied node is listed twice until it has replaced its old self, which is silent.
        let mut members: Vec<_> = self.view.members.iter().filter(|_| self.leads()).collect();
        members.sort_by_key(|member| member.reachable);
        let members: BTreeMap<_, _> = members.into_iter().map(|it| (it.id, it)).collect();
        let mut each = |name: &str, help: &str, value: fn(&Member) -> Option<u64>| {
            let values = members.iter().filter_map(|(id, it)| Some((*id, gauge(value(it)?))));
            out.family(name, help, "member", values)
        };
        each("member_up", "Whether the leader hears from it.", |it| Some(it.reachable.into()))?;
        each("member_voter", "Whether it votes.", |it| Some(it.voter.into()))?;
        each("member_lag_entries", "Entries of the leader's that it lacks.", |it| it.lag)
    }

    fn claims(&self, out: &mut Writer) -> fmt::Result {
        let stats = &self.stats;
        let longest = stats.contended.first().map_or(0, |key| key.waiters);
        let oldest = ConstGauge::new(stats.oldest_hold_ms as f64 / 1e3);
        out.one("sessions", "Open sessions.", gauge(stats.sessions))?;
        out.one("holders", "Claims that hold.", gauge(stats.holders))?;
        out.one("waiters", "Claims that wait.", gauge(stats.waiters))?;
        out.one("longest_queue_waiters", "Waiters on the most contended key.", gauge(longest))?;
        out.one("oldest_hold_seconds", "How long the oldest holder has held.", oldest)
    }

    /// What is counted only while this node leads.
    fn work(&self, out: &mut Writer) -> fmt::Result {
        let stats = &self.stats;
        let grants = [("lock", stats.lock_grants), ("semaphore", stats.permit_grants)];
        let expiries = [
            ("claim", stats.claim_expiries),
            ("session", stats.session_expiries),
            ("reservation", stats.reservation_expiries),
        ];
        let reasons = REFUSALS.into_iter().map(ErrorKind::label).chain(["blocked"]);
        let mut refusals: BTreeMap<&str, u64> = reasons.map(|reason| (reason, 0)).collect();
        refusals.extend(stats.refusals.iter().map(|(reason, count)| (reason.as_str(), *count)));

        out.one("requests", "Requests applied.", counter(stats.requests))?;
        out.counters("grants", "Claims granted.", "kind", grants)?;
        out.counters("expiries", "What ran out of time.", "kind", expiries)?;
        out.counters("refusals", "Requests that failed.", "reason", refusals)?;
        out.histogram(
            "wait_seconds",
            "Time from queueing to a grant.",
            &stats.wait,
            CLAIM_BUCKETS,
        )?;
        out.histogram("hold_seconds", "Time from a grant to its end.", &stats.hold, CLAIM_BUCKETS)?;
        out.histogram("commit_seconds", "Time to commit an entry.", &stats.commit, LATENCY_BUCKETS)
    }
}

fn counter(value: u64) -> ConstCounter<u64> {
    ConstCounter::new(value)
}

fn gauge(value: u64) -> ConstGauge<u64> {
    ConstGauge::new(value)
}

fn flag(is_set: bool) -> ConstGauge<u64> {
    gauge(is_set.into())
}

struct Writer<'a>(DescriptorEncoder<'a>);

impl Writer<'_> {
    fn one(&mut self, name: &str, help: &str, metric: impl EncodeMetric) -> fmt::Result {
        metric.encode(self.0.encode_descriptor(name, help, None, metric.metric_type())?)
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        metrics: impl Iterator<Item = (impl EncodeLabelValue, impl EncodeMetric)>,
    ) -> fmt::Result {
        let mut metrics = metrics.peekable();
        let Some((_, first)) = metrics.peek() else { return Ok(()) };
        let mut family = self.0.encode_descriptor(name, help, None, first.metric_type())?;
        for (value, metric) in metrics {
            metric.encode(family.encode_family(&[(label, value)])?)?;
        }
        Ok(())
    }

    fn counters<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        counts: impl IntoIterator<Item = (&'a str, u64)>,
    ) -> fmt::Result {
        let metrics = counts.into_iter().map(|(value, count)| (value, counter(count)));
        self.family(name, help, label, metrics)
    }

    fn histogram(
        &mut self,
        name: &str,
        help: &str,
        histogram: &Option<pb::Histogram>,
        shown: RangeInclusive<usize>,
    ) -> fmt::Result {
        let Some(pb::Histogram { counts, sum_us }) = histogram else { return Ok(()) };
        let first = *shown.start();
        let bucket = |power: usize| {
            let from = if power == first { 0 } else { power };
            ((1u64 << power) as f64 / 1e6, counts[from..=power].iter().sum::<u64>())
        };
        let buckets: Vec<_> = shown.map(bucket).collect();
        let (sum, count) = (*sum_us as f64 / 1e6, counts.iter().sum());
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        metric.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }
}
