//! Figures for operators: counts of what is applied, and a survey of what stands. No rule reads them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::claim::Claim;
use super::records::Frozen;
use crate::model::limits::CONTENDED_KEYS_MAX;
use crate::model::{Happened, Histogram, Key, Kind, Reply, Result};

/// Counts of what has been applied.
#[derive(Debug, Default)]
pub struct Meter {
    pub(crate) requests: u64,
    pub(crate) lock_grants: u64,
    pub(crate) permit_grants: u64,
    pub(crate) claim_expiries: u64,
    pub(crate) session_expiries: u64,
    pub(crate) reservation_expiries: u64,
    pub(crate) refusals: BTreeMap<&'static str, u64>,
    pub(crate) wait: Histogram,
    pub(crate) hold: Histogram,
}

impl Meter {
    pub(super) fn answered(&mut self, answer: Option<&Result<Reply>>) {
        self.requests += 1;
        let refusal = match answer {
            Some(Err(error)) => error.label(),
            Some(Ok(Reply::Blocked(_))) => "blocked",
            _ => return,
        };
        *self.refusals.entry(refusal).or_default() += 1;
    }

    /// Call this while `claim` still waits.
    pub(super) fn granted(&mut self, claim: &Claim, now_us: u64) {
        self.wait.record(now_us.saturating_sub(claim.since_us));
        match claim.permits() {
            Some(_) => self.permit_grants += 1,
            None => self.lock_grants += 1,
        }
    }

    pub(super) fn ended(&mut self, claim: &Claim, what: Happened, now_us: u64) {
        self.claim_expiries += u64::from(what == Happened::Expired);
        if claim.holds() {
            self.hold.record(now_us.saturating_sub(claim.since_us));
        }
    }
}

/// What a look at every claim finds.
#[derive(Clone, Default)]
pub(crate) struct Survey {
    pub holders: u64,
    pub waiters: u64,
    pub oldest_hold: Duration,
    /// The keys with the most waiters, most first.
    pub contended: Vec<(Key, Kind, u64)>,
}

impl Frozen {
    /// This reads every claim, so that no request has to keep an index for it.
    pub(crate) fn survey(&self) -> Survey {
        let (mut survey, mut waiters) = (Survey::default(), HashMap::new());
        for claim in self.claims.values() {
            if claim.holds() {
                survey.holders += 1;
                survey.oldest_hold = survey.oldest_hold.max(self.clock.since(claim.since_us));
            } else {
                survey.waiters += 1;
                claim.keys().for_each(|key| *waiters.entry(key).or_insert(0) += 1);
            }
        }
        let mut ranked: Vec<_> =
            waiters.into_iter().map(|(key, count)| (Reverse(count), key)).collect();
        ranked.sort_unstable();
        survey.contended = (ranked.into_iter().take(CONTENDED_KEYS_MAX))
            .map(|(Reverse(count), (key, kind))| (key.clone(), kind, count))
            .collect();
        survey
    }
}
