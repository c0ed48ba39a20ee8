//! A link as one caller may use it.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::task::Poll;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::audit::Action;
use super::caller::Standing;
use super::{Caller, denied};
use crate::model::limits::REQUESTS_UNACKED_MAX;
use crate::model::{
    Answer, Backup, Error, ErrorKind, Event, Freshness, Leadership, MemberChange, Query, Request,
    RequestNo, Result, SessionId, Status,
};
use crate::wire::{Attached, Changes, Frame, Hello, Link, Located, pb};

/// Takes a refused request's place, so that the numbers have no gap. It names no claim, and fails as
/// `NotHeld`. `Shed` would count as overload in the figures, and raise an operator's alarm.
const STAND_IN: Request = Request::Downgrade(RequestNo::MAX);

struct Checked {
    link: Arc<dyn Link>,
    caller: Caller,
}

/// A request whose reply the edge has an interest in.
enum Pending {
    Refused(Error),
    Logged(Action),
}

impl Caller {
    /// `link`, refusing what this caller may not ask and leaving out what it may not see.
    pub fn link(&self, link: Arc<dyn Link>) -> impl Link + use<> {
        Checked { link, caller: self.clone() }
    }

    /// Ends `items` with an error if the caller's credential is withdrawn.
    fn while_valid<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let mut live = Some((Box::pin(self.withdrawn()), Box::pin(items)));
        Box::pin(stream::poll_fn(move |cx| {
            let Some((withdrawn, items)) = &mut live else { return Poll::Ready(None) };
            let Poll::Ready(error) = withdrawn.as_mut().poll(cx) else {
                return items.poll_next_unpin(cx);
            };
            live = None;
            Poll::Ready(Some(Err(error)))
        }))
    }

    /// The hello to pass on, and the ticket that the caller knows its session by.
    fn bind_hello(&self, hello: Hello) -> Result<(Hello, Option<SessionId>)> {
        Ok(match hello {
            Hello::OpenAs { .. } => return Err(denied("only a node may choose a session's id")),
            _ if self.standing == Standing::Anonymous => (hello, None),
            Hello::Open { ttl, origin } => {
                let ticket = SessionId::random();
                (Hello::OpenAs { session: self.session_of(ticket), ttl, origin }, Some(ticket))
            }
            Hello::Resume(ticket) => (Hello::Resume(self.session_of(ticket)), Some(ticket)),
        })
    }

    fn admit_frame(&self, frame: &mut Frame, pending: &Mutex<BTreeMap<RequestNo, Pending>>) {
        for (request, number) in frame.requests.iter_mut().zip(frame.first..) {
            let interest = match self.admit(request) {
                Ok(None) => continue,
                Ok(Some(action)) => Pending::Logged(action),
                Err(error) => {
                    *request = STAND_IN;
                    Pending::Refused(error)
                }
            };
            let mut pending = pending.lock();
            pending.insert(number, interest);
            // Only a caller that breaks the protocol has more under way.
            if pending.len() > REQUESTS_UNACKED_MAX {
                pending.pop_first();
            }
        }
    }

    fn report(&self, events: &mut [Event], pending: &Mutex<BTreeMap<RequestNo, Pending>>) {
        let mut pending = pending.lock();
        for event in events {
            self.trim_event(event);
            let Event::Reply(number, reply) = event else { continue };
            match (pending.remove(number), reply) {
                (Some(Pending::Logged(action)), reply) => action.end(reply),
                // Any other reply is to an earlier send, which was allowed and has taken effect.
                (Some(Pending::Refused(refusal)), Err(error))
                    if error.kind() == ErrorKind::NotHeld =>
                {
                    *error = refusal;
                }
                _ => {}
            }
        }
    }
}

impl Checked {
    /// Does `what` to the whole cluster.
    async fn as_admin<T>(&self, what: String, call: impl Future<Output = Result<T>>) -> Result<T> {
        let action = self.caller.admit_admin(None, what)?;
        let outcome = call.await;
        action.into_iter().for_each(|action| action.end(&outcome));
        outcome
    }
}

#[async_trait]
impl Link for Checked {
    async fn locate(&self, after: Option<Leadership>) -> Result<Located> {
        self.link.locate(after).await
    }

    async fn attach(&self, hello: Hello, frames: BoxStream<'static, Frame>) -> Result<Attached> {
        if self.caller.is_forwarded() {
            return self.link.attach(hello, frames).await;
        }
        let (hello, ticket) = self.caller.bind_hello(hello)?;
        let pending = Arc::new(Mutex::default());
        let (caller, noted) = (self.caller.clone(), pending.clone());
        // A follower goes on reading frames when their sender has stopped reading events.
        let frames = frames.scan((), move |(), mut frame| {
            ready((!caller.is_withdrawn()).then(|| {
                caller.admit_frame(&mut frame, &noted);
                frame
            }))
        });
        let Attached { session, events } = self.link.attach(hello, frames.boxed()).await?;
        let caller = self.caller.clone();
        let events = events.map_ok(move |mut events| {
            caller.report(&mut events, &pending);
            events
        });
        Ok(Attached { session: ticket.unwrap_or(session), events: self.caller.while_valid(events) })
    }

    async fn query(&self, mut query: Query, freshness: Freshness) -> Result<Answer> {
        if let Query::List { prefix, after, limit } = &query {
            let list = |prefix, limit| {
                let query = Query::List { prefix, after: after.clone(), limit };
                async move {
                    match self.link.query(query, freshness).await? {
                        Answer::Page(page) => Ok(page),
                        _ => Err(Error::unavailable("the leader's answer is not a listing")),
                    }
                }
            };
            return self.caller.page(prefix, *limit, list).await.map(Answer::Page);
        }
        self.caller.admit_query(&mut query)?;
        let mut answer = self.link.query(query, freshness).await?;
        self.caller.trim_answer(&mut answer).map(|()| answer)
    }

    async fn watch(&self, prefix: String) -> Result<Changes> {
        // One watch, even of too much, keeps the changes in order.
        let prefix = <[String; 1]>::try_from(self.caller.spans(&prefix)?).map_or(prefix, |[it]| it);
        let caller = self.caller.clone();
        let changes = self.link.watch(prefix).await?.try_filter_map(move |mut changes| {
            changes.retain(|change| caller.may_see_change(change));
            ready(Ok((!changes.is_empty()).then_some(changes)))
        });
        Ok(self.caller.while_valid(changes))
    }

    async fn status(&self) -> Result<Status> {
        self.link.status().await
    }

    async fn stats(&self) -> Result<pb::StatsResponse> {
        let mut stats = self.link.stats().await?;
        stats.contended.retain(|contended| self.caller.may_see(&contended.key));
        Ok(stats)
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        self.as_admin(change.to_string(), self.link.change_members(change)).await
    }

    async fn backup(&self) -> Result<Backup> {
        let Backup { bytes, chunks } =
            self.as_admin("take a backup".into(), self.link.backup()).await?;
        Ok(Backup { bytes, chunks: self.caller.while_valid(chunks) })
    }
}
