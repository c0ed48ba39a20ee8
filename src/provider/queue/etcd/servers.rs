//! Calls to etcd: one connection at a time, which passes to the next server when it fails.

use std::error::Error as _;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::{AsciiMetadataValue, MetadataValue};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use super::pb;
use crate::model::{Error, ErrorKind, Freshness, Result, roughly};
use crate::provider::tls::Tls;
use crate::provider::{Network, Password, ServerUrl};
use crate::wire::net;

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(2);
/// More calls than this at once would only queue in etcd, where their time limits run.
const CALLS_AT_ONCE: usize = 256;
/// Above the longest queue that the limits allow.
const REPLY_BYTES_MAX: usize = 128 << 20;

/// A request, and the method that takes it.
pub(super) trait Method: Message + Clone + 'static {
    type Reply: Message + Default + 'static;
    const PATH: &'static str;
}

macro_rules! methods {
    ($($path:literal: $request:ident -> $reply:ident,)*) => {$(
        impl Method for pb::$request {
            type Reply = pb::$reply;
            const PATH: &'static str = concat!("/etcdserverpb.", $path);
        }
    )*};
}

methods! {
    "KV/Range": RangeRequest -> RangeResponse,
    "KV/DeleteRange": DeleteRangeRequest -> DeleteRangeResponse,
    "KV/Txn": TxnRequest -> TxnResponse,
    "Watch/Watch": WatchRequest -> WatchResponse,
    "Lease/LeaseGrant": LeaseGrantRequest -> LeaseGrantResponse,
    "Lease/LeaseRevoke": LeaseRevokeRequest -> LeaseRevokeResponse,
    "Lease/LeaseKeepAlive": LeaseKeepAliveRequest -> LeaseKeepAliveResponse,
    "Lease/LeaseTimeToLive": LeaseTimeToLiveRequest -> LeaseTimeToLiveResponse,
    "Maintenance/Status": StatusRequest -> StatusResponse,
    "Auth/Authenticate": AuthenticateRequest -> AuthenticateResponse,
}

pub(super) struct Servers {
    addresses: Vec<String>,
    network: Arc<dyn Network>,
    tls: Option<Arc<Tls>>,
    login: Option<(String, Password)>,
    connect_timeout: Duration,
    command_timeout: Duration,
    current: Mutex<Arc<Link>>,
    slots: Semaphore,
}

/// The use of one server, until that fails.
#[derive(Default)]
struct Link {
    index: usize,
    wire: OnceCell<Wire>,
    replies: AtomicU64,
    /// When the latest call to be answered was made.
    answered_up_to: Mutex<Option<Instant>>,
    /// Ends its calls and watches, which might otherwise wait for ever on a silent server.
    left: CancellationToken,
}

impl Link {
    fn note_answer(&self, asked_at: Instant) {
        self.replies.fetch_add(1, Relaxed);
        let mut latest = self.answered_up_to.lock();
        *latest = (*latest).max(Some(asked_at));
    }
}

/// A connection that has logged in.
#[derive(Clone)]
struct Wire {
    channel: Channel,
    token: Option<AsciiMetadataValue>,
}

impl Wire {
    async fn prepare<M: Method>(
        self,
        message: M,
        freshness: Freshness,
    ) -> Result<(Grpc<Channel>, tonic::Request<M>), Status> {
        let mut grpc = Grpc::new(self.channel).max_decoding_message_size(REPLY_BYTES_MAX);
        grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
        let mut request = tonic::Request::new(message);
        if let Some(token) = self.token {
            request.metadata_mut().insert("token", token);
        }
        // A member without a leader then refuses calls and ends watches, rather than sit on them.
        if freshness == Freshness::Current {
            request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        }
        Ok((grpc, request))
    }

    async fn unary<M: Method>(self, message: M, freshness: Freshness) -> Result<M::Reply, Status> {
        let (mut grpc, request) = self.prepare(message, freshness).await?;
        let reply = grpc.unary(request, PathAndQuery::from_static(M::PATH), ProstCodec::default());
        Ok(reply.await?.into_inner())
    }
}

