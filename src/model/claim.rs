//! What a claim asks for, and on which terms.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::limits::{self, check_count, check_duration};
use super::{Error, Handle, Key, Name, RequestId, RequestNo, Result};

/// A claim's id within its session: the number of the request that made it.
pub type ClaimId = RequestNo;

/// A fencing number. Of two conflicting lock claims, the later grant has the larger.
pub type Token = u64;

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Alone.
    Exclusive,
    /// Together with other shared claims.
    Shared,
}

impl Mode {
    /// Whether claims in these modes on one key exclude each other.
    pub fn conflicts_with(self, other: Self) -> bool {
        self == Self::Exclusive || other == Self::Exclusive
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Exclusive { "exclusive" } else { "shared" })
    }
}

/// One key of a lock claim.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lock {
    /// The key.
    pub key: Key,
    /// How it is to be held.
    pub mode: Mode,
}

/// The keys of a lock claim: at least one, in key order, each once.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Locks(SmallVec<[Lock; 1]>);

impl Locks {
    pub(crate) fn one(lock: Lock) -> Self {
        Self(SmallVec::from_buf([lock]))
    }

    /// Sorts `locks`. A key named twice counts once, as exclusive if either is.
    pub fn new(locks: impl IntoIterator<Item = Lock>) -> Result<Self> {
        let mut locks: SmallVec<[Lock; 1]> = locks.into_iter().collect();
        // Exclusive sorts before shared, so it is the one that stays.
        locks.sort_unstable();
        locks.dedup_by(|later, earlier| later.key == earlier.key);
        check_count("keys", locks.len(), 1..=limits::BATCH_KEYS_MAX)?;
        Ok(Self(locks))
    }
}

impl Deref for Locks {
    type Target = [Lock];

    fn deref(&self) -> &[Lock] {
        &self.0
    }
}

/// A claim on a semaphore.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Permits {
    /// The semaphore.
    pub key: Key,
    /// Its capacity, as this caller knows it.
    pub capacity: u32,
    /// How many permits are wanted.
    pub permits: u32,
    /// Whose quota they count against.
    pub tenant: Option<Name>,
    /// That tenant's quota, as this caller knows it.
    pub quota: Option<u32>,
    /// The caller's name for the claim. No two live claims on one semaphore share one.
    pub id: Option<Name>,
}

impl Permits {
    fn validate(&self) -> Result<()> {
        let Self { key, capacity, .. } = self;
        let fault = match self.quota {
            _ if *capacity == 0 => "the capacity is 0; it must be at least 1".into(),
            _ if self.permits == 0 => "0 permits were asked for; it must be at least 1".into(),
            Some(_) if self.tenant.is_none() => "a quota needs a tenant".into(),
            Some(0) => "the quota is 0; it must be at least 1".into(),
            Some(quota) if quota > *capacity => {
                format!("the quota of {quota} is above the capacity of {capacity}")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(fault).context(format_args!("semaphore {key:?}")))
    }
}

/// What a claim is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    /// A set of locks.
    Locks(Locks),
    /// Permits of one semaphore.
    Permits(Box<Permits>),
}

impl Target {
    /// Its locks: none if it is for permits.
    pub fn locks(&self) -> &[Lock] {
        match self {
            Self::Locks(locks) => locks,
            Self::Permits(_) => &[],
        }
    }

    /// Its permits, unless it is for locks.
    pub fn permits(&self) -> Option<&Permits> {
        match self {
            Self::Locks(_) => None,
            Self::Permits(permits) => Some(permits),
        }
    }
}

/// The process behind a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    /// Its host's name.
    pub host: Name,
    /// Its process id, or 0 if that is not known.
    pub pid: u32,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            0 => write!(f, "{}", self.host),
            pid => write!(f, "{} (pid {pid})", self.host),
        }
    }
}

/// Makes a claim outlive its session once it is granted and, if it had to wait, extended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Detach {
    /// The secret that will extend and release it.
    pub handle: Handle,
    /// Makes a retry safe, from any session: the replay takes the first claim over.
    pub request_id: Option<RequestId>,
    /// Who asked, if not the session's process: a node acquires for its unary callers.
    pub origin: Option<Arc<Origin>>,
}

/// A request for a claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Acquire {
    /// What it is for.
    pub target: Target,
    /// Whether it joins the queue if it cannot hold at once. The client keeps any limit on the wait.
    pub wait: bool,
    /// A time limit, counted from the grant.
    pub lease: Option<Duration>,
    /// How long after the grant it keeps its keys, even if it is released or its session ends.
    pub hold_at_least: Option<Duration>,
    /// Shown to whoever inspects the key or waits behind it.
    pub label: Option<Name>,
    /// The session's claims that cannot be released until this one is granted.
    pub under: Vec<ClaimId>,
    /// Present if it detaches at the grant.
    pub detach: Option<Box<Detach>>,
}

impl Acquire {
    /// A plain waiting claim on `target`.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            wait: true,
            lease: None,
            hold_at_least: None,
            label: None,
            under: Vec::new(),
            detach: None,
        }
    }

    /// Refuses terms that are out of range or contradict each other.
    pub fn validate(&self) -> Result<()> {
        if let Target::Permits(permits) = &self.target {
            permits.validate()?;
        }
        check_count("enclosing claims", self.under.len(), 0..=limits::NESTING_MAX)?;
        match self.lease {
            Some(lease) => check_duration("lease", lease, &limits::LEASE)?,
            None if self.detach.is_some() => {
                return Err(Error::invalid(
                    "a detached claim needs a lease, or nothing would ever end it",
                ));
            }
            None => {}
        }
        if let Some(hold) = self.hold_at_least {
            check_duration("minimum hold", hold, &limits::LEASE)?;
            if let Some(lease) = self.lease.filter(|lease| *lease < hold) {
                let [hold, lease] = [hold, lease].map(humantime::format_duration);
                return Err(Error::invalid(format!(
                    "the minimum hold of {hold} is longer than the lease of {lease}"
                )));
            }
        }
        Ok(())
    }
}
