//! Requests, to and from their proto form.

use std::time::Duration;

use super::field::*;
use super::pb::{self, request::Kind};
use crate::model::limits::RESERVATION_DEFAULT;
use crate::model::{
    Acquire, ClaimRef, Detach, Error, Key, Lock, Locks, Mode, Name, Permits, Request, Result,
    SemaphoreLimits, StockWrite, Target,
};

impl From<Request> for pb::Request {
    fn from(request: Request) -> Self {
        Self { kind: Some(encode(request, String::new())) }
    }
}

fn encode(request: Request, request_id: String) -> Kind {
    match request {
        Request::Acquire(acquire) => Kind::Acquire(acquire.into()),
        Request::GiveUp { claim, unused } => {
            let (claim, handle) = encode_claim_ref(claim);
            Kind::GiveUp(pb::GiveUp { claim, handle, unused, request_id })
        }
        Request::Extend { claim, lease } => {
            let (claim, handle) = encode_claim_ref(claim);
            Kind::Extend(pb::ExtendClaim { claim, handle, lease_ms: millis_up(lease), request_id })
        }
        Request::Downgrade(claim) => Kind::Downgrade(claim),
        Request::Revoke { key, token, force } => {
            Kind::Revoke(pb::RevokeRequest { key: text(key), token, force, request_id })
        }
        Request::SetLimits { key, limits } => {
            let limits = limits.map(|limits| (*limits).into());
            Kind::SetSemaphore(pb::SetSemaphoreRequest { key: text(key), limits, request_id })
        }
        Request::Stock(write) => encode_stock(*write, request_id),
        Request::Once(id, request) => encode(*request, text(id.0)),
        Request::Shed => Kind::Shed(pb::Done {}),
    }
}

fn encode_stock(write: StockWrite, request_id: String) -> Kind {
    let change =
        |items, request_id| pb::ChangeStockRequest { items: encode_all(items), request_id };
    let texts = |ids: Vec<Name>| ids.iter().map(text).collect();
    match write {
        StockWrite::Add(items) => Kind::AddStock(change(items, request_id)),
        StockWrite::Subtract(items) => Kind::SubtractStock(change(items, request_id)),
        StockWrite::Set(items) => Kind::SetStock(change(items, request_id)),
        StockWrite::Remove(keys) => Kind::RemoveStock(pb::RemoveStockRequest {
            keys: keys.iter().map(text).collect(),
            request_id,
        }),
        StockWrite::Reserve { id, items, expires_in } => Kind::Reserve(pb::ReserveRequest {
            id: text(id),
            items: encode_all(items),
            expires_in_ms: Some(millis_up(expires_in)),
        }),
        StockWrite::Confirm(ids) => {
            Kind::Confirm(pb::SettleRequest { ids: texts(ids), request_id })
        }
        StockWrite::Cancel(ids) => Kind::Cancel(pb::SettleRequest { ids: texts(ids), request_id }),
        StockWrite::Extend { ids, expires_in } => {
            Kind::ExtendReservations(pb::ExtendReservationsRequest {
                ids: texts(ids),
                expires_in_ms: millis_up(expires_in),
                request_id,
            })
        }
    }
}

impl TryFrom<pb::Request> for Request {
    type Error = Error;

    fn try_from(request: pb::Request) -> Result<Self> {
        required("request", request.kind)?.try_into()
    }
}

impl TryFrom<Kind> for Request {
    type Error = Error;

