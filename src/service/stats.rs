//! A node's figures, gathered from its state, its proposer and its log.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Service;
use crate::model::Histogram;
use crate::state::Survey;
use crate::wire::{millis_down, pb};

/// However many ask, the claims are surveyed no more often than this.
const SURVEY_LIFE: Duration = Duration::from_secs(1);
/// Up to this many claims, a survey costs less than the thread to take it on.
const SURVEY_IN_PLACE_MAX: u64 = 2000;

/// What the proposer counts.
#[derive(Default)]
pub(super) struct Record {
    pub run: u64,
    pub leader_changes: u64,
    pub commit: Histogram,
}

pub(super) type LastSurvey = Arc<Mutex<Option<(Instant, Survey)>>>;

impl Service {
    /// This node's own figures.
    pub async fn stats(&self) -> pb::StatsResponse {
        let Survey { holders, waiters, oldest_hold, contended } = self.survey().await;
        let contended = contended.into_iter().map(|(key, kind, waiters)| pb::Contended {
            key: key.to_string(),
            kind: kind.into(),
            waiters,
        });
        let (node, sync) = (self.log.status().node, self.log.sync_times());
        let mut core = self.machine.lock();
        let super::machine::Core { state, meter, record, .. } = &mut *core;
        let meter = meter.get_or_insert_default();
        pb::StatsResponse {
            node,
            run: record.run,
            sessions: state.session_count(),
            holders,
            waiters,
            oldest_hold_ms: millis_down(oldest_hold),
            contended: contended.collect(),
            requests: meter.requests,
            lock_grants: meter.lock_grants,
            permit_grants: meter.permit_grants,
            claim_expiries: meter.claim_expiries,
            session_expiries: meter.session_expiries,
            reservation_expiries: meter.reservation_expiries,
            refusals: meter.refusals.iter().map(|(kind, n)| (kind.to_string(), *n)).collect(),
            wait: Some((&meter.wait).into()),
            hold: Some((&meter.hold).into()),
            commit: Some((&record.commit).into()),
            sync: Some((&sync).into()),
            leader_changes: record.leader_changes,
        }
    }

    async fn survey(&self) -> Survey {
        let mut last = self.last_survey.lock().await;
        let state = {
            let state = &self.machine.lock().state;
            match &*last {
                _ if state.claim_count() <= SURVEY_IN_PLACE_MAX => return state.freeze().survey(),
                Some((at, survey)) if at.elapsed() < SURVEY_LIFE => return survey.clone(),
                _ => state.freeze(),
            }
        };
        // It fails only if the runtime is shutting down, and the caller with it.
        let survey = tokio::task::spawn_blocking(move || state.survey()).await.unwrap_or_default();
        *last = Some((Instant::now(), survey.clone()));
        survey
    }
}
