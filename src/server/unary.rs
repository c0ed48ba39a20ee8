//! The public API's handlers. A write becomes the request that a stream would have carried.
//!
//! They reach the service only through [`Api::link_for`], or with a request that its caller was
//! admitted to make.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request as Call, Response, Streaming};

use super::Caller;
use super::session::{self, ServerFrames};
use crate::client::Client;
use crate::model::limits::WAIT_DEFAULT;
use crate::model::{
    Acquire, Answer, Backup, Error, Freshness, Handle, MemberChange, Query, Reply, Request, Result,
    Token,
};
use crate::service::Service;
use crate::wire::pb::{self, request::Kind, tenure_server::Tenure};
use crate::wire::{Link, millis_down};

type Answered<T> = Result<Response<T>, tonic::Status>;

pub(super) struct Api {
    link: Arc<dyn Link>,
    forwarded_link: Arc<dyn Link>,
    client: Client,
}

impl Api {
    pub fn new(service: &Service, client: Client) -> Self {
        Self { link: service.link(), forwarded_link: service.forwarded_link(), client }
    }

    fn link_for<T>(&self, call: &Call<T>) -> impl Link + use<T> {
        let caller = caller(call);
        caller.link(if caller.is_forwarded() { &self.forwarded_link } else { &self.link }.clone())
    }

    async fn write<Q, T: TryFrom<Reply, Error = Error>>(
        &self,
        call: Call<Q>,
        kind: impl FnOnce(Q) -> Result<Kind>,
    ) -> Answered<T> {
        let caller = caller(&call).clone();
        let mut request = Request::try_from(kind(call.into_inner())?)?;
        request.validate()?;
        let action = caller.admit(&mut request)?;
        let reply = self.client.submit(request).await;
        action.into_iter().for_each(|action| action.end(&reply));
        Ok(Response::new(reply?.try_into()?))
    }

    async fn change_members<T>(
        &self,
        call: Call<T>,
        change: fn(T) -> MemberChange,
    ) -> Answered<pb::Done> {
        self.link_for(&call).change_members(change(call.into_inner())).await?;
        Ok(Response::new(pb::Done {}))
    }

    async fn read<Q, T>(&self, call: Call<Q>) -> Answered<T>
    where
        Q: TryInto<(Query, Freshness), Error = Error>,
        T: TryFrom<Answer, Error = Error>,
    {
        let link = self.link_for(&call);
        let (query, freshness) = call.into_inner().try_into()?;
        Ok(Response::new(link.query(query, freshness).await?.try_into()?))
    }
}

fn caller<T>(call: &Call<T>) -> &Caller {
    call.extensions().get().expect("the gate names the caller of every call to the API")
}

fn granted(handle: Handle, token: Token, lease_left: Duration) -> pb::AcquireResponse {
    pb::AcquireResponse {
        handle: handle.to_string(),
        token,
        lease_left_ms: millis_down(lease_left),
    }
}

#[tonic::async_trait]
impl Tenure for Api {
    async fn acquire(&self, call: Call<pb::AcquireRequest>) -> Answered<pb::AcquireResponse> {
        let caller = caller(&call).clone();
        let origin = Some(Box::new(pb::Origin { host: caller.address().ip().to_string(), pid: 0 }));
        let terms = Box::new(call.into_inner());
        let wait = terms.wait_ms.map_or(WAIT_DEFAULT, Duration::from_millis);
        let handle = Handle::random().0.to_vec().into();
        let mut acquire =
            Acquire::try_from(pb::Claim { terms: Some(terms), under: Vec::new(), handle, origin })?;
        caller.admit_acquire(&mut acquire)?;
        let held = tokio::select! {
            biased;
            held = self.client.claim(acquire).wait(wait).detached().into_future() => held,
            error = caller.withdrawn() => Err(error),
        };
        let held = held.map_err(|error| caller.trim_error(error))?;
        Ok(Response::new(granted(held.handle(), held.token(), held.lease_left())))
    }

    async fn extend(&self, call: Call<pb::ExtendRequest>) -> Answered<pb::ExtendResponse> {
        self.write(call, TryInto::try_into).await
    }

    async fn release(&self, call: Call<pb::ReleaseRequest>) -> Answered<pb::Done> {
        self.write(call, TryInto::try_into).await
    }

    async fn check(&self, call: Call<pb::CheckRequest>) -> Answered<pb::CheckResponse> {
        self.read(call).await
    }

    async fn list(&self, call: Call<pb::ListRequest>) -> Answered<pb::KeysResponse> {
        self.read(call).await
    }

    async fn show(&self, call: Call<pb::ShowRequest>) -> Answered<pb::KeysResponse> {
        self.read(call).await
    }

    type WatchStream = BoxStream<'static, Result<pb::WatchResponse, tonic::Status>>;

