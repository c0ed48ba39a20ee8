//! What a node serves over plain HTTP: metrics, probes and the web page.

use axum::Router;

use crate::service::Service;

/// The pages. Each request has been admitted before it gets here.
pub(super) fn routes(_service: &Service) -> Router {
    Router::new()
}
