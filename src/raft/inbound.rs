//! The peer service: the calls that other nodes make to this one.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use openraft::raft::TransferLeaderRequest;
use tokio::sync::Notify;
use tonic::{Request, Response, Status, Streaming};

use super::checkpoint::{self, Source};
use super::forming::Fate;
use super::peers::Addressee;
use super::{Raft, Replica, Snapshot, convert};
use crate::model::limits::{CHECKPOINT_BYTES_MAX, MESSAGE_BYTES_MAX};
use crate::storage::{Storage, offload};
use crate::wire::pb::peer as pb;
use crate::wire::pb::peer::peer_server::{Peer, PeerServer};

/// Room for an append that ends with an entry that ends with a client's largest message.
const PEER_MESSAGE_BYTES_MAX: usize = 4 * MESSAGE_BYTES_MAX;
/// How long a checkpoint in transit may stall.
const CHUNK_PATIENCE: Duration = Duration::from_secs(30);

type Reply<T> = Result<Response<T>, Status>;

fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl Replica {
    /// The gRPC service for this node's peers.
    pub fn peer_service(self: &Arc<Self>) -> PeerServer<Self> {
        PeerServer::from_arc(self.clone()).max_decoding_message_size(PEER_MESSAGE_BYTES_MAX)
    }

    /// Lets a call through to Raft if it is meant for this very directory.
    ///
    /// That is why an emptied directory never votes in its predecessor's name. It is also how a new
    /// one joins: only a cluster that has made it a member addresses it.
    async fn admit(&self, to: Option<Addressee>) -> Result<Raft, Status> {
        let to = to.ok_or_else(|| invalid("the call names no cluster and directory"))?;
        let (raft, mut identity) = (self.raft().map_err(unavailable)?, self.disk.identity());
        let node = identity.node;
        _ = self.fate.set(Fate::Expected);
        if to.directory != identity.directory {
            return Err(Status::failed_precondition(format!("node {node} has another directory")));
        }
        if identity.cluster.is_none() {
            identity = self.join(to.cluster).await.map_err(unavailable)?;
        }
        if identity.cluster != Some(to.cluster) {
            return Err(Status::failed_precondition(format!("node {node} is in another cluster")));
        }
        Ok(raft)
    }
}

/// Raises the alarm when dropped, unless the leader has ended its stream in good order.
struct Tripwire {
    alarm: Arc<Notify>,
    is_disarmed: bool,
}

impl Tripwire {
    fn disarm(mut self) {
        self.is_disarmed = true;
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        if !self.is_disarmed {
            self.alarm.notify_one();
        }
    }
}

#[tonic::async_trait]
impl Peer for Replica {
    type AppendStream = BoxStream<'static, Result<pb::AppendResponse, Status>>;

    async fn introduce(&self, request: Request<pb::IntroduceRequest>) -> Reply<pb::Introduction> {
        if Addressee::of(&request).is_some() {
            _ = self.fate.set(Fate::Expected);
        }
        let identity = self.disk.identity();
        let founded = (self.fate.get() == Some(&Fate::Founding)).then_some(identity.directory);
        Ok(Response::new(pb::Introduction {
            id: identity.node,
            directory: identity.directory,
            cluster: identity.cluster.or(founded),
            peers: self.settings.peers.keys().copied().collect(),
            in_service: self.raft().is_ok(),
            digests: self.digests.latest().into_iter().collect(),
        }))
    }

    async fn append(
        &self,
        request: Request<Streaming<pb::AppendRequest>>,
    ) -> Reply<Self::AppendStream> {
        let raft = self.admit(Addressee::of(&request)).await?;
        let tripwire = Tripwire { alarm: self.cut_off.clone(), is_disarmed: false };
        let requests =
            stream::unfold((request.into_inner(), tripwire), |(mut input, tripwire)| async {
                let Some(request) = input.message().await.ok()? else {
                    tripwire.disarm();
                    return None;
                };
                let request = convert::decode_append(request)
                    .inspect_err(|error| tracing::warn!(%error, "dropping a peer's stream"));
                Some((request.ok()?, (input, tripwire)))
            });
        let responses = (raft.stream_append(requests))
            .map(|result| result.map(convert::encode_appended).map_err(unavailable));
        Ok(Response::new(responses.boxed()))
    }

    async fn elect(&self, request: Request<pb::ElectRequest>) -> Reply<pb::ElectResponse> {
        let raft = self.admit(Addressee::of(&request)).await?;
        let is_pre_vote = request.get_ref().pre_vote;
        let request = convert::decode_elect(request.into_inner()).map_err(invalid)?;
        let response =
            if is_pre_vote { raft.pre_vote(request).await } else { raft.vote(request).await };
        Ok(Response::new(convert::encode_elected(response.map_err(unavailable)?)))
    }

    async fn install(
        &self,
        request: Request<Streaming<pb::InstallRequest>>,
    ) -> Reply<pb::InstallResponse> {
        let raft = self.admit(Addressee::of(&request)).await?;
        let (mut chunks, mut vote, mut bytes) = (request.into_inner(), None, Vec::new());
        while let Some(chunk) =
            tokio::time::timeout(CHUNK_PATIENCE, chunks.message()).await.map_err(unavailable)??
        {
            if (bytes.len() + chunk.data.len()) as u64 > CHECKPOINT_BYTES_MAX {
                return Err(invalid(format!(
                    "a checkpoint is at most {CHECKPOINT_BYTES_MAX} bytes"
                )));
            }
            vote = chunk.vote;
            bytes.extend_from_slice(&chunk.data);
        }
        let vote = convert::leaders_vote(vote).map_err(invalid)?;
        // Past this point a bad checkpoint would stop the node.
        let verify = move |_: &dyn Storage| Ok((checkpoint::verify(&bytes)?.0, bytes));
        let (meta, bytes) = offload(&self.disk.storage, verify).await.map_err(invalid)?;
        if meta.last_log_id.is_none_or(|last| last.leader_id > vote.leader_id) {
            return Err(invalid("the checkpoint is not one that this leader could have"));
        }
        tracing::info!(bytes = bytes.len(), "catching up from the leader's checkpoint");
        let snapshot = Snapshot { meta, snapshot: Source::Received(bytes) };
        let response = raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?;
        Ok(Response::new(pb::InstallResponse { vote: Some(response.vote.into()) }))
    }

    async fn transfer(&self, request: Request<pb::TransferRequest>) -> Reply<pb::TransferResponse> {
        let raft = self.admit(Addressee::of(&request)).await?;
        let pb::TransferRequest { from, to, last } = request.into_inner();
        let from = convert::leaders_vote(from).map_err(invalid)?;
        let request = TransferLeaderRequest::new(from, to, last.map(Into::into));
        raft.handle_transfer_leader(request).await.map_err(unavailable)?.map_err(unavailable)?;
        Ok(Response::new(pb::TransferResponse {}))
    }
}
