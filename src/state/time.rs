//! Log time, the tokens and serial numbers that are drawn as it passes, and the deadlines in it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::slab::Slot;
use crate::model::{Leadership, Reading, Token};

/// The largest token: the last integer that a JSON number holds exactly.
pub(super) const TOKEN_MAX: Token = (1 << 53) - 1;

/// A wall clock past this (the year 2219) is ignored, which always leaves 2^50 tokens to count.
pub(super) const WALL_US_MAX: u64 = TOKEN_MAX - (1 << 50);

/// `duration` in microseconds, rounded up so that no deadline comes early.
pub(super) fn micros(duration: Duration) -> u64 {
    let fraction = duration.subsec_nanos().div_ceil(1000);
    duration.as_secs().saturating_mul(1_000_000).saturating_add(fraction.into())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Clock {
    pub now_us: u64,
    /// The leadership and run that the last reading came from.
    source: Option<(Leadership, u64)>,
    monotonic_us: u64,
    wall_us: u64,
    pub last_token: Token,
    pub last_serial: u64,
    /// The longest that a claim has been allowed to outlive its session.
    pub longest_term_us: u64,
    /// After a restore, when the first claim may be made.
    pub closed_until_us: u64,
}

impl Clock {
    pub fn advance(&mut self, leadership: Leadership, reading: Reading) {
        let source = Some((leadership, reading.run));
        if self.source == source {
            self.now_us = self.after(reading.monotonic_us.saturating_sub(self.monotonic_us));
            // A reading that went backwards must not let the same span count twice.
            self.monotonic_us = self.monotonic_us.max(reading.monotonic_us);
        } else {
            self.source = source;
            self.monotonic_us = reading.monotonic_us;
        }
        self.wall_us = if reading.wall_us <= WALL_US_MAX { reading.wall_us } else { 0 };
    }

    /// The token that the next claim will get, if any is left.
    pub fn next_token(&self) -> Option<Token> {
        Some((self.last_token + 1).max(self.wall_us)).filter(|token| *token <= TOKEN_MAX)
    }

    /// A number that orders equal deadlines the same way on every replica.
    pub fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn note_term(&mut self, span_us: Option<u64>) {
        self.longest_term_us = self.longest_term_us.max(span_us.unwrap_or(0));
    }

    pub fn after(&self, span_us: u64) -> u64 {
        self.now_us.saturating_add(span_us)
    }

    pub fn until(&self, at_us: u64) -> Duration {
        Duration::from_micros(at_us.saturating_sub(self.now_us))
    }

    pub fn since(&self, at_us: u64) -> Duration {
        Duration::from_micros(self.now_us.saturating_sub(at_us))
    }
}

/// What a deadline belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Due {
    Session,
    Claim,
    Reservation,
    RequestId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Timer {
    pub at_us: u64,
    pub due: Due,
    /// A claim's token, or anything else's serial number.
    pub serial: u64,
}

/// Deadlines in the order that they fall due, each with its record's slot.
pub(super) type Timers = BTreeMap<Timer, Slot>;
