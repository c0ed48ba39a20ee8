//! Keeps a foreign web page from using a visitor's browser to reach a node.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};

use super::denied;
use crate::model::Result;

fn authority(request: &Request) -> Option<&str> {
    let in_header = || request.headers().get(HOST)?.to_str().ok();
    request.uri().authority().map(Authority::as_str).or_else(in_header)
}

/// Refuses what another site has made a browser send, but for following a link.
pub(super) fn check_site(request: &Request) -> Result<()> {
    let header = |name: &str| request.headers().get(name).map(|it| it.to_str().unwrap_or_default());
    let is_own_origin = header(ORIGIN.as_str()).is_none_or(|origin| {
        let pair = origin.split_once("://").zip(authority(request));
        pair.is_some_and(|((_, theirs), ours)| theirs.eq_ignore_ascii_case(ours))
    });
    let is_own_site = matches!(header("sec-fetch-site"), None | Some("none" | "same-origin"));
    if is_own_origin && (is_own_site || header("sec-fetch-dest") == Some("document")) {
        return Ok(());
    }
    Err(denied("a node serves no other site's pages"))
}

/// Refuses a host name that someone else may have pointed at this machine: its pages would count as
/// the node's own.
pub(super) fn check_host(request: &Request, own_names: &[String]) -> Result<()> {
    // Every browser sends one.
    let Some(authority) = authority(request) else { return Ok(()) };
    let is_own = authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok()
            || host.eq_ignore_ascii_case("localhost")
            || own_names.iter().any(|name| name.eq_ignore_ascii_case(host))
    });
    if is_own {
        return Ok(());
    }
    Err(denied("an unsecured node answers only as localhost, or at its own address"))
}

/// Tells a browser to give a page to no other site, in a frame or as a script.
pub(super) fn seal(headers: &mut HeaderMap) {
    headers.insert(X_FRAME_OPTIONS, HeaderValue::from_static("DENY"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
}
