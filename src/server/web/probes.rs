//! `/healthz` and `/readyz`.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;

use crate::service::{Leader, Service};

/// How long a node is given to apply what was committed before it was asked. Under load it is
/// always a little behind. Kubernetes gives a probe one second.
const CATCH_UP: Duration = Duration::from_millis(500);
const CATCH_UP_CHECK: Duration = Duration::from_millis(2);

/// That this is answered shows that the node's thread runs. Nothing else may count: a restart
/// cures neither a lost quorum nor a full disk.
pub(super) async fn health() -> &'static str {
    "alive\n"
}

pub(super) async fn readiness(State(service): State<Service>) -> (StatusCode, String) {
    match obstacle(&service).await {
        None => (StatusCode::OK, "ready\n".into()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
    }
}

/// Why the cluster cannot count on this node, if it cannot. A rolling restart stops the next node
/// once this one is ready, so being able to pass calls on to a leader is not enough.
pub(super) async fn obstacle(service: &Service) -> Option<&'static str> {
    // The leader first: what is committed is then at least what that leader has said.
    let is_led = !matches!(*service.leader().borrow(), Leader::Unknown);
    let Some(standing) = service.standing() else {
        return Some("it is stopping, or has stepped aside as its disk is full");
    };
    if !is_led && service.view().cluster.is_empty() {
        return Some("it is in no cluster yet");
    }
    if !is_led {
        return Some("it knows no leader");
    }
    if !standing.votes {
        return Some("it does not vote yet");
    }
    let caught_up = async {
        while service.standing().is_none_or(|now| now.applied < standing.committed) {
            tokio::time::sleep(CATCH_UP_CHECK).await;
        }
    };
    tokio::time::timeout(CATCH_UP, caught_up).await.err().map(|_| "it is catching up")
}
