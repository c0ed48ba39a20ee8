//! Sending less to a cluster that turns requests away.
//!
//! A refusal takes its turn in the log like any request, so a flood of them would crowd out the work
//! that could be done. Refusing in the client costs the cluster nothing.

use std::time::Duration;

use crate::clock::Moment;
use crate::model::limits::REQUESTS_UNACKED_MAX;

/// However overloaded the cluster is, a client with fewer unanswered requests lets it judge.
const ALLOWED_MIN: usize = 256;
/// It takes this many answers to allow one more request.
const ANSWERS_PER_STEP: usize = 32;
/// The brake comes off this long after the last refusal.
const HOLD: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Brake {
    allowed: usize,
    answers: usize,
    pulled_at: Moment,
    until: Moment,
}

impl Brake {
    /// Whether to refuse new work while so many requests are unanswered.
    pub fn holds(&self, now: Moment, unanswered: usize) -> bool {
        now < self.until && unanswered >= self.allowed + self.answers / ANSWERS_PER_STEP
    }

    pub fn count_answer(&mut self) {
        self.answers = self.answers.saturating_add(1);
    }

    /// Takes note that a request was turned away.
    pub fn pull(&mut self, sent_at: Moment, now: Moment, unanswered: usize) {
        // Those that were on their way at the last pull say nothing about its effect.
        if sent_at > self.pulled_at || now >= self.until {
            self.allowed = (unanswered.min(REQUESTS_UNACKED_MAX) / 2).max(ALLOWED_MIN);
            (self.answers, self.pulled_at) = (0, now);
        }
        self.until = now + HOLD;
    }
}