    fn try_from(kind: Kind) -> Result<Self> {
        let stock = |write| Self::Stock(Box::new(write));
        let ids = |ids: &[String]| {
            ids.iter().map(|id| Name::new("reservation id", id)).collect::<Result<_>>()
        };
        let (request, id) = match kind {
            Kind::Acquire(claim) => return claim.try_into().map(Self::Acquire),
            Kind::Downgrade(claim) => return Ok(Self::Downgrade(claim)),
            Kind::Shed(_) => return Ok(Self::Shed),
            Kind::GiveUp(r) => (
                Self::GiveUp { claim: decode_claim_ref(r.claim, &r.handle)?, unused: r.unused },
                r.request_id,
            ),
            Kind::Extend(r) => {
                let (claim, lease) =
                    (decode_claim_ref(r.claim, &r.handle)?, Duration::from_millis(r.lease_ms));
                (Self::Extend { claim, lease }, r.request_id)
            }
            Kind::Revoke(r) => (
                Self::Revoke { key: Key::new(r.key)?, token: r.token, force: r.force },
                r.request_id,
            ),
            Kind::SetSemaphore(r) => {
                let limits = decode_optional(r.limits)?.map(Box::new);
                (Self::SetLimits { key: Key::new(r.key)?, limits }, r.request_id)
            }
            Kind::AddStock(r) => (stock(StockWrite::Add(decode_all(r.items)?)), r.request_id),
            Kind::SubtractStock(r) => {
                (stock(StockWrite::Subtract(decode_all(r.items)?)), r.request_id)
            }
            Kind::SetStock(r) => (stock(StockWrite::Set(decode_all(r.items)?)), r.request_id),
            Kind::RemoveStock(r) => (stock(StockWrite::Remove(keys(&r.keys)?)), r.request_id),
            Kind::Reserve(r) => {
                return Ok(stock(StockWrite::Reserve {
                    id: Name::new("reservation id", r.id)?,
                    items: decode_all(r.items)?,
                    expires_in: r.expires_in_ms.map_or(RESERVATION_DEFAULT, Duration::from_millis),
                }));
            }
            Kind::Confirm(r) => (stock(StockWrite::Confirm(ids(&r.ids)?)), r.request_id),
            Kind::Cancel(r) => (stock(StockWrite::Cancel(ids(&r.ids)?)), r.request_id),
            Kind::ExtendReservations(r) => {
                let expires_in = Duration::from_millis(r.expires_in_ms);
                (stock(StockWrite::Extend { ids: ids(&r.ids)?, expires_in }), r.request_id)
            }
        };
        Ok(match request_id(&id)? {
            Some(id) => Self::Once(id, Box::new(request)),
            None => request,
        })
    }
}

impl TryFrom<pb::ExtendRequest> for Kind {
    type Error = Error;

    fn try_from(
        pb::ExtendRequest { handle, lease_ms, request_id }: pb::ExtendRequest,
    ) -> Result<Self> {
        Ok(Self::Extend(pb::ExtendClaim {
            claim: 0,
            handle: handle_bytes(Some(handle.parse()?)),
            lease_ms,
            request_id,
        }))
    }
}

impl TryFrom<pb::ReleaseRequest> for Kind {
    type Error = Error;

    fn try_from(pb::ReleaseRequest { handle, request_id }: pb::ReleaseRequest) -> Result<Self> {
        Ok(Self::GiveUp(pb::GiveUp {
            claim: 0,
            handle: handle_bytes(Some(handle.parse()?)),
            unused: false,
            request_id,
        }))
    }
}

fn encode_claim_ref(claim: ClaimRef) -> (u64, bytes::Bytes) {
    match claim {
        ClaimRef::Own(claim) => (claim, handle_bytes(None)),
        ClaimRef::Detached(handle) => (0, handle_bytes(Some(handle))),
    }
}

fn decode_claim_ref(claim: u64, handle: &[u8]) -> Result<ClaimRef> {
    Ok(optional_handle(handle)?.map_or(ClaimRef::Own(claim), ClaimRef::Detached))
}

impl From<Acquire> for pb::Claim {
    fn from(acquire: Acquire) -> Self {
        let mut terms = pb::AcquireRequest {
            lease_ms: acquire.lease.map(millis_up),
            wait_ms: (!acquire.wait).then_some(0),
            hold_at_least_ms: acquire.hold_at_least.map(millis_up),
            label: optional_text(acquire.label),
            ..Default::default()
        };
        match acquire.target {
            Target::Locks(locks) => {
                for Lock { key, mode } in locks.iter() {
                    match mode {
                        Mode::Exclusive => terms.keys.push(text(key)),
                        Mode::Shared => terms.shared_keys.push(text(key)),
                    }
                }
            }
            Target::Permits(permits) => terms.semaphore = Some(Box::new((*permits).into())),
        }
        let (mut handle, mut origin) = (None, None);
        if let Some(detach) = acquire.detach {
            terms.request_id = optional_text(detach.request_id.map(|id| id.0));
            (handle, origin) =
                (Some(detach.handle), detach.origin.map(|origin| Box::new(origin.into())));
        }
        Self {
            terms: Some(Box::new(terms)),
            under: acquire.under,
            handle: handle_bytes(handle),
            origin,
        }
    }
}

