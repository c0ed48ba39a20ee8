//! Protocol versions. Every call and every answer says in a header which its sender speaks.

use std::ops::RangeInclusive;

use tonic::codegen::http::{HeaderMap, HeaderName, HeaderValue};

use crate::model::{Error, ErrorKind, Result};

const HEADER: HeaderName = HeaderName::from_static("tenure-protocol");
/// The versions that this build speaks: one number, or `OLDEST-NEWEST`.
const SPOKEN: &str = "1";

pub(crate) fn announce(headers: &mut HeaderMap) {
    headers.insert(HEADER, HeaderValue::from_static(SPOKEN));
}

/// Refuses a sender that has no version in common with this build. One that names none, such as a
/// generated gRPC client, speaks the first.
pub(crate) fn check(headers: &HeaderMap, sender: &str, receiver: &str) -> Result<()> {
    let text = headers.get(HEADER).map_or(Some("1"), |value| value.to_str().ok());
    let theirs = text.and_then(parse).ok_or_else(|| {
        Error::invalid(format!("the header {HEADER} is malformed; write it like 1 or 1-2"))
    })?;
    let ours = parse(SPOKEN).expect("this build's versions are well formed");
    if theirs.start() <= ours.end() && ours.start() <= theirs.end() {
        return Ok(());
    }
    let older = if theirs.end() < ours.start() { sender } else { receiver };
    let text = text.unwrap_or_default();
    let message =
        format!("{sender} speaks protocol {text}, and {receiver} speaks {SPOKEN}; upgrade {older}");
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn parse(text: &str) -> Option<RangeInclusive<u32>> {
    let (oldest, newest) = text.split_once('-').unwrap_or((text, text));
    Some(oldest.parse().ok()?..=newest.parse().ok()?).filter(|range| !range.is_empty())
}
