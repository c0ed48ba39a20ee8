//! Every stated limit, in one place. `docs/limits.md` lists them for users.
//!
//! The state machine applies some of these, so replicas must agree on them: none is a setting.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Error, Result};

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The longest key, in bytes.
pub const KEY_BYTES_MAX: usize = 1024;
/// The longest label, tenant, host name or id, in bytes.
pub const NAME_BYTES_MAX: usize = 256;
/// The most keys in one claim, and the most items or ids in one stock batch.
pub const BATCH_KEYS_MAX: usize = 1000;
/// The most claims that one claim may be nested under.
pub const NESTING_MAX: usize = 256;
/// The most waiters on one lock or semaphore.
pub const WAITERS_PER_KEY_MAX: usize = 250_000;
/// The most waiters of one tenant on one semaphore.
pub const WAITERS_PER_TENANT_MAX: usize = 20_000;
/// The most claims on one key of Redis without scripts, where every change rewrites them all.
pub const SCRIPT_FREE_CLAIMS_MAX: usize = 2000;
/// The most claims on one lock in etcd or ZooKeeper, which read its whole queue for each newcomer.
pub const STORE_CLAIMS_PER_LOCK_MAX: usize = 10_000;
/// The most claims on one semaphore in etcd or ZooKeeper, where clients read them all at each change.
pub const STORE_CLAIMS_PER_SEMAPHORE_MAX: usize = 2000;
/// The most per-tenant quotas that an operator may set on one semaphore.
pub const QUOTAS_MAX: usize = 4000;
/// The most semaphores that an operator may set limits on.
pub const LIMITED_SEMAPHORES_MAX: usize = 1_000_000;
/// The most sessions in a cluster.
pub const SESSIONS_MAX: usize = 250_000;
/// The most places in queues, held or waiting, in a cluster. A claim takes one per key.
pub const PLACES_MAX: usize = 10_000_000;
/// The most stock items in a cluster.
pub const STOCK_ITEMS_MAX: usize = 10_000_000;
/// The most request ids, and the most reservations, that a cluster remembers.
pub const REMEMBERED_MAX: usize = 10_000_000;
/// How long a request id or a reservation's outcome is remembered once it is settled.
pub const RETENTION: Duration = Duration::from_secs(60 * 60);
/// The largest stock count. It fits a JSON number.
pub const QUANTITY_MAX: u64 = (1 << 53) - 1;
/// The most requests of one session that may be sent ahead of its acknowledgement.
pub const REQUESTS_UNACKED_MAX: usize = 8192;
/// The most calls that one client holds back while the provider catches up.
pub const CLIENT_BACKLOG_MAX: usize = 250_000;
/// The largest message that a node accepts from a client, in bytes.
pub const MESSAGE_BYTES_MAX: usize = 4 << 20;
/// The most nodes in a cluster.
pub const MEMBERS_MAX: usize = 9;
/// The largest checkpoint that a node accepts from its leader, and the largest backup.
pub const CHECKPOINT_BYTES_MAX: u64 = 64 << 30;
/// The most backups that a leader sends at one time, each from a copy in memory.
pub const BACKUPS_MAX: usize = 2;
/// The most keys that are named as the most contended.
pub const CONTENDED_KEYS_MAX: usize = 100;
/// The most watches that one node serves.
pub const WATCHES_MAX: usize = 10_000;
/// The most changes that a watch may fall behind before it is ended.
pub const WATCH_BACKLOG_MAX: usize = 65_536;
/// The largest configuration file, in bytes.
pub const CONFIG_BYTES_MAX: usize = 1 << 20;
/// The most events that a listener may fall behind before it misses some.
pub const LISTENER_BACKLOG_MAX: usize = 16_384;
/// The most keys in one page of a listing.
pub const PAGE_KEYS_MAX: usize = 1000;
/// The most holders, and the most waiters, that `show` names for one key. All are counted.
pub const SHOWN_CLAIMS_MAX: usize = 1000;
/// The most holders, and the most waiters, that a listing names for one key. All are counted.
pub const LISTED_CLAIMS_MAX: usize = 5;
/// The most tenants that a semaphore query names. Any other can be asked for by name.
pub const SHOWN_TENANTS_MAX: usize = 10_000;

/// A session's ttl unless its client says otherwise.
pub const TTL_DEFAULT: Duration = Duration::from_secs(10);
/// How long an acquire waits unless its caller says otherwise.
pub const WAIT_DEFAULT: Duration = Duration::from_secs(3);
/// How long a reservation lasts unless its caller says otherwise.
pub const RESERVATION_DEFAULT: Duration = MINUTE.saturating_mul(15);

/// The ttls that a session may have.
pub const TTL: RangeInclusive<Duration> = Duration::from_millis(500)..=MINUTE.saturating_mul(5);
/// The lengths that a lease, a minimum hold or a reservation may have.
pub const LEASE: RangeInclusive<Duration> = Duration::from_millis(1)..=DAY.saturating_mul(366);
/// The limits that a wait may have, short of waiting for ever.
pub const WAIT: RangeInclusive<Duration> = Duration::ZERO..=DAY.saturating_mul(366);

/// Reads a duration with its units, from at most 64 bytes with at most 11 digits to a number.
///
/// That keeps the sum below `u64::MAX` seconds, where `humantime` can panic.
pub(crate) fn read_duration(text: &str) -> Option<Duration> {
    let is_short = |number: &str| number.bytes().filter(u8::is_ascii_digit).count() <= 11;
    let is_bounded = text.len() <= 64 && text.split(char::is_alphabetic).all(is_short);
    is_bounded.then(|| humantime::parse_duration(text).ok())?
}

/// Refuses a duration outside `range`, calling it `what`.
pub fn check_duration(what: &str, value: Duration, range: &RangeInclusive<Duration>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let days = range.end().as_secs() / DAY.as_secs();
    let [value, least, most] =
        [value, *range.start(), *range.end()].map(humantime::format_duration);
    let most = if days > 0 { format!("{days} days") } else { most.to_string() };
    Err(Error::invalid(format!("the {what} is {value}; it must be between {least} and {most}")))
}

/// Refuses a number of `what` outside `range`.
pub fn check_count(what: &str, count: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&count) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid(format!("{count} {what} were given; it takes {least} to {most}")))
}
