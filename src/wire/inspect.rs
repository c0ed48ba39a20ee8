//! Queries, their answers, changes and status, to and from their proto form.

use std::time::Duration;

use super::field::*;
use super::pb;
use crate::model::limits::{BATCH_KEYS_MAX, PAGE_KEYS_MAX, check_count};
use crate::model::{
    Change, ClaimInfo, Error, Freshness, Happened, Histogram, Key, KeyInfo, Kind, Member, Mode,
    Name, Query, Result, SemaphoreInfo, SetBy, Status, Usage,
};

mirror_enum!("key's kind", Kind, pb::Kind, [Lock, Semaphore, Stock]);
mirror_enum!(
    "change",
    Happened,
    pb::change::What,
    [
        Queued, Granted, Downgraded, Revoked, Released, Cancelled, Expired, Reserved, Confirmed,
        Updated, Removed
    ]
);

/// Decodes each call's request into the question that it asks.
macro_rules! questions {
    ($($proto:ident as $r:ident => $query:expr, $stale:expr;)*) => {$(
        impl TryFrom<pb::$proto> for (Query, Freshness) {
            type Error = Error;

            fn try_from($r: pb::$proto) -> Result<Self> {
                Ok(($query, if $stale { Freshness::Stale } else { Freshness::Current }))
            }
        }
    )*};
}

questions! {
    CheckRequest as r => Query::Check { key: Key::new(r.key)?, token: r.token }, false;
    ShowRequest as r => Query::Show(Key::new(r.key)?), r.stale;
    GetReservationRequest as r => Query::Reservation(Name::new("reservation id", r.id)?), r.stale;
    GetSemaphoreRequest as r => Query::Semaphore { key: Key::new(r.key)?, tenant: optional_name("tenant", &r.tenant)? }, r.stale;
    GetStockRequest as r => {
        check_count("items", r.keys.len(), 1..=BATCH_KEYS_MAX)?;
        Query::Stock(keys(&r.keys)?)
    }, r.stale;
    ListRequest as r => {
        check_count("keys for a page", r.limit as usize, 0..=PAGE_KEYS_MAX)?;
        // Without a kind, go on after every kind of that key.
        let kind = Kind::try_from(r.after_kind).unwrap_or(Kind::Stock);
        let after = if r.after_key.is_empty() { None } else { Some((Key::new(r.after_key)?, kind)) };
        Query::List { prefix: r.prefix, after, limit: if r.limit == 0 { PAGE_KEYS_MAX } else { r.limit as usize } }
    }, r.stale;
}

impl From<KeyInfo> for pb::KeyInfo {
    fn from(info: KeyInfo) -> Self {
        Self {
            key: text(info.key),
            kind: info.kind.into(),
            holders: encode_all(info.holders),
            waiters: encode_all(info.waiters),
            holder_count: info.holder_count,
            waiter_count: info.waiter_count,
            usage: info.usage.map(Into::into),
            level: info.level.map(Into::into),
        }
    }
}

impl TryFrom<pb::KeyInfo> for KeyInfo {
    type Error = Error;

    fn try_from(info: pb::KeyInfo) -> Result<Self> {
        Ok(Self {
            key: Key::new(info.key)?,
            kind: info.kind.try_into()?,
            holders: decode_all(info.holders)?,
            waiters: decode_all(info.waiters)?,
            holder_count: info.holder_count,
            waiter_count: info.waiter_count,
            usage: info.usage.map(Into::into),
            level: decode_optional(info.level)?,
        })
    }
}

impl From<ClaimInfo> for pb::ClaimInfo {
    fn from(claim: ClaimInfo) -> Self {
        Self {
            token: claim.token,
            shared: claim.mode.map(|mode| mode == Mode::Shared),
            permits: claim.permits,
            tenant: optional_text(claim.tenant),
            id: optional_text(claim.id),
            label: optional_text(claim.label),
            origin: Some(claim.origin.into()),
            age_ms: millis_down(claim.age),
            ends_in_ms: claim.ends_in.map(millis_down),
            detached: claim.detached,
            revoked: claim.revoked,
            lingering: claim.lingering,
        }
    }
}

impl TryFrom<pb::ClaimInfo> for ClaimInfo {
    type Error = Error;

