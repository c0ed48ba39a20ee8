//! Claims: what they ask for, and what they hold.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use pyo3::prelude::*;
use tenure::clock::Moment;
use tenure::model::{Acquire, Key, Lock, Locks, Mode, Target};
use tenure::{ClaimBuilder, Error, ErrorKind, Guard, Permit, Result, Token};

use crate::argument::{Count, Seconds, given};
use crate::call::{Call, notify};
use crate::lender::Lender;
use crate::process::inherited;
use crate::value::{Value, raise};

#[pyclass(frozen, module = "tenure._native")]
pub struct Owner(tenure::Owner);

#[pymethods]
impl Owner {
    /// An owner that also re-enters what `parent` holds.
    #[new]
    fn new(parent: Option<&Self>) -> Self {
        Self(
            parent.map_or_else(tenure::Owner::new, |it| it.0.scope_blocking(tenure::Owner::nested)),
        )
    }
}

#[pyclass(frozen, module = "tenure._native")]
pub struct Terms {
    /// None waits for ever.
    wait: Option<Duration>,
    lease: Option<Duration>,
    hold_at_least: Option<Duration>,
    label: Option<String>,
    reports_wait: bool,
}

#[pymethods]
impl Terms {
    #[new]
    fn new(
        wait: Option<Seconds>,
        lease: Option<Seconds>,
        hold_at_least: Option<Seconds>,
        label: Option<String>,
        reports_wait: bool,
    ) -> Self {
        let [wait, lease, hold_at_least] = [wait, lease, hold_at_least].map(|it| Some(it?.0));
        Self { wait, lease, hold_at_least, label, reports_wait }
    }
}

impl Terms {
    fn apply<T>(&self, claim: ClaimBuilder<T>) -> ClaimBuilder<T> {
        let claim = given(claim.wait_forever(), self.wait, ClaimBuilder::wait);
        let claim = given(claim, self.lease, ClaimBuilder::lease);
        let claim = given(claim, self.hold_at_least, ClaimBuilder::hold_at_least);
        let claim = given(claim, self.label.as_ref(), ClaimBuilder::label);
        if self.reports_wait { claim.on_wait(|blocker| notify(blocker.clone())) } else { claim }
    }
}

/// What a claim is for. It is tied to no session, so it also serves after a fork.
#[pyclass(frozen, module = "tenure._native")]
pub struct Request(Wanted);

enum Wanted {
    Locks(Locks),
    Permits {
        key: String,
        capacity: u32,
        permits: u32,
        tenant: Option<(String, Option<u32>)>,
        id: Option<String>,
    },
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn locks(py: Python<'_>, exclusive: Vec<String>, shared: Vec<String>) -> PyResult<Self> {
        let exclusive = exclusive.into_iter().map(|key| (key, Mode::Exclusive));
        let keys = exclusive.chain(shared.into_iter().map(|key| (key, Mode::Shared)));
        let locks: Result<Vec<_>> =
            keys.map(|(key, mode)| Ok(Lock { key: Key::new(key)?, mode })).collect();
        locks.and_then(Locks::new).map(Wanted::Locks).map(Self).map_err(|error| raise(py, error))
    }

    #[staticmethod]
    fn permits(
        py: Python<'_>,
        key: String,
        capacity: Count<u32>,
        permits: Count<u32>,
        tenant: Option<String>,
        quota: Option<Count<u32>>,
        id: Option<String>,
    ) -> PyResult<Self> {
        if quota.is_some() && tenant.is_none() {
            return Err(raise(py, Error::invalid("a quota needs a tenant")));
        }
        let tenant = tenant.map(|tenant| (tenant, quota.map(|quota| quota.0)));
        Ok(Self(Wanted::Permits { key, capacity: capacity.0, permits: permits.0, tenant, id }))
    }
}

impl Request {
    fn builder(
        &self,
        client: &tenure::Client,
        terms: &Terms,
    ) -> Either<ClaimBuilder, ClaimBuilder<Permit>> {
        match &self.0 {
            Wanted::Locks(locks) => {
                Either::Left(terms.apply(client.claim(Acquire::new(Target::Locks(locks.clone())))))
            }
            Wanted::Permits { key, capacity, permits, tenant, id } => {
                let claim = client.semaphore(key, *capacity).permits(*permits);
                let claim =
                    given(claim, tenant.as_ref(), |it, (name, most)| it.tenant(name, *most));
                Either::Right(terms.apply(given(claim, id.as_ref(), ClaimBuilder::<Permit>::id)))
            }
        }
    }

    pub fn acquire(&self, client: &tenure::Client, terms: &Terms, owner: Option<&Owner>) -> Call {
        match self.builder(client, terms) {
            Either::Left(locks) => Call::new(given(locks, owner, |it, owner| it.owner(&owner.0))),
            Either::Right(permits) => Call::new(permits),
        }
    }

    pub fn detach(&self, client: &tenure::Client, terms: &Terms, id: Option<&str>) -> Call {
        let claim = match self.builder(client, terms) {
            Either::Left(locks) => locks.detached(),
            Either::Right(permits) => permits.detached(),
        };
        Call::new(given(claim, id, |claim, id| claim.request_id(id)))
    }
}

/// Held locks or permits.
#[pyclass(frozen, module = "tenure._native")]
pub struct Hold {
    held: Lender<Either<Guard, Permit>>,
    #[pyo3(get)]
    token: Option<Token>,
    /// A permit's id, key, tenant, permits and capacity.
    #[pyo3(get)]
    permit: Option<(String, String, Option<String>, u32, u32)>,
}

