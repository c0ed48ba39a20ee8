//! Making a saved state the start of a new cluster, which may have forgotten some of its grants.

use std::time::Duration;

use super::time::{WALL_US_MAX, micros};
use super::{Output, State};
use crate::model::limits::TTL;
use crate::model::{Error, Result, Token};

impl State {
    /// How long a guard that this state knows nothing of may go on holding: the longest ttl there
    /// can be, or the longest lease or minimum hold that has ever outlived a session here.
    pub fn forgotten_guards_last(&self) -> Duration {
        let longest = Duration::from_micros(self.clock.longest_term_us).max(*TTL.end());
        // Clocks' rates may differ by 1%.
        Duration::from_secs(longest.as_secs() + longest.as_secs().div_ceil(100) + 1)
    }

    /// Ends every session, refuses claims for `pause`, and keeps new tokens above `token_floor`.
    pub fn start_anew(&mut self, pause: Duration, token_floor: Token) -> Result<()> {
        if token_floor > WALL_US_MAX {
            return Err(Error::invalid(format!(
                "the token floor is {token_floor}; it must be at most {WALL_US_MAX}"
            )));
        }
        self.clock.last_token = self.clock.last_token.max(token_floor);
        self.clock.closed_until_us = self.clock.after(micros(pause));
        self.doom_sessions();
        self.expire(usize::MAX, &mut Output::default());
        Ok(())
    }

    /// Refuses to grant, extend or sell while a forgotten guard may hold, and stock is recounted.
    pub(super) fn check_open(&self) -> Result<()> {
        if self.clock.closed_until_us <= self.clock.now_us {
            return Ok(());
        }
        let left_s = (self.clock.closed_until_us - self.clock.now_us).div_ceil(1_000_000);
        Err(Error::unavailable(format!(
            "the cluster was restored, and grants nothing for another {}, until its old guards have expired",
            humantime::format_duration(Duration::from_secs(left_s))
        )))
    }
}