    fn try_from(claim: pb::ClaimInfo) -> Result<Self> {
        Ok(Self {
            token: claim.token,
            mode: claim.shared.map(|shared| if shared { Mode::Shared } else { Mode::Exclusive }),
            permits: claim.permits,
            tenant: optional_name("tenant", &claim.tenant)?,
            id: optional_name("permit id", &claim.id)?,
            label: optional_name("label", &claim.label)?,
            origin: origin(claim.origin)?,
            age: Duration::from_millis(claim.age_ms),
            ends_in: claim.ends_in_ms.map(Duration::from_millis),
            detached: claim.detached,
            revoked: claim.revoked,
            lingering: claim.lingering,
        })
    }
}

impl From<Usage> for pb::Usage {
    fn from(usage: Usage) -> Self {
        Self {
            limit: usage.limit.map(|(limit, _)| limit),
            set_by_operator: matches!(usage.limit, Some((_, SetBy::Operator))),
            used: usage.used,
            free: usage.free(),
            waiting: usage.waiting,
        }
    }
}

impl From<pb::Usage> for Usage {
    fn from(usage: pb::Usage) -> Self {
        let set_by = if usage.set_by_operator { SetBy::Operator } else { SetBy::Callers };
        Self {
            limit: usage.limit.map(|limit| (limit, set_by)),
            used: usage.used,
            waiting: usage.waiting,
        }
    }
}

impl From<SemaphoreInfo> for pb::Semaphore {
    fn from(info: SemaphoreInfo) -> Self {
        Self {
            key: text(info.key),
            usage: Some(info.usage.into()),
            tenants: info
                .tenants
                .into_iter()
                .map(|(tenant, usage)| (text(tenant), usage.into()))
                .collect(),
            more_tenants: info.more_tenants,
            limits: info.limits.map(Into::into),
        }
    }
}

impl TryFrom<pb::Semaphore> for SemaphoreInfo {
    type Error = Error;

    fn try_from(info: pb::Semaphore) -> Result<Self> {
        let tenants = info
            .tenants
            .into_iter()
            .map(|(tenant, usage)| Ok((Name::new("tenant", tenant)?, usage.into())));
        Ok(Self {
            key: Key::new(info.key)?,
            usage: required("usage", info.usage)?.into(),
            tenants: tenants.collect::<Result<_>>()?,
            more_tenants: info.more_tenants,
            limits: decode_optional(info.limits)?,
        })
    }
}

impl From<Change> for pb::Change {
    fn from(change: Change) -> Self {
        Self {
            key: text(change.key),
            kind: change.kind.into(),
            what: change.what.into(),
            claim: change.claim.map(Into::into),
            reservation: optional_text(change.reservation),
            level: change.level.map(Into::into),
        }
    }
}

impl TryFrom<pb::Change> for Change {
    type Error = Error;

    fn try_from(change: pb::Change) -> Result<Self> {
        Ok(Self {
            key: Key::new(change.key)?,
            kind: change.kind.try_into()?,
            what: change.what.try_into()?,
            claim: decode_optional(change.claim)?,
            reservation: optional_name("reservation id", &change.reservation)?,
            level: decode_optional(change.level)?,
        })
    }
}

impl From<&Histogram> for pb::Histogram {
    fn from(Histogram { counts, sum_us }: &Histogram) -> Self {
        Self { counts: counts.to_vec(), sum_us: *sum_us }
    }
}

/// Status and its members have the same fields on both sides.
macro_rules! mirror_status {
    ($($status:path => $to_status:path, $member:path => $to_member:path;)*) => {$(
        impl From<$status> for $to_status {
            fn from(status: $status) -> Self {
                let $status { cluster, node, leader, term, quorum, members, sessions, claims } = status;
                Self { cluster, node, leader, term, quorum, members: encode_all(members), sessions, claims }
            }
        }

        impl From<$member> for $to_member {
            fn from(member: $member) -> Self {
                let $member { id, address, voter, reachable, lag } = member;
                Self { id, address, voter, reachable, lag }
            }
        }
    )*};
}

mirror_status! {
    Status => pb::StatusResponse, Member => pb::Member;
    pb::StatusResponse => Status, pb::Member => Member;
}
