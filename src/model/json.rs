//! Keys and claims as JSON, the same from the command line and on the web page.

use std::time::Duration;

use serde_json::{Value, json};

use super::{ClaimInfo, KeyInfo, SemaphoreInfo, Usage};

/// A duration as JSON's `_ms` fields have it.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A claim.
pub fn claim(claim: &ClaimInfo) -> Value {
    json!({
        "token": claim.token,
        "mode": claim.mode,
        "permits": claim.permits,
        "tenant": claim.tenant,
        "id": claim.id,
        "label": claim.label,
        "host": claim.origin.host,
        "pid": claim.origin.pid,
        "age_ms": millis(claim.age),
        "ends_in_ms": claim.ends_in.map(millis),
        "detached": claim.detached,
        "revoked": claim.revoked,
        "lingering": claim.lingering,
    })
}

/// The use of a semaphore or of a tenant's share, whose limit is called `limit_name`.
pub fn usage(usage: &Usage, limit_name: &str) -> Value {
    json!({
        limit_name: usage.limit.map(|(limit, _)| limit),
        "set_by": usage.limit.map(|(_, set_by)| set_by),
        "used": usage.used,
        "free": usage.free(),
        "waiting": usage.waiting,
    })
}

/// A key, with its holders and waiters.
pub fn key(info: &KeyInfo) -> Value {
    json!({
        "key": info.key,
        "kind": info.kind,
        "holders": info.holders.iter().map(claim).collect::<Value>(),
        "waiters": info.waiters.iter().map(claim).collect::<Value>(),
        "holder_count": info.holder_count,
        "waiter_count": info.waiter_count,
        "usage": info.usage.as_ref().map(|usage| self::usage(usage, "capacity")),
        "level": info.level,
    })
}

/// A semaphore's use, overall and by tenant.
pub fn semaphore(info: &SemaphoreInfo) -> Value {
    let tenants = info.tenants.iter().map(|(tenant, usage)| {
        let mut json = self::usage(usage, "quota");
        json["tenant"] = json!(tenant);
        json
    });
    let mut json = usage(&info.usage, "capacity");
    json["key"] = json!(info.key);
    json["tenants"] = tenants.collect();
    json["more_tenants"] = info.more_tenants.into();
    json["limits"] = json!(info.limits);
    json
}