/// The same expression, on a guard or a permit.
macro_rules! either {
    ($held:expr, $it:ident => $use:expr) => {
        match $held {
            Either::Left($it) => $use,
            Either::Right($it) => $use,
        }
    };
}

impl From<Guard> for Value {
    fn from(guard: Guard) -> Self {
        let token = Some(guard.token());
        Self::Hold(Box::new(Hold { held: Lender::new(Either::Left(guard)), token, permit: None }))
    }
}

impl From<Permit> for Value {
    fn from(it: Permit) -> Self {
        let (token, tenant) = (it.token(), it.tenant().map(String::from));
        let permit = Some((it.id(), it.key().into(), tenant, it.permits(), it.capacity()));
        Self::Hold(Box::new(Hold { held: Lender::new(Either::Right(it)), token, permit }))
    }
}

fn released() -> Result<Value> {
    Err(Error::new(ErrorKind::NotHeld, "the claim has been released"))
}

fn of_parent(kind: ErrorKind) -> Error {
    inherited(kind, "this claim")
}

fn refused(kind: ErrorKind) -> Call {
    Call::new(ready(Err::<(), _>(of_parent(kind))))
}

fn seconds(moment: Moment) -> f64 {
    Duration::from_micros(moment.as_micros()).as_secs_f64()
}

impl Hold {
    fn of_guard<R>(&self, look: impl FnOnce(&Guard) -> Option<R>) -> Option<R> {
        self.held.look(|held| if let Either::Left(guard) = held { look(guard) } else { None })?
    }

    fn call<F, R>(&self, work: impl FnOnce(Arc<Either<Guard, Permit>>) -> F) -> Call
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Into<Value>,
    {
        self.held.lend(released, work).unwrap_or_else(|| refused(ErrorKind::NotHeld))
    }
}

#[pymethods]
impl Hold {
    fn token_of(&self, key: &str) -> Option<Token> {
        self.of_guard(|guard| guard.token_of(key))
    }

    fn mode_of(&self, key: &str) -> Option<String> {
        self.of_guard(|guard| Some(guard.mode_of(key)?.to_string()))
    }

    fn is_held(&self) -> bool {
        self.held.look(|held| either!(held, it => it.is_held())).unwrap_or(false)
    }

    fn deadline(&self) -> f64 {
        seconds(self.held.look(|held| either!(held, it => it.deadline())).unwrap_or_default())
    }

    fn time_left(&self) -> f64 {
        self.held.look(|held| either!(held, it => it.time_left())).unwrap_or_default().as_secs_f64()
    }

    /// Why it is lost, if it is. One that was released is not.
    fn loss(&self) -> Value {
        if self.held.is_inherited() {
            return of_parent(ErrorKind::Lost).into();
        }
        self.held.look(|held| either!(held, it => it.lost().now_or_never())).flatten().into()
    }

    fn lost(&self) -> Call {
        let lost = self.held.lend(
            || Ok(Value::None),
            |held| async move { Ok(either!(&*held, it => it.lost().await)) },
        );
        lost.unwrap_or_else(|| Call::new(ready(Ok(of_parent(ErrorKind::Lost)))))
    }

    fn deadline_after(&self, known: f64) -> Call {
        let known = Moment::from_micros((known * 1e6).round() as u64);
        self.call(|held| async move {
            either!(&*held, it => {
                match select(Box::pin(it.lost()), Box::pin(it.deadline_after(known))).await {
                    Either::Left((loss, _)) => Err(loss),
                    Either::Right((deadline, _)) => Ok(seconds(deadline)),
                }
            })
        })
    }

    fn extend(&self, lease: Seconds) -> Call {
        self.call(|held| async move { either!(&*held, it => it.extend(lease.0).await) })
    }

    fn downgrade(&self) -> Call {
        self.call(|held| async move {
            match &*held {
                Either::Left(guard) => guard.downgrade().await,
                Either::Right(_) => Err(Error::invalid("a permit cannot be downgraded")),
            }
        })
    }

    /// Stops holding now. The release is sent when the call is first polled, or dropped.
    fn release(&self) -> Call {
        match self.held.take() {
            Some(held) => Call::new(async move { either!(held, it => it.release().await) }),
            None if self.held.is_inherited() => refused(ErrorKind::NotHeld),
            None => Call::new(ready(released())),
        }
    }

    /// Releases without waiting, if there is anything to release.
    fn abandon(&self) {
        self.held.take();
    }
}

/// A held claim that no session keeps. It ends with its lease, or when any process that has its
/// handle releases it.
#[pyclass(frozen, module = "tenure")]
pub struct Detached(pub tenure::Detached);

#[pymethods]
impl Detached {
    /// The secret that `Client.extend` and `Client.release` take.
    #[getter]
    fn handle(&self) -> String {
        self.0.handle().to_string()
    }

    /// The fencing number.
    #[getter]
    fn token(&self) -> Token {
        self.0.token()
    }

    /// The capacity that a claim on a semaphore was judged by.
    #[getter]
    fn capacity(&self) -> Option<u32> {
        self.0.capacity()
    }

    /// The seconds that are sure to be left of the lease. It knows of no later call.
    fn lease_left(&self) -> f64 {
        self.0.lease_left().as_secs_f64()
    }

    fn __repr__(&self) -> String {
        format!("<Detached token={}>", self.0.token())
    }
}
