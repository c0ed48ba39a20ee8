//! One request's caller, and what it may ask for.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::audit::{self, Action};
use super::{Credential, Identity, Role, denied};
use crate::model::{
    Acquire, ClaimRef, Error, Name, Request, RequestId, Result, SessionId, StockWrite, Target,
};

/// An identity, as one credential gives it.
#[derive(Clone)]
pub(super) struct Login {
    pub identity: Arc<Identity>,
    /// Cancelled when the credential no longer gives these rights.
    pub withdrawn: CancellationToken,
}

impl Login {
    pub fn new(identity: Arc<Identity>) -> Self {
        Self { identity, withdrawn: CancellationToken::new() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// It has proved an identity.
    Named,
    /// The node is unsecured.
    Anonymous,
    /// Another node took the call, and has checked and logged it.
    Forwarded,
}

/// Who made a request. The gate puts it in the request's extensions.
#[derive(Clone)]
pub(crate) struct Caller {
    login: Login,
    pub(super) standing: Standing,
    address: SocketAddr,
}

impl Caller {
    pub(super) fn new(login: Login, standing: Standing, address: SocketAddr) -> Self {
        Self { login, standing, address }
    }

    pub fn name(&self) -> &str {
        &self.identity().name
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn is_forwarded(&self) -> bool {
        self.standing == Standing::Forwarded
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.login.identity
    }

    /// Whether `key` is under its prefixes.
    pub fn may_see(&self, key: &str) -> bool {
        let prefixes = &self.identity().prefixes;
        prefixes.is_empty() || prefixes.iter().any(|prefix| key.starts_with(prefix.as_str()))
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.login.withdrawn.is_cancelled()
    }

    /// Resolves, to the error that ends its calls, once its credential is removed or changed.
    pub fn withdrawn(&self) -> impl Future<Output = Error> + Send + use<> {
        let withdrawn = self.login.withdrawn.clone();
        async move {
            withdrawn.cancelled().await;
            Error::unavailable("the caller's identity was changed or removed; call again")
        }
    }

    /// Refuses a request that it may not make, and ties any other to it. An admin action is logged.
    pub fn admit(&self, request: &mut Request) -> Result<Option<Action>> {
        use Request::*;
        match request {
            Acquire(acquire) => self.admit_acquire(acquire)?,
            // Its own session has only what it was allowed.
            GiveUp { claim: ClaimRef::Own(_), .. }
            | Extend { claim: ClaimRef::Own(_), .. }
            | Downgrade(_)
            | Shed => {}
            // A handle is a secret of its own, and is there to be handed on.
            GiveUp { .. } | Extend { .. } => self.require(Role::Client, "change a claim")?,
            Stock(write) => {
                if self.admit_stock(write)? {
                    // Two ids may have become one.
                    request.validate()?;
                }
            }
            Revoke { key, token, force } => {
                let token = token.map(|token| format!(" with token {token}")).unwrap_or_default();
                let force = if *force { " by force" } else { "" };
                return self.admit_admin(Some(key), format!("revoke {key:?}{token}{force}"));
            }
            SetLimits { key, limits } => {
                let what = match limits {
                    Some(limits) => format!(
                        "set the limits of {key:?} to capacity {}, default quota {}, quotas {:?}",
                        limits.capacity,
                        limits.default_quota.map_or("none".into(), |quota| quota.to_string()),
                        limits.quotas,
                    ),
                    None => format!("remove the limits of {key:?}"),
                };
                return self.admit_admin(Some(key), what);
            }
            Once(id, request) => {
                self.bind_request_id(id);
                return self.admit(request);
            }
        }
        Ok(None)
    }

    pub fn admit_acquire(&self, acquire: &mut Acquire) -> Result<()> {
        self.require(Role::Client, "take locks or permits")?;
        match &mut acquire.target {
            Target::Locks(locks) => {
                locks.iter().try_for_each(|lock| self.require_key(&lock.key))?
            }
            Target::Permits(permits) => {
                self.require_key(&permits.key)?;
                self.bind_tenant(&mut permits.tenant)?;
            }
        }
        if let Some(id) = acquire.detach.as_mut().and_then(|detach| detach.request_id.as_mut()) {
            self.bind_request_id(id);
        }
        Ok(())
    }

    /// Says whether it has changed an id.
    fn admit_stock(&self, write: &mut StockWrite) -> Result<bool> {
        use StockWrite::*;
        self.require(Role::Client, "change stock")?;
        if let Add(items) | Subtract(items) | Set(items) | Reserve { items, .. } = write {
            items.iter().try_for_each(|item| self.require_key(&item.key))?;
        }
        match write {
            Add(_) | Subtract(_) | Set(_) => Ok(false),
            Remove(keys) => keys.iter().try_for_each(|key| self.require_key(key)).map(|()| false),
            Reserve { id, .. } => self.bind_reservation_id(id),
            Confirm(ids) | Cancel(ids) | Extend { ids, .. } => {
                ids.iter_mut().try_fold(false, |any, id| Ok(self.bind_reservation_id(id)? || any))
            }
        }
    }

    /// Admits the doing of `what` to `key`, or else to the whole cluster.
    pub(super) fn admit_admin(&self, key: Option<&str>, what: String) -> Result<Option<Action>> {
        self.require(Role::Admin, &what)?;
        match key {
            Some(key) => self.require_key(key)?,
            None if self.identity().prefixes.is_empty() => {}
            None => return Err(self.refuse(format_args!("may not {what}: it has prefixes"))),
        }
        Ok((!self.is_forwarded()).then(|| Action::begin(self, what)))
    }

    fn require(&self, least: Role, what: &str) -> Result<()> {
        match self.identity().role {
            role if role >= least => Ok(()),
            role => Err(self.refuse(format_args!(
                "may not {what}: that takes the role {least}, and it has {role}"
            ))),
        }
    }

    pub(super) fn require_key(&self, key: &str) -> Result<()> {
        if self.may_see(key) { Ok(()) } else { Err(self.refuse_key(key)) }
    }

    pub(super) fn refuse_key(&self, key: &str) -> Error {
        let prefixes = &self.identity().prefixes;
        self.refuse(format_args!("may not use {key:?}: its keys start with one of {prefixes:?}"))
    }

    pub(super) fn refuse(&self, what: fmt::Arguments<'_>) -> Error {
        let error = denied(format!("the identity {:?} {what}", self.name()));
        audit::refused(self, &error);
        error
    }

    /// Fills in its tenant, and refuses another.
    pub(super) fn bind_tenant(&self, tenant: &mut Option<Name>) -> Result<()> {
        let Some(own) = &self.identity().tenant else { return Ok(()) };
        match tenant.get_or_insert_with(|| own.clone()) {
            named if named == own => Ok(()),
            named => Err(self.refuse(format_args!("is of the tenant {own:?}, not {named:?}"))),
        }
    }

    /// Puts an id under its prefixes, and says whether that changed it. A reservation is settled by
    /// its id alone, and ids are easy to guess.
    pub(super) fn bind_reservation_id(&self, id: &mut Name) -> Result<bool> {
        if self.may_see(id) {
            return Ok(false);
        }
        let first = &self.identity().prefixes[0];
        *id = Name::new("id", format!("{first}{id}"))
            .map_err(|error| error.context(format_args!("with the prefix {first:?}")))?;
        Ok(true)
    }

    /// Gives each identity its own request ids: a replay is told the first request's handle.
    fn bind_request_id(&self, id: &mut RequestId) {
        if self.standing == Standing::Named {
            let bound = format!("{:032x}", u128::from_be_bytes(self.digest(id.0.as_bytes())));
            id.0 = Name::new("id", bound).expect("hexadecimal digits make a valid name");
        }
    }

    /// The session that `ticket` stands for when this caller shows it. Callers are given tickets in
    /// place of ids, and another identity can find none that leads to the same session.
    pub(super) fn session_of(&self, ticket: SessionId) -> SessionId {
        SessionId(self.digest(&ticket.0))
    }

    fn digest(&self, bytes: &[u8]) -> [u8; 16] {
        let hash = Credential::hash(&[self.name().as_bytes(), b"\0", bytes].concat());
        *hash.first_chunk().expect("SHA-256 has 32 bytes")
    }
}
