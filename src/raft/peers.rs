//! Where the other nodes are, the connections to them, and how a call names its addressee.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Request, Response, Status};

use super::Member;
use crate::wire::net::{self, Channel, Network};
use crate::wire::pb::peer::peer_client::PeerClient;
use crate::wire::pb::peer::{IntroduceRequest, Introduction};

/// The least time that a peer is given to answer. openraft's own budget for an append is under one
/// heartbeat, which a single slow sync would overrun, and every overrun costs a connection.
pub(super) const BUDGET_MIN: Duration = Duration::from_secs(1);
/// How often a peer that keeps refusing this node is reported.
const REFUSAL_REMINDER: Duration = Duration::from_secs(60);
const CLUSTER: &str = "tenure-cluster";
const DIRECTORY: &str = "tenure-directory";

/// Whom a call is meant for.
#[derive(Clone, Copy)]
pub(super) struct Addressee {
    pub cluster: u64,
    pub directory: u64,
}

impl Addressee {
    pub fn request<T>(self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        for (name, id) in [(CLUSTER, self.cluster), (DIRECTORY, self.directory)] {
            let value = format!("{id:x}").parse().expect("hex digits make a valid header");
            request.metadata_mut().insert(name, value);
        }
        request
    }

    pub fn of<T>(request: &Request<T>) -> Option<Self> {
        let id = |name| u64::from_str_radix(request.metadata().get(name)?.to_str().ok()?, 16).ok();
        Some(Self { cluster: id(CLUSTER)?, directory: id(DIRECTORY)? })
    }
}

pub(super) struct Peers {
    pub network: Arc<dyn Network>,
    configured: BTreeMap<u64, String>,
    channels: Mutex<BTreeMap<String, Channel>>,
    /// Why each address refused the latest call, if it did, and when that was last reported.
    refusals: Mutex<BTreeMap<String, (String, Instant)>>,
}

impl Peers {
    pub fn new(network: Arc<dyn Network>, configured: BTreeMap<u64, String>) -> Self {
        Self { network, configured, channels: Mutex::default(), refusals: Mutex::default() }
    }

    /// The configuration wins over the membership, so that a cluster can move to new addresses.
    pub fn address<'a>(&'a self, member: &'a Member) -> &'a str {
        self.configured.get(&member.id).unwrap_or(&member.address)
    }

    /// A connection that no other traffic shares.
    pub fn connect(&self, address: &str) -> Result<Channel, Status> {
        net::channel(&self.network, address).map_err(|error| Status::unavailable(error.to_string()))
    }

    /// Makes a call on the shared connection, within `budget`.
    pub async fn call<T, F>(
        &self,
        address: &str,
        budget: Duration,
        call: impl FnOnce(PeerClient<Channel>) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let known = self.channels.lock().get(address).cloned();
        let channel = known.map_or_else(|| self.connect(address), Ok)?;
        self.channels.lock().entry(address.to_owned()).or_insert_with(|| channel.clone());
        match tokio::time::timeout(budget, call(PeerClient::new(channel))).await {
            Ok(result) => {
                self.note_refusal(address, result.as_ref().err());
                result.map(Response::into_inner)
            }
            Err(_) => Err(self.give_up_on(address)),
        }
    }

    /// Why `address` refused the latest call, if it was over certificates or versions.
    pub fn refusal(&self, address: &str) -> Option<String> {
        self.refusals.lock().get(address).map(|(cause, _)| cause.clone())
    }

    /// Reports a failure of certificates or versions. Unlike an outage, it will not pass by itself.
    fn note_refusal(&self, address: &str, failure: Option<&Status>) {
        use Code::{PermissionDenied, Unauthenticated, Unimplemented};
        let refusal = failure
            .filter(|it| matches!(it.code(), PermissionDenied | Unauthenticated | Unimplemented));
        let mut refusals = self.refusals.lock();
        let Some(refusal) = refusal else { return drop(refusals.remove(address)) };
        if refusals.get(address).is_none_or(|(_, at)| at.elapsed() > REFUSAL_REMINDER) {
            tracing::warn!("cannot work with the node at {address}: {}", refusal.message());
            refusals.insert(address.into(), (refusal.message().into(), Instant::now()));
        }
    }

    /// Abandons a connection that has gone silent. After a partition, TCP would take far longer to
    /// resume on it than to open another.
    pub fn give_up_on(&self, address: &str) -> Status {
        self.channels.lock().remove(address);
        Status::deadline_exceeded(format!("{address} did not answer in time"))
    }

    /// Who is at `address`, if anyone.
    pub async fn introduce(&self, address: &str) -> Option<Introduction> {
        let ask =
            |mut peer: PeerClient<_>| async move { peer.introduce(IntroduceRequest {}).await };
        self.call(address, BUDGET_MIN, ask).await.ok()
    }
}