impl TryFrom<pb::Claim> for Acquire {
    type Error = Error;

    fn try_from(claim: pb::Claim) -> Result<Self> {
        let terms = required("claim", claim.terms)?;
        let request_id = request_id(&terms.request_id)?;
        let detach = match optional_handle(&claim.handle)? {
            Some(handle) => {
                let origin = claim.origin.map(|asker| origin(Some(*asker))).transpose()?;
                Some(Box::new(Detach { handle, request_id, origin }))
            }
            None if request_id.is_some() => {
                return Err(Error::invalid("only a detached claim takes a request id"));
            }
            None => None,
        };
        let target = match terms.semaphore {
            None => Target::Locks(decode_locks(&terms.keys, &terms.shared_keys)?),
            Some(permits) if terms.keys.is_empty() && terms.shared_keys.is_empty() => {
                Target::Permits(Box::new((*permits).try_into()?))
            }
            Some(_) => {
                return Err(Error::invalid("a claim is for keys or for a semaphore, not both"));
            }
        };
        Ok(Self {
            target,
            wait: terms.wait_ms != Some(0),
            lease: terms.lease_ms.map(Duration::from_millis),
            hold_at_least: terms.hold_at_least_ms.map(Duration::from_millis),
            label: optional_name("label", &terms.label)?,
            under: claim.under,
            detach,
        })
    }
}

fn decode_locks(exclusive: &[String], shared: &[String]) -> Result<Locks> {
    if let ([key], []) = (exclusive, shared) {
        return Ok(Locks::one(Lock { key: Key::new(key)?, mode: Mode::Exclusive }));
    }
    let mut locks = Vec::with_capacity(exclusive.len() + shared.len());
    for (keys, mode) in [(exclusive, Mode::Exclusive), (shared, Mode::Shared)] {
        for key in keys {
            locks.push(Lock { key: Key::new(key)?, mode });
        }
    }
    Locks::new(locks)
}

impl From<Permits> for pb::Permits {
    fn from(Permits { key, capacity, permits, tenant, quota, id }: Permits) -> Self {
        Self {
            key: text(key),
            capacity,
            permits: Some(permits),
            tenant: optional_text(tenant),
            quota,
            id: optional_text(id),
        }
    }
}

impl TryFrom<pb::Permits> for Permits {
    type Error = Error;

    fn try_from(permits: pb::Permits) -> Result<Self> {
        Ok(Self {
            key: Key::new(permits.key)?,
            capacity: permits.capacity,
            permits: permits.permits.unwrap_or(1),
            tenant: optional_name("tenant", &permits.tenant)?,
            quota: permits.quota,
            id: optional_name("permit id", &permits.id)?,
        })
    }
}

impl From<SemaphoreLimits> for pb::SemaphoreLimits {
    fn from(SemaphoreLimits { capacity, default_quota, quotas }: SemaphoreLimits) -> Self {
        Self {
            capacity: Some(capacity),
            default_quota,
            quotas: quotas.into_iter().map(|(tenant, quota)| (text(tenant), quota)).collect(),
        }
    }
}

impl TryFrom<pb::SemaphoreLimits> for SemaphoreLimits {
    type Error = Error;

    fn try_from(
        pb::SemaphoreLimits { capacity, default_quota, quotas }: pb::SemaphoreLimits,
    ) -> Result<Self> {
        let quotas =
            quotas.into_iter().map(|(tenant, quota)| Ok((Name::new("tenant", tenant)?, quota)));
        Ok(Self {
            capacity: capacity.ok_or_else(|| Error::invalid("the limits have no capacity"))?,
            default_quota,
            quotas: quotas.collect::<Result<_>>()?,
        })
    }
}
