//! `/api/*`: the JSON behind the page.
//!
//! Keys come from this node's own copy, so they need no quorum and cost the leader nothing.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query as Parameters, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::probes;
use super::search::{Found, Search, show};
use crate::model::limits::{KEY_BYTES_MAX, PAGE_KEYS_MAX, check_count};
use crate::model::{Answer, Error, ErrorKind, Freshness, Key, Kind, Query, json as view};
use crate::server::Caller;
use crate::service::Service;
use crate::wire::{Link, pb};

/// The most searches that a node runs at one time. They share its one thread with the locks.
const SEARCHES_MAX: usize = 4;
const PAGE_KEYS_DEFAULT: usize = 50;
/// How long the leader is given for its figures, before this node's own are shown.
const STATS_PATIENCE: Duration = Duration::from_secs(2);

/// Turns to search.
#[derive(Clone)]
pub(super) struct Searches(Arc<Semaphore>);

impl Default for Searches {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(SEARCHES_MAX)))
    }
}

type Reply = Result<Json<Value>, Refusal>;

pub(super) async fn cluster(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
) -> Reply {
    let link = caller.link(service.link());
    let (status, stats, unready) = tokio::join!(
        link.status(),
        timeout(STATS_PATIENCE, link.stats()),
        probes::obstacle(&service),
    );
    let stats = match stats {
        Ok(Ok(stats)) => stats,
        _ => service.stats().await,
    };
    let contended = stats.contended.iter().filter(|it| caller.may_see(&it.key)).map(
        |it| json!({ "key": it.key, "kind": Kind::try_from(it.kind).ok(), "waiters": it.waiters }),
    );
    let counts = |histogram: &Option<pb::Histogram>| json!(histogram.as_ref().map(|it| &it.counts));
    Ok(Json(json!({
        "node": service.view().node,
        "version": env!("CARGO_PKG_VERSION"),
        "unready": unready,
        "status": status?,
        "stats": {
            "node": stats.node,
            "run": format!("{:016x}", stats.run),
            "sessions": stats.sessions,
            "holders": stats.holders,
            "waiters": stats.waiters,
            "oldest_hold_ms": stats.oldest_hold_ms,
            "contended": contended.collect::<Value>(),
            "requests": stats.requests,
            "grants": stats.lock_grants + stats.permit_grants,
            "refusals": stats.refusals.values().sum::<u64>(),
            "wait": counts(&stats.wait),
            "commit": counts(&stats.commit),
        },
    })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    kind: Kind,
    #[serde(default)]
    prefix: String,
    #[serde(default)]
    find: String,
    #[serde(default)]
    waiting: bool,
    after: Option<String>,
    limit: Option<usize>,
}

pub(super) async fn keys(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Extension(Searches(searches)): Extension<Searches>,
    parameters: Result<Parameters<Listing>, QueryRejection>,
) -> Reply {
    let Listing { kind, prefix, find, waiting, after, limit } = parameters?.0;
    let limit = limit.unwrap_or(PAGE_KEYS_DEFAULT);
    check_count("keys for a page", limit, 1..=PAGE_KEYS_MAX)?;
    check_count("bytes of prefix", prefix.len(), 0..=KEY_BYTES_MAX)?;
    check_count("bytes to find", find.len(), 0..=KEY_BYTES_MAX)?;
    let after = after.map(Key::new).transpose()?;
    let search = Search { kind, prefix, text: find.trim().to_lowercase(), needs_waiters: waiting };
    let _turn = search.sifts().then(|| searches.try_acquire()).transpose().map_err(|_| {
        Error::new(ErrorKind::Overloaded, format!("{SEARCHES_MAX} other searches are running"))
    })?;
    let Found { keys, examined, next } = search.run(&service, &caller, after, limit).await?;
    let keys: Value = keys.iter().map(view::key).collect();
    Ok(Json(json!({ "keys": keys, "examined": examined, "next": next })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct One {
    key: String,
}

pub(super) async fn key(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    parameters: Result<Parameters<One>, QueryRejection>,
) -> Reply {
    let key = Key::new(parameters?.0.key)?;
    let kinds: Value = show(&service, &caller, key.clone()).await?.iter().map(view::key).collect();
    let by_tenant = Query::Semaphore { key, tenant: None };
    let answer = caller.link(service.link()).query(by_tenant, Freshness::Stale).await?;
    let Answer::Semaphore(info) = answer else { unreachable!("a query has one kind of answer") };
    Ok(Json(json!({ "kinds": kinds, "semaphore": view::semaphore(&info) })))
}

/// An error, as the command line's JSON has it.
pub(super) struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self(Error::invalid(rejection.body_text()))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let error = json!({ "kind": self.0.label(), "message": self.0.to_string() });
        (status, Json(json!({ "error": error }))).into_response()
    }
}
