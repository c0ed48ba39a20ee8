//! The log of admin actions and refusals, under the target `tenure::audit`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Caller;
use crate::model::{Error, Result};

const TARGET: &str = "tenure::audit";
/// Anyone can cause a refusal, and must not be able to fill a disk with them.
const REFUSALS_PER_MINUTE_MAX: u32 = 60;

/// An admin action that has been logged, and has yet to end.
pub(crate) struct Action {
    caller: Caller,
    what: String,
}

impl Action {
    /// Logs it before it can take effect: its caller may not stay to hear how it ends.
    pub(super) fn begin(caller: &Caller, what: String) -> Self {
        let (identity, from) = (caller.name(), caller.address());
        tracing::info!(target: TARGET, identity, %from, action = what, "admin action asked for");
        Self { caller: caller.clone(), what }
    }

    pub fn end<T>(self, outcome: &Result<T>) {
        let (identity, from, action) = (self.caller.name(), self.caller.address(), self.what);
        match outcome {
            Ok(_) => tracing::info!(target: TARGET, identity, %from, action, "admin action done"),
            Err(error) => {
                tracing::info!(target: TARGET, identity, %from, action, %error, "admin action failed");
            }
        }
    }
}

/// A known caller asked for what it may not have.
pub(super) fn refused(caller: &Caller, error: &Error) {
    static TURNS: Turns = Turns::new();
    if let Some(unlogged) = TURNS.take() {
        let (identity, from) = (caller.name(), caller.address());
        tracing::warn!(target: TARGET, identity, %from, %error, unlogged, "refused a request");
    }
}

/// A caller was not let in.
pub(super) fn turned_away(from: SocketAddr, error: &Error) {
    static TURNS: Turns = Turns::new();
    if let Some(unlogged) = TURNS.take() {
        tracing::warn!(target: TARGET, %from, %error, unlogged, "refused a caller");
    }
}

/// Rations one kind of refusal: when the minute began, its lines, and those left out since the last.
struct Turns(Mutex<(Option<Instant>, u32, u64)>);

impl Turns {
    const fn new() -> Self {
        Self(Mutex::new((None, 0, 0)))
    }

    /// None if this one is too many to log. Else how many were since the last line, if any.
    fn take(&self) -> Option<Option<u64>> {
        let (since, logged, unlogged) = &mut *self.0.lock();
        if since.is_none_or(|since| since.elapsed() >= Duration::from_secs(60)) {
            (*since, *logged) = (Some(Instant::now()), 0);
        }
        if *logged == REFUSALS_PER_MINUTE_MAX {
            *unlogged += 1;
            return None;
        }
        *logged += 1;
        Some(Some(std::mem::take(unlogged)).filter(|count| *count > 0))
    }
}