impl Servers {
    /// Takes the URL's servers and login, and the options for TLS and time limits.
    pub fn new(url: &mut ServerUrl, network: Arc<dyn Network>) -> Result<Self> {
        let login = url.login()?;
        let tls = (url.scheme == "etcds").then(|| Tls::from_url(url, &["h2"])).transpose()?;
        Ok(Self {
            addresses: url.addresses.clone(),
            network,
            tls: tls.map(Arc::new),
            login,
            connect_timeout: url.duration("connect_timeout")?.unwrap_or(TIMEOUT_DEFAULT),
            command_timeout: url.duration("command_timeout")?.unwrap_or(TIMEOUT_DEFAULT),
            current: Mutex::default(),
            slots: Semaphore::new(CALLS_AT_ONCE),
        })
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Makes a call once.
    pub async fn call<M: Method>(&self, message: M, freshness: Freshness) -> Result<M::Reply> {
        let _slot = self.slots.acquire().await;
        self.attempt(self.command_timeout, |wire, _| wire.unary(message, freshness)).await
    }

    /// Makes a call that is safe to repeat, on one server after another.
    pub async fn ask<M: Method>(&self, message: M, freshness: Freshness) -> Result<M::Reply> {
        self.on_each(|| self.call(message.clone(), freshness)).await
    }

    /// Makes a call once, ahead of any that wait, and leaves a server that is silent for `patience`.
    pub async fn urge<M: Method>(&self, message: M, patience: Duration) -> Result<M::Reply> {
        self.attempt(patience, |wire, _| wire.unary(message, Freshness::Current)).await
    }

    /// Starts a watch, and returns what follows its first reply.
    pub async fn watch(
        &self,
        create: pb::WatchCreateRequest,
    ) -> Result<BoxStream<'static, pb::WatchResponse>> {
        let create = &create;
        let start = |wire: Wire, left: CancellationToken| async move {
            let message = pb::WatchRequest { create: Some(create.clone()) };
            let (mut grpc, request) = wire.prepare(message, Freshness::Current).await?;
            let path = PathAndQuery::from_static(pb::WatchRequest::PATH);
            let mut replies =
                grpc.server_streaming(request, path, ProstCodec::default()).await?.into_inner();
            let first: Option<pb::WatchResponse> = replies.message().await?;
            match first.ok_or_else(|| Status::unavailable("the watch ended at once"))? {
                // An expired token is reported in the same way as a lack of permission.
                first if first.canceled => Err(Status::unauthenticated(first.cancel_reason)),
                _ => {
                    let replies = replies.take_until(left.cancelled_owned());
                    let live = |_: &mut (), reply: Result<pb::WatchResponse, Status>| {
                        std::future::ready(reply.ok().filter(|reply| !reply.canceled))
                    };
                    Ok(replies.scan((), live).boxed())
                }
            }
        };
        let _slot = self.slots.acquire().await;
        self.on_each(|| self.attempt(self.command_timeout, start)).await
    }

    /// One server's status, on a connection of its own.
    pub async fn status(&self, index: usize) -> Result<pb::StatusResponse> {
        let wire = self.connect(index).await?;
        let reply =
            timeout(self.command_timeout, wire.unary(pb::StatusRequest {}, Freshness::Stale));
        let reply = reply.await.unwrap_or_else(|_| Err(silent(self.command_timeout)));
        reply.map_err(|status| refusal(&self.addresses[index], &status))
    }

