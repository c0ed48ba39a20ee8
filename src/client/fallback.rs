//! What semaphores do while the provider is unavailable.
//!
//! A degraded permit is an ordinary one on `local://`, so it queues, expires and is released by the
//! same rules.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Client, ClientBuilder, Inner};
use crate::clock::Moment;
use crate::model::{Error, Permits, Result};

const REPORT_GAP: Duration = Duration::from_secs(10);

pub(super) type OnFallback = Box<dyn Fn(&Error) + Send + Sync>;

/// What a claim on a semaphore does when the provider is unavailable. It never applies when the
/// provider says no, nor to locks, stock or detached claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Fails as `Unavailable`, without using up its wait.
    Closed,
    /// Admits everyone.
    Open,
    /// Admits this process's share: `max(1, capacity / replicas)`, with quotas scaled alike.
    Local {
        /// How many processes share the semaphore.
        replicas: u32,
    },
}

pub(super) struct Standby {
    fallback: Fallback,
    /// None if the fallback is closed.
    local: Option<Client>,
    on_fallback: Option<OnFallback>,
    next_report_us: AtomicU64,
}

/// A URL and a prefix. Clients with the same ones mean the same semaphores.
type Namespace = (String, String);

/// The local client for `namespace`: a share is the process's, however many clients it has.
fn shared_by_process(namespace: Namespace, local: ClientBuilder) -> Result<Client> {
    static LOCALS: Mutex<BTreeMap<(u32, Namespace), Weak<Inner>>> = Mutex::new(BTreeMap::new());
    // A forked child inherits its parent's clients, but not the thread that drives them.
    let namespace = (std::process::id(), namespace);
    let mut locals = LOCALS.lock();
    locals.retain(|_, local| local.strong_count() > 0);
    if let Some(inner) = locals.get(&namespace).and_then(Weak::upgrade) {
        return Ok(Client(inner));
    }
    let client = local.build()?;
    locals.insert(namespace, Arc::downgrade(&client.0));
    Ok(client)
}

impl Standby {
    pub fn new(
        fallback: Fallback,
        local: ClientBuilder,
        namespace: Option<Namespace>,
        on_fallback: Option<OnFallback>,
    ) -> Result<Self> {
        let local = match fallback {
            Fallback::Local { replicas: 0 } => {
                return Err(Error::invalid("the fallback has 0 replicas; it needs at least 1"));
            }
            Fallback::Closed => None,
            _ => Some(match namespace {
                Some(namespace) => shared_by_process(namespace, local)?,
                None => local.build()?,
            }),
        };
        Ok(Self { fallback, local, on_fallback, next_report_us: AtomicU64::new(0) })
    }

    /// Scales `permits` to what this process may admit, and returns the client to claim them from.
    pub fn take_over(&self, permits: &mut Permits, cause: &Error, now: Moment) -> Option<&Client> {
        let next = |due: u64| (due <= now.as_micros()).then(|| (now + REPORT_GAP).as_micros());
        if self.next_report_us.try_update(Relaxed, Relaxed, next).is_ok() {
            tracing::warn!(%cause, fallback = ?self.fallback, "semaphores are falling back");
            self.on_fallback.iter().for_each(|report| report(cause));
        }
        match self.fallback {
            Fallback::Closed => {}
            Fallback::Open => (permits.capacity, permits.quota) = (u32::MAX, None),
            Fallback::Local { replicas } => {
                let share = |limit: u32| (limit / replicas).max(1);
                permits.quota = permits.quota.map(share);
                permits.capacity = share(permits.capacity);
            }
        }
        self.local.as_ref()
    }
}

impl Client {
    /// Whether the provider has been found unavailable, and has not answered since.
    pub(super) fn is_down(&self) -> bool {
        self.shared().is_down.load(Relaxed) && !self.shared().closing.is_cancelled()
    }
}
