//! Re-entry: who holds what in this process, and which keys a nested claim still lacks.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::{fmt, iter};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::task;

use super::Guard;
use super::claim::Claim;
use crate::model::limits::{NESTING_MAX, check_count};
use crate::model::{Error, ErrorKind, Locks, Mode, Result};

tokio::task_local! {
    static CURRENT: Scope;
}

struct Scope {
    owner: Owner,
    /// The tokio task that it runs in, if any. A body can drive a `LocalSet` or a whole runtime on its
    /// thread, and their tasks must not pass for the owner.
    only_in: Option<task::Id>,
}

/// Whoever may re-enter a lock: never a thread or a task, unless it is given one of these.
///
/// The body of [`run`](super::ClaimBuilder::run) has an owner. A task spawned from it has none, and
/// would wait for the lock like anyone else:
///
/// ```
/// # #[tokio::main] async fn main() -> tenure::Result<()> {
/// # let client = tenure::Client::connect("local://").await?;
/// let owner = tenure::Owner::new();
/// let outer = client.lock("report").owner(&owner).await?;
/// let inner = tokio::spawn(owner.scope(async move { client.lock("report").await }));
/// assert_eq!(inner.await.unwrap()?.token(), outer.token());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Owner(Arc<Holdings>);

#[derive(Default)]
struct Holdings {
    /// The owner of the enclosing scope, whose locks this one re-enters too.
    parent: Option<Owner>,
    claims: Mutex<SmallVec<[Arc<Claim>; 1]>>,
}

impl Owner {
    /// An owner that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The owner of the scope that is running, if there is one.
    pub fn current() -> Option<Self> {
        let is_ours = |scope: &Scope| scope.only_in == task::try_id();
        CURRENT.try_with(|scope| is_ours(scope).then(|| scope.owner.clone())).ok().flatten()
    }

    /// Runs `work` with this as the owner of every lock that it claims.
    pub fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let owner = self.clone();
        async move {
            let mut work = pin!(work);
            poll_fn(move |context| owner.scope_blocking(|| work.as_mut().poll(context))).await
        }
    }

    /// As [`scope`](Self::scope), for plain code.
    pub fn scope_blocking<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(Scope { owner: self.clone(), only_in: task::try_id() }, work)
    }

    /// An owner for a new scope inside the running one. Two such scopes exclude each other.
    pub fn nested() -> Self {
        Self(Arc::new(Holdings { parent: Self::current(), claims: Mutex::default() }))
    }

    pub(super) fn add(&self, claim: &Arc<Claim>) {
        self.0.claims.lock().push(claim.clone());
    }

    fn claims_of(&self, client_no: u64) -> Vec<Arc<Claim>> {
        let mut held = Vec::new();
        for owner in iter::successors(Some(self), |owner| owner.0.parent.as_ref()) {
            let mut claims = owner.0.claims.lock();
            claims.retain(|claim| claim.is_in_use());
            held.extend(claims.iter().filter(|claim| claim.client_no == client_no).cloned());
        }
        held
    }

    /// Rests `guard` on what this owner holds of `locks`, and returns those that it lacks.
    pub(super) fn enter(&self, guard: &mut Guard, locks: &Locks) -> Result<Option<Locks>> {
        let under = self.claims_of(guard.client.0.number);
        if under.is_empty() {
            return Ok(Some(locks.clone()));
        }
        let mut lacking = Vec::new();
        for lock in locks.iter() {
            let has_key = |claim: &&Arc<Claim>| claim.mode_of(&lock.key).is_some();
            if !guard.claims.iter().any(|claim| has_key(&claim)) {
                guard.claims.extend(under.iter().filter(has_key).find(|c| c.enter()).cloned());
            }
            // Read after entering, when the claim can no longer be downgraded.
            match guard.claims.iter().find_map(|claim| claim.mode_of(&lock.key)) {
                None => lacking.push(lock.clone()),
                Some(Mode::Shared) if lock.mode == Mode::Exclusive => {
                    let message = format!(
                        "its owner holds {:?} shared, so an exclusive claim would wait for itself; \
                         take it exclusively first, and downgrade",
                        lock.key
                    );
                    return Err(Error::new(ErrorKind::Deadlock, message));
                }
                Some(_) => {}
            }
        }
        guard.nest(locks.clone(), under);
        guard.verify(ErrorKind::Lost)?;
        if lacking.is_empty() {
            return Ok(None);
        }
        check_count("enclosing claims", guard.under().len(), 0..=NESTING_MAX)?;
        Locks::new(lacking).map(Some)
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
