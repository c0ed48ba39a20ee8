//! What a node serves over plain HTTP: metrics, probes and the web page.

mod api;
mod metrics;
mod probes;
mod search;

use axum::http::HeaderValue;
use axum::http::header::{self, HeaderName};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};

use crate::service::Service;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page's files by path, with their types.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/assets/page.css", "text/css; charset=utf-8", include_str!("assets/page.css")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/assets/chart.js", SCRIPT, include_str!("assets/chart.js")),
    ("/assets/claims.js", SCRIPT, include_str!("assets/claims.js")),
    ("/assets/cluster.js", SCRIPT, include_str!("assets/cluster.js")),
    ("/assets/detail.js", SCRIPT, include_str!("assets/detail.js")),
    ("/assets/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/assets/format.js", SCRIPT, include_str!("assets/format.js")),
    ("/assets/keys.js", SCRIPT, include_str!("assets/keys.js")),
    ("/assets/live.js", SCRIPT, include_str!("assets/live.js")),
    ("/assets/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/assets/place.js", SCRIPT, include_str!("assets/place.js")),
];

/// The page shows text that any client can choose. Under this policy a browser runs only the
/// page's own files, and refuses to make markup of a string at all.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The pages. Each request has been admitted before it gets here.
pub(super) fn routes(service: &Service) -> Router {
    let files = FILES.iter().fold(Router::new(), |router, &(path, kind, body)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind)], body)))
    });
    files
        .route("/api/cluster", get(api::cluster))
        .route("/api/keys", get(api::keys).layer(Extension(api::Searches::default())))
        .route("/api/key", get(api::key))
        .route("/metrics", get(metrics::scrape))
        .route("/healthz", get(probes::health))
        .route("/readyz", get(probes::readiness))
        .route_layer(map_response(confine))
        .with_state(service.clone())
}

async fn confine(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