    async fn watch(&self, call: Call<pb::WatchRequest>) -> Answered<Self::WatchStream> {
        let changes = self.link_for(&call).watch(call.into_inner().prefix).await?;
        let changes = stream::iter([Ok(Vec::new())]).chain(changes);
        let responses = changes.map(|changes| {
            Ok(pb::WatchResponse { changes: changes?.into_iter().map(Into::into).collect() })
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn get_semaphore(&self, call: Call<pb::GetSemaphoreRequest>) -> Answered<pb::Semaphore> {
        self.read(call).await
    }

    async fn status(&self, call: Call<pb::StatusRequest>) -> Answered<pb::StatusResponse> {
        Ok(Response::new(self.link_for(&call).status().await?.into()))
    }

    async fn stats(&self, call: Call<pb::StatsRequest>) -> Answered<pb::StatsResponse> {
        Ok(Response::new(self.link_for(&call).stats().await?))
    }

    async fn add_stock(&self, call: Call<pb::ChangeStockRequest>) -> Answered<pb::StockLevels> {
        self.write(call, |it| Ok(Kind::AddStock(it))).await
    }

    async fn subtract_stock(
        &self,
        call: Call<pb::ChangeStockRequest>,
    ) -> Answered<pb::StockLevels> {
        self.write(call, |it| Ok(Kind::SubtractStock(it))).await
    }

    async fn set_stock(&self, call: Call<pb::ChangeStockRequest>) -> Answered<pb::StockLevels> {
        self.write(call, |it| Ok(Kind::SetStock(it))).await
    }

    async fn remove_stock(&self, call: Call<pb::RemoveStockRequest>) -> Answered<pb::Done> {
        self.write(call, |it| Ok(Kind::RemoveStock(it))).await
    }

    async fn get_stock(&self, call: Call<pb::GetStockRequest>) -> Answered<pb::StockLevels> {
        self.read(call).await
    }

    async fn reserve(&self, mut call: Call<pb::ReserveRequest>) -> Answered<pb::Reservation> {
        let request = call.get_mut();
        if request.id.is_empty() {
            request.id = Handle::random().to_string();
        }
        self.write(call, |it| Ok(Kind::Reserve(it))).await
    }

    async fn confirm(&self, call: Call<pb::SettleRequest>) -> Answered<pb::SettleResponse> {
        self.write(call, |it| Ok(Kind::Confirm(it))).await
    }

    async fn cancel(&self, call: Call<pb::SettleRequest>) -> Answered<pb::SettleResponse> {
        self.write(call, |it| Ok(Kind::Cancel(it))).await
    }

    async fn extend_reservations(
        &self,
        call: Call<pb::ExtendReservationsRequest>,
    ) -> Answered<pb::Done> {
        self.write(call, |it| Ok(Kind::ExtendReservations(it))).await
    }

    async fn get_reservation(
        &self,
        call: Call<pb::GetReservationRequest>,
    ) -> Answered<pb::Reservation> {
        self.read(call).await
    }

    async fn revoke(&self, call: Call<pb::RevokeRequest>) -> Answered<pb::RevokeResponse> {
        self.write(call, |it| Ok(Kind::Revoke(it))).await
    }

    async fn set_semaphore(&self, call: Call<pb::SetSemaphoreRequest>) -> Answered<pb::Done> {
        self.write(call, |it| Ok(Kind::SetSemaphore(it))).await
    }

    async fn add_member(&self, call: Call<pb::AddMemberRequest>) -> Answered<pb::Done> {
        self.change_members(call, |it| MemberChange::Add { id: it.id, address: it.address }).await
    }

    async fn remove_member(&self, call: Call<pb::MemberRequest>) -> Answered<pb::Done> {
        self.change_members(call, |member| MemberChange::Remove(member.id)).await
    }

    async fn lead(&self, call: Call<pb::MemberRequest>) -> Answered<pb::Done> {
        self.change_members(call, |member| MemberChange::Lead(member.id)).await
    }

    type BackupStream = BoxStream<'static, Result<pb::BackupResponse, tonic::Status>>;

    async fn backup(&self, call: Call<pb::BackupRequest>) -> Answered<Self::BackupStream> {
        let Backup { bytes: total_bytes, chunks } = self.link_for(&call).backup().await?;
        let parts = stream::iter([Ok(bytes::Bytes::new())]).chain(chunks);
        let responses = parts.map(move |data| Ok(pb::BackupResponse { total_bytes, data: data? }));
        Ok(Response::new(responses.boxed()))
    }

    type SessionStream = ServerFrames;

    async fn session(&self, call: Call<Streaming<pb::ClientFrame>>) -> Answered<ServerFrames> {
        Ok(Response::new(session::serve(&self.link_for(&call), call.into_inner()).await?))
    }

    async fn locate(&self, call: Call<pb::LocateRequest>) -> Answered<pb::LocateResponse> {
        let after = call.get_ref().after.map(Into::into);
        Ok(Response::new(self.link_for(&call).locate(after).await?.into()))
    }
}
