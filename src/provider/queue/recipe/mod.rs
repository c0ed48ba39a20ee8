//! The recipe: how claims queue, hold and end on a store of ordered entries.
//!
//! A claim makes one entry for each key, all in one write, whose number is its token. A lock claim
//! holds once no earlier entry conflicts with it. A semaphore's grant is recorded with a
//! compare-and-set. Each claim is a task of its own, so only those that share a key wait for each
//! other.

mod batches;
mod claim;
mod crowds;
mod detached;
mod dispatch;
mod entry;
mod holding;
mod inspect;
mod listing;
mod locks;
mod operator;
mod permits;
mod seats;
mod session;
mod turns;
mod watch;

pub(super) use self::dispatch::start;
pub(super) use self::inspect::View;
pub(super) use self::listing::Listings;
