//! How keys, claims and errors look, in tables and in JSON, for every command that shows them.

use serde_json::{Value, json};
use tenure::Error;
use tenure::model::{ClaimInfo, KeyInfo, Obstacle, StockLevel, Usage, roughly};

use super::output::{cell, millis, table};

/// An error, with what stood in the way.
pub fn error_json(error: &Error) -> Value {
    let mut json = json!({
        "kind": error.label(),
        "message": error.to_string(),
        "retryable": error.is_retryable(),
    });
    if let Some(blocker) = error.blocker() {
        let rival = blocker.rival.as_ref().map(|rival| {
            json!({
                "token": rival.token,
                "holds": rival.holds,
                "host": rival.origin.host,
                "pid": rival.origin.pid,
                "label": rival.label,
                "age_ms": millis(rival.age),
            })
        });
        json["blocker"] = json!({ "key": blocker.key, "waiting": blocker.waiting, "rival": rival });
        if let Obstacle::Capacity { used, limit } | Obstacle::Quota { used, limit } =
            blocker.obstacle
        {
            json["blocker"]["used"] = used.into();
            json["blocker"]["limit"] = limit.into();
        }
    }
    if let Some(shortage) = error.shortage() {
        json["shortage"] = json!(shortage.level);
        json["shortage"]["wanted"] = shortage.wanted.into();
    }
    json
}

/// What a claim asks for: "exclusive", "2 permits for acme".
pub fn wants(claim: &ClaimInfo) -> String {
    let what = match claim.permits {
        Some(1) => "1 permit".into(),
        Some(permits) => format!("{permits} permits"),
        None => cell(claim.mode),
    };
    match &claim.tenant {
        Some(tenant) => format!("{what} for {tenant}"),
        None => what,
    }
}

/// A stock item's counts.
pub fn counts(level: &StockLevel) -> String {
    format!("{} available, {} reserved", level.available, level.reserved)
}

fn notes(claim: &ClaimInfo) -> String {
    let marks = [
        (claim.detached, "detached"),
        (claim.revoked, "revoked"),
        (claim.lingering, "minimum hold"),
    ];
    let marks = marks.into_iter().filter(|(set, _)| *set).map(|(_, mark)| mark.to_owned());
    let id = claim.id.iter().map(|id| format!("id {id}"));
    let end = claim.ends_in.map(|left| format!("ends in {}", roughly(left)));
    marks.chain(id).chain(end).collect::<Vec<_>>().join(", ")
}

/// Keys, with a row for each claim, and one for the counts of a semaphore or a stock item.
pub fn keys_table(keys: &[KeyInfo]) -> String {
    let mut rows = Vec::new();
    for info in keys {
        let mut row = |state: &str, claim: Option<&ClaimInfo>, notes: String| {
            rows.push([
                info.key.to_string(),
                info.kind.to_string(),
                state.to_owned(),
                cell(claim.map(wants)),
                cell(claim.map(|claim| claim.token)),
                cell(claim.map(|claim| &claim.origin.host)),
                cell(claim.map(|claim| claim.origin.pid).filter(|pid| *pid != 0)),
                cell(claim.and_then(|claim| claim.label.as_ref())),
                cell(claim.map(|claim| roughly(claim.age))),
                notes,
            ]);
        };
        if let Some(level) = &info.level {
            row("", None, counts(level));
        }
        if let Some(Usage { limit: Some((capacity, _)), used, .. }) = info.usage {
            row("", None, format!("{used} of {capacity} permits in use"));
        }
        for (state, claims, count) in [
            ("holds", &info.holders, info.holder_count),
            ("waits", &info.waiters, info.waiter_count),
        ] {
            for claim in claims {
                row(state, Some(claim), notes(claim));
            }
            if count > claims.len() as u64 {
                row(state, None, format!("and {} more", count - claims.len() as u64));
            }
        }
    }
    table(["KEY", "KIND", "STATE", "CLAIM", "TOKEN", "HOST", "PID", "LABEL", "FOR", "NOTES"], rows)
}
