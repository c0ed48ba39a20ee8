//! One session's stream at the leader.
//!
//! It has no task of its own. Whoever polls for events also pulls frames in, so a client that
//! stops reading stops being read, and costs the node no more memory.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use futures_util::stream::{BoxStream, Fuse, Stream, StreamExt};

use super::machine::{Core, Machine};
use crate::model::{Action, Error, Event, Result, SESSION_REPLY, SessionId};
use crate::wire::{Attached, Frame, Hello};

/// Keeps a frame well inside what clients accept, however many events have piled up.
const FRAME_EVENTS_MAX: usize = 4096;

struct SessionStream {
    machine: Machine,
    session: SessionId,
    number: u64,
    frames: Fuse<BoxStream<'static, Frame>>,
    ended: bool,
}

pub(super) fn deposed() -> Error {
    Error::unavailable("the leader has changed")
}

/// Attaches a stream to this node, which leads. A new session is committed before this returns.
pub(super) async fn attach(
    machine: &Machine,
    hello: Hello,
    frames: BoxStream<'static, Frame>,
) -> Result<Attached> {
    static STREAMS: AtomicU64 = AtomicU64::new(0);
    let number = STREAMS.fetch_add(1, Ordering::Relaxed);
    let (session, open) = match hello {
        Hello::Open { ttl, origin } => (SessionId::random(), Some(Action::Open { ttl, origin })),
        Hello::OpenAs { session, ttl, origin } => (session, Some(Action::Open { ttl, origin })),
        Hello::Resume(session) => (session, None),
    };
    let mut stream = SessionStream {
        machine: machine.clone(),
        session,
        number,
        frames: frames.fuse(),
        ended: false,
    };
    let is_new = open.is_some();
    {
        let mut core = machine.lock();
        let office = core.office.as_mut().ok_or_else(deposed)?;
        office.routes.attach(session, number);
        if let Some(open) = open {
            office.queue.push(session, open);
        }
    }
    if is_new {
        machine.queued().notify_one();
        std::future::poll_fn(|cx| stream.poll_opened(cx)).await?;
    }
    Ok(Attached { session, events: Box::pin(stream) })
}

impl SessionStream {
    fn poll_opened(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut core = self.machine.lock();
        let route = core
            .office
            .as_mut()
            .and_then(|office| office.routes.get(self.session, self.number))
            .ok_or_else(deposed)?;
        if route.outbox.is_empty() {
            route.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        match route.outbox.remove(0) {
            Event::Reply(SESSION_REPLY, opened) => Poll::Ready(opened.map(drop)),
            _ => Poll::Ready(Err(deposed())),
        }
    }

    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Event>>> {
        let (session, number) = (self.session, self.number);
        let mut frame = None;
        let mut may_have_more = true;
        loop {
            // Frames are decoded outside the lock: an embedded client does that on its own thread.
            let mut core = self.machine.lock();
            let Core { state, office, .. } = &mut *core;
            let office = office.as_mut().ok_or_else(deposed)?;
            if let Some(frame) = frame.take()
                && office.receive(state, session, frame)
            {
                self.machine.queued().notify_one();
            }
            let route = office.routes.get(session, number).ok_or_else(deposed)?;
            if may_have_more && route.has_room() && route.outbox.len() < FRAME_EVENTS_MAX {
                drop(core);
                match self.frames.poll_next_unpin(cx) {
                    Poll::Ready(Some(next)) => frame = Some(next),
                    Poll::Ready(None) | Poll::Pending => may_have_more = false,
                }
            } else if route.outbox.is_empty() {
                route.waker = Some(cx.waker().clone());
                return Poll::Pending;
            } else {
                let rest = route.outbox.split_off(route.outbox.len().min(FRAME_EVENTS_MAX));
                return Poll::Ready(Ok(std::mem::replace(&mut route.outbox, rest)));
            }
        }
    }
}

impl Stream for SessionStream {
    type Item = Result<Vec<Event>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let events = std::task::ready!(self.poll_events(cx)).and_then(|events| {
            // A gap in the numbers: the client must start again from what it has had answered.
            match events.iter().find(|event| matches!(event, Event::Reply(SESSION_REPLY, _))) {
                Some(Event::Reply(_, Err(gap))) => Err(gap.clone()),
                _ => Ok(events),
            }
        });
        self.ended = events.as_ref().map_or(true, |events| events.contains(&Event::SessionEnded));
        Poll::Ready(Some(events))
    }
}

impl Drop for SessionStream {
    fn drop(&mut self) {
        if let Some(office) = &mut self.machine.lock().office {
            office.routes.detach(self.session, self.number);
        }
    }
}