    async fn on_each<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        // One more for a login that has expired.
        for _ in 1..self.addresses.len() + usize::from(self.login.is_some()) {
            match attempt().await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                outcome => return outcome,
            }
        }
        attempt().await
    }

    async fn attempt<T, F: Future<Output = Result<T, Status>>>(
        &self,
        patience: Duration,
        call: impl FnOnce(Wire, CancellationToken) -> F,
    ) -> Result<T> {
        let link = self.current.lock().clone();
        let address = &self.addresses[link.index];
        let outcome = link.left.run_until_cancelled(async {
            let wire = link.wire.get_or_try_init(|| Box::pin(self.connect(link.index))).await?;
            let (mut call, began) = (pin!(call(wire.clone(), link.left.clone())), Instant::now());
            // A server that answers others is busy, and giving it the call again would add to that.
            // But if it answers much later calls, this one was lost, as happens in an election.
            let is_passed_over = || {
                link.answered_up_to
                    .lock()
                    .is_some_and(|latest| latest >= began + self.command_timeout / 2)
                    && began.elapsed() >= self.command_timeout
            };
            let reply = loop {
                let replies = link.replies.load(Relaxed);
                match timeout(patience.min(self.command_timeout), &mut call).await {
                    Ok(reply) => break reply,
                    Err(_) if link.replies.load(Relaxed) != replies && !is_passed_over() => {}
                    Err(_) => break Err(silent(began.elapsed())),
                }
            };
            link.note_answer(began);
            reply.map_err(|status| refusal(address, &status))
        });
        let left =
            || Err(Error::unavailable(format!("the connection to etcd at {address} failed")));
        let outcome = outcome.await.unwrap_or_else(left);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            let mut current = self.current.lock();
            if Arc::ptr_eq(&current, &link) {
                let index = (link.index + 1) % self.addresses.len();
                *current = Arc::new(Link { index, ..Link::default() });
                link.left.cancel();
            }
        }
        outcome
    }

    async fn connect(&self, index: usize) -> Result<Wire> {
        let address = &self.addresses[index];
        let (network, tls, target) = (self.network.clone(), self.tls.clone(), address.clone());
        let dial = tower::service_fn(move |_| {
            let (network, tls, target) = (network.clone(), tls.clone(), target.clone());
            async move {
                let io = network.dial(&target).await?.io;
                Ok::<_, io::Error>(TokioIo::new(match tls {
                    Some(tls) => tls.wrap(&target, io).await?,
                    None => io,
                }))
            }
        });
        // etcd hangs up on a client that pings more often than every five seconds.
        let endpoint = net::endpoint(address)?.http2_keep_alive_interval(Duration::from_secs(10));
        let channel =
            match timeout(self.connect_timeout, endpoint.connect_with_connector(dial)).await {
                Ok(connected) => connected.map_err(|cause| Status::from_error(cause.into())),
                Err(_) => Err(silent(self.connect_timeout)),
            };
        let mut wire = Wire { channel: channel.map_err(|it| refusal(address, &it))?, token: None };
        if let Some((name, password)) = &self.login {
            let login =
                pb::AuthenticateRequest { name: name.clone(), password: password.expose().into() };
            let reply =
                timeout(self.command_timeout, wire.clone().unary(login, Freshness::Current)).await;
            match reply.unwrap_or_else(|_| Err(silent(self.command_timeout))) {
                Ok(reply) => wire.token = reply.token.parse().ok(),
                Err(status) if status.message().contains("authentication is not enabled") => {}
                Err(status) => return Err(refusal(address, &status)),
            }
        }
        if let Some(token) = &mut wire.token {
            token.set_sensitive(true);
        }
        Ok(wire)
    }
}

fn silent(waited: Duration) -> Status {
    Status::unavailable(format!("no answer in {}", roughly(waited)))
}

/// What a failed call means. A lease that has ended is `NotFound`.
fn refusal(address: &str, status: &Status) -> Error {
    let said = status.message().trim_start_matches("etcdserver: ");
    let causes = || std::iter::successors(status.source(), |cause| (*cause).source());
    let is_bad_tls = |cause: &io::Error| cause.kind() == io::ErrorKind::InvalidData;
    if let Some(cause) =
        causes().filter_map(|it| it.downcast_ref::<io::Error>()).find(|it| is_bad_tls(it))
    {
        let message =
            format!("TLS with etcd at {address} failed: {cause}; check the options ca and cert");
        return Error::new(ErrorKind::Denied, message);
    }
    let (kind, fault) = match status.code() {
        _ if said.contains("authentication failed") => {
            (ErrorKind::Denied, "refused the user name or password".into())
        }
        _ if said.contains("user name is empty") => {
            (ErrorKind::Denied, "needs a login; put USER:PASSWORD@ in the URL".into())
        }
        Code::PermissionDenied => (
            ErrorKind::Denied,
            "denied access; the user needs readwrite on Tenure's prefix, and on the locks'".into(),
        ),
        Code::NotFound => (ErrorKind::NotFound, format!("says: {said}")),
        Code::ResourceExhausted if said.contains("space exceeded") => {
            (ErrorKind::Overloaded, "is out of space; compact and defragment it".into())
        }
        Code::ResourceExhausted if said.contains("larger than") => {
            (ErrorKind::Invalid, "takes no request this large; claim fewer keys at once".into())
        }
        Code::InvalidArgument if !said.contains("auth") => {
            (ErrorKind::Invalid, format!("says: {said}"))
        }
        Code::Unimplemented => (ErrorKind::Unsupported, "does not serve etcd's v3 API".into()),
        _ => {
            let cause = causes().last().map_or(said.into(), ToString::to_string);
            // A server that expects TLS takes the connection, and hangs up on its first call.
            let hung_up = status.source().is_some() && status.code() != Code::Unavailable;
            let hint = if hung_up {
                "; it may expect TLS (etcds://), or a client's cert and key"
            } else {
                ""
            };
            (ErrorKind::Unavailable, format!("is unavailable: {cause}{hint}"))
        }
    };
    Error::new(kind, format!("etcd at {address} {fault}"))
}
