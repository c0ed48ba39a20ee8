//! A session's frames, to and from their proto form. A client's are validated in full.

use std::time::Duration;

use bytes::Bytes;

use super::field::*;
use super::{Frame, Hello, Located, pb};
use crate::model::limits::{self, REQUESTS_UNACKED_MAX, check_count, check_duration};
use crate::model::{Error, ErrorKind, Event, Leadership, Request, Result, SessionId};

/// The version of the streaming protocol.
const PROTOCOL: u32 = 1;

impl From<Hello> for pb::ClientFrame {
    fn from(hello: Hello) -> Self {
        let blank = pb::Hello { protocol: PROTOCOL, ..Default::default() };
        let hello = match hello {
            Hello::Open { ttl, origin } => {
                pb::Hello { ttl_ms: millis_up(ttl), origin: Some(origin.into()), ..blank }
            }
            Hello::OpenAs { session, ttl, origin } => pb::Hello {
                made_id: Bytes::copy_from_slice(&session.0),
                ttl_ms: millis_up(ttl),
                origin: Some(origin.into()),
                ..blank
            },
            Hello::Resume(session) => {
                pb::Hello { session: Bytes::copy_from_slice(&session.0), ..blank }
            }
        };
        Self { hello: Some(hello), ..Default::default() }
    }
}

impl TryFrom<pb::ClientFrame> for Hello {
    type Error = Error;

    fn try_from(mut frame: pb::ClientFrame) -> Result<Self> {
        let hello = frame.hello.take().filter(|_| frame == pb::ClientFrame::default());
        let hello = hello
            .ok_or_else(|| Error::invalid("the first frame must be a hello, and nothing else"))?;
        if hello.protocol != PROTOCOL {
            let message = format!(
                "the client speaks protocol {}, and this node speaks {PROTOCOL}",
                hello.protocol
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !hello.session.is_empty() {
            return session_id(&hello.session).map(Self::Resume);
        }
        let ttl = Duration::from_millis(hello.ttl_ms);
        check_duration("ttl", ttl, &limits::TTL)?;
        let origin = origin(hello.origin)?;
        if hello.made_id.is_empty() {
            return Ok(Self::Open { ttl, origin });
        }
        Ok(Self::OpenAs { session: session_id(&hello.made_id)?, ttl, origin })
    }
}

impl From<Frame> for pb::ClientFrame {
    fn from(Frame { first, requests, acked, recheck, renewal, close }: Frame) -> Self {
        Self {
            hello: None,
            first,
            requests: encode_all(requests),
            acked,
            recheck,
            renewal: renewal.unwrap_or(0),
            close,
        }
    }
}

impl TryFrom<pb::ClientFrame> for Frame {
    type Error = Error;

    fn try_from(
        pb::ClientFrame { hello, first, requests, acked, recheck, renewal, close }: pb::ClientFrame,
    ) -> Result<Self> {
        if hello.is_some() {
            return Err(Error::invalid("only the first frame may have a hello"));
        }
        check_count("requests in a frame", requests.len(), 0..=REQUESTS_UNACKED_MAX)?;
        check_count("rechecks in a frame", recheck.len(), 0..=REQUESTS_UNACKED_MAX)?;
        if !requests.is_empty() && !(1..=u64::MAX / 2).contains(&first) {
            return Err(Error::invalid(format!(
                "the first request's number is {first}; numbers rise from 1"
            )));
        }
        let requests: Vec<Request> = decode_all(requests)?;
        requests.iter().try_for_each(Request::validate)?;
        Ok(Self {
            first,
            requests,
            acked,
            recheck,
            renewal: (renewal != 0).then_some(renewal),
            close,
        })
    }
}

impl From<SessionId> for pb::ServerFrame {
    fn from(session: SessionId) -> Self {
        Self { session: Bytes::copy_from_slice(&session.0), events: Vec::new() }
    }
}

impl From<Vec<Event>> for pb::ServerFrame {
    fn from(events: Vec<Event>) -> Self {
        Self { session: Bytes::new(), events: encode_all(events) }
    }
}

impl From<Leadership> for pb::Leadership {
    fn from(Leadership { term, node }: Leadership) -> Self {
        Self { term, node }
    }
}

impl From<pb::Leadership> for Leadership {
    fn from(pb::Leadership { term, node }: pb::Leadership) -> Self {
        Self { term, node }
    }
}

impl From<Located> for pb::LocateResponse {
    fn from(Located { leadership, elsewhere }: Located) -> Self {
        Self { leadership: Some(leadership.into()), address: elsewhere.unwrap_or_default() }
    }
}

impl TryFrom<pb::LocateResponse> for Located {
    type Error = Error;

    fn try_from(pb::LocateResponse { leadership, address }: pb::LocateResponse) -> Result<Self> {
        Ok(Self {
            leadership: required("leadership", leadership)?.into(),
            elsewhere: (!address.is_empty()).then_some(address),
        })
    }
}
