//! The link to a node in another process.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tonic::metadata::{AsciiMetadataValue, MetadataValue};

use super::field::*;
use super::net::Channel;
use super::pb::{self, tenure_client::TenureClient};
use super::{Attached, Changes, Frame, Hello, Link, Located};
use crate::model::{
    Answer, Backup, Error, Freshness, Leadership, MemberChange, Page, Query, Result, Status,
};

/// Marks a call that a follower passes on, so that it is not passed on again, round in a circle.
pub(crate) const FORWARDED: &str = "tenure-forwarded";

/// Above the largest answer that the limits allow: a full page of the longest keys and names.
const ANSWER_BYTES_MAX: usize = 64 << 20;

/// Gives the `authorization` header of each call.
pub(crate) type Authorization = Arc<dyn Fn() -> AsciiMetadataValue + Send + Sync>;

/// A node's public API, as a [`Link`].
pub(crate) struct GrpcLink {
    client: TenureClient<Channel>,
    authorization: Option<Authorization>,
    forwarding: bool,
}

impl GrpcLink {
    /// A client's link.
    pub fn new(channel: Channel, authorization: Option<Authorization>) -> Self {
        Self {
            client: TenureClient::new(channel).max_decoding_message_size(ANSWER_BYTES_MAX),
            authorization,
            forwarding: false,
        }
    }

    /// A follower's link to its leader.
    #[cfg(feature = "node")]
    pub fn forwarding(channel: Channel) -> Self {
        Self { forwarding: true, ..Self::new(channel, None) }
    }

    fn call<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if self.forwarding {
            request.metadata_mut().insert(FORWARDED, MetadataValue::from_static("1"));
        }
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization());
        }
        request
    }
}

/// The client's side of a session's stream. The compiler cannot prove a call `Send` if this is
/// built from stream combinators.
struct Outgoing {
    hello: Option<Hello>,
    frames: BoxStream<'static, Frame>,
}

impl Stream for Outgoing {
    type Item = pb::ClientFrame;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.hello.take() {
            Some(hello) => Poll::Ready(Some(hello.into())),
            None => self.frames.poll_next_unpin(cx).map(|frame| frame.map(Into::into)),
        }
    }
}

fn hung_up() -> Error {
    Error::unavailable("the node ended the call without an answer")
}

#[async_trait]
impl Link for GrpcLink {
    async fn locate(&self, after: Option<Leadership>) -> Result<Located> {
        let request = self.call(pb::LocateRequest { after: after.map(Into::into) });
        self.client.clone().locate(request).await?.into_inner().try_into()
    }

    async fn attach(&self, hello: Hello, frames: BoxStream<'static, Frame>) -> Result<Attached> {
        let outgoing = Outgoing { hello: Some(hello), frames };
        let mut incoming = self.client.clone().session(self.call(outgoing)).await?.into_inner();
        let session = session_id(&incoming.message().await?.ok_or_else(hung_up)?.session)?;
        Ok(Attached { session, events: Box::pin(incoming.map(|frame| decode_all(frame?.events))) })
    }

    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer> {
        let (mut client, stale) = (self.client.clone(), freshness == Freshness::Stale);
        Ok(match query {
            Query::Check { key, token } => {
                let request = self.call(pb::CheckRequest { key: text(key), token });
                Answer::Live(client.check(request).await?.into_inner().live)
            }
            Query::List { prefix, after, limit } => {
                let (after_key, after_kind) =
                    after.map(|(key, kind)| (text(key), kind.into())).unwrap_or_default();
                let limit = limit.try_into().unwrap_or(u32::MAX);
                let request =
                    self.call(pb::ListRequest { prefix, after_key, after_kind, limit, stale });
                let page = client.list(request).await?.into_inner();
                Answer::Page(Page { keys: decode_all(page.keys)?, more: page.more })
            }
            Query::Show(key) => {
                let request = self.call(pb::ShowRequest { key: text(key), stale });
                Answer::Keys(decode_all(client.show(request).await?.into_inner().keys)?)
            }
            Query::Semaphore { key, tenant } => {
                let request = self.call(pb::GetSemaphoreRequest {
                    key: text(key),
                    tenant: optional_text(tenant),
                    stale,
                });
                Answer::Semaphore(client.get_semaphore(request).await?.into_inner().try_into()?)
            }
            Query::Stock(keys) => {
                let request =
                    self.call(pb::GetStockRequest { keys: keys.iter().map(text).collect(), stale });
                Answer::Levels(decode_all(client.get_stock(request).await?.into_inner().items)?)
            }
            Query::Reservation(id) => {
                let request = self.call(pb::GetReservationRequest { id: text(id), stale });
                Answer::Reservation(client.get_reservation(request).await?.into_inner().try_into()?)
            }
        })
    }

    async fn watch(&self, prefix: String) -> Result<Changes> {
        let mut responses =
            self.client.clone().watch(self.call(pb::WatchRequest { prefix })).await?.into_inner();
        responses.message().await?.ok_or_else(hung_up)?;
        let changes = responses.map(|response| decode_all(response?.changes));
        Ok(Box::pin(changes.chain(stream::iter([Err(hung_up())]))))
    }

    async fn status(&self) -> Result<Status> {
        Ok(self.client.clone().status(self.call(pb::StatusRequest {})).await?.into_inner().into())
    }

    async fn stats(&self) -> Result<pb::StatsResponse> {
        Ok(self.client.clone().stats(self.call(pb::StatsRequest {})).await?.into_inner())
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        let mut client = self.client.clone();
        let member = |id| self.call(pb::MemberRequest { id });
        match change {
            MemberChange::Add { id, address } => {
                client.add_member(self.call(pb::AddMemberRequest { id, address })).await?
            }
            MemberChange::Remove(id) => client.remove_member(member(id)).await?,
            MemberChange::Lead(id) => client.lead(member(id)).await?,
        };
        Ok(())
    }

    async fn backup(&self) -> Result<Backup> {
        let request = self.call(pb::BackupRequest {});
        let mut parts = self.client.clone().backup(request).await?.into_inner();
        let bytes = parts.message().await?.ok_or_else(hung_up)?.total_bytes;
        let chunks = stream::try_unfold((parts, bytes), async |(mut parts, left)| {
            if left == 0 {
                return Ok(None);
            }
            let data = parts.message().await?.ok_or_else(hung_up)?.data;
            let left = left.saturating_sub(data.len() as u64);
            Ok(Some((data, (parts, left))))
        });
        Ok(Backup { bytes, chunks: Box::pin(chunks) })
    }
}
