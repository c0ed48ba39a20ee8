//! Starting and stopping Raft, and stepping aside while the disk is full.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use openraft::{Config, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::audit::{self, Digests};
use super::checkpoint::Checkpoints;
use super::disk::Disk;
use super::log_store::LogStore;
use super::outbound::Transport;
use super::peers::Peers;
use super::state_machine::StateMachine;
use super::{HEARTBEAT, Raft, Replica, Settings, metrics, rebuild};
use crate::model::limits::BACKUPS_MAX;
use crate::service::{Leader, Machine};
use crate::storage::{Storage, offload};
use crate::wire::net::Network;

const ROOM_CHECK: Duration = Duration::from_millis(500);
/// For sending and installing a checkpoint. openraft's default is 200 ms.
const INSTALL_BUDGET: Duration = Duration::from_secs(30 * 60);

/// One run of Raft, from opening the log to stopping.
pub(crate) struct Instance {
    raft: Raft,
    checkpoints: Arc<Checkpoints>,
    machine_released: CancellationToken,
}

fn config(settings: &Settings) -> Config {
    let ms = |duration: Duration| duration.as_millis() as u64;
    Config {
        cluster_name: "tenure".into(),
        heartbeat_interval: ms(HEARTBEAT),
        election_timeout_min: ms(settings.election.start),
        election_timeout_max: ms(settings.election.end),
        install_snapshot_timeout: ms(INSTALL_BUDGET),
        enable_pre_vote: Some(true),
        // A restarted leader would raise its term without a pre-vote, and unseat its successor.
        enable_leader_restore: Some(false),
        // Followers get an entry while the leader is still syncing it.
        broadcast_submitted_on_append: Some(true),
        backoff: Some("20ms ...200ms".into()),
        // `Checkpoints::tend` decides both, by bytes rather than entries.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    }
}

impl Replica {
    /// Opens the storage, and brings `machine` up to all that is known to be committed.
    pub async fn open(
        settings: Settings,
        storage: Arc<dyn Storage>,
        network: Arc<dyn Network>,
        machine: Machine,
    ) -> io::Result<(Arc<Self>, Instance)> {
        let replica = Arc::new(Self {
            disk: Disk::open(storage.clone(), settings.id).await?,
            peers: Arc::new(Peers::new(network, settings.peers.clone())),
            settings,
            machine,
            raft: Mutex::new(None),
            leader: watch::Sender::new(Leader::Unknown),
            digests: Digests::new(storage),
            cut_off: Arc::default(),
            fate: Default::default(),
            backups: Arc::new(Semaphore::new(BACKUPS_MAX)),
        });
        if replica.disk.identity().diverged {
            return Err(audit::diverged());
        }
        if replica.disk.identity().unfinished {
            return Err(rebuild::unfinished());
        }
        let instance = replica.start().await?;
        let members = metrics(&instance.raft).membership_config.nodes().count();
        if members > 1 && replica.settings.founds_alone() {
            replica.stop(instance).await;
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "it has peers, but with these settings it would found a second cluster if it lost \
                 its disk; pass --peers or --join",
            ));
        }
        Ok((replica, instance))
    }

    async fn start(&self) -> io::Result<Instance> {
        let (disk, peers) = (self.disk.clone(), self.peers.clone());
        let machine =
            StateMachine::recover(disk.clone(), self.machine.clone(), self.digests.clone()).await?;
        let (checkpoints, machine_released) =
            (machine.checkpoints.clone(), machine.dropped.clone());
        let config =
            Arc::new(config(&self.settings).validate().expect("the Raft settings are consistent"));
        let transport = Transport { peers, disk: disk.clone(), checkpoints: checkpoints.clone() };
        let raft = Raft::new(disk.identity().directory, config, transport, LogStore(disk), machine);
        let raft = raft
            .await
            .map_err(|error| self.disk.take_fault().unwrap_or(io::Error::other(error)))?;
        // The metrics are blank until Raft has taken its first turn.
        raft.is_initialized().await.map_err(io::Error::other)?;
        *self.raft.lock() = Some(raft.clone());
        Ok(Instance { raft, checkpoints, machine_released })
    }

    async fn stop(&self, instance: Instance) {
        self.leader.send_replace(Leader::Unknown);
        *self.raft.lock() = None;
        _ = instance.raft.shutdown().await;
        // openraft does not wait for its applying task, which must not meet a successor's state.
        instance.machine_released.cancelled().await;
    }

    /// Takes part in the cluster until `leave` resolves, or a fault that waiting will not cure.
    pub async fn run(
        &self,
        mut instance: Instance,
        leave: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let mut leave = pin!(leave);
        loop {
            let fault = tokio::select! {
                biased;
                () = &mut leave => {
                    self.leader.send_replace(Leader::Unknown);
                    instance.raft.runtime_config().elect(false);
                    self.hand_over(&instance.raft).await;
                    self.stop(instance).await;
                    return Ok(());
                }
                fault = self.perform_duties(&instance) => fault,
            };
            self.stop(instance).await;
            instance = tokio::select! {
                biased;
                () = &mut leave => return Ok(()),
                instance = self.recover_from(fault) => instance?,
            };
        }
    }

    async fn perform_duties(&self, Instance { raft, checkpoints, .. }: &Instance) -> io::Error {
        let belong = async {
            match self.form(raft).await {
                Ok(()) => self.found_foreign().await,
                Err(error) => error,
            }
        };
        // Unlike `select!`, the set polls only the duty that was woken.
        let mut duties = FuturesUnordered::from_iter([
            belong.map(Some).boxed(),
            self.found_diverged(raft).map(Some).boxed(),
            (self.wait_until_unrivalled(raft).then(|()| self.follow_leadership(raft)))
                .map(|()| None)
                .boxed(),
            self.replace_dead_leaders(raft).map(|()| None).boxed(),
            self.take_back_emptied_nodes(raft).map(|()| None).boxed(),
            self.call_audits(raft).map(|()| None).boxed(),
            checkpoints.tend(raft, self.settings.checkpoint_bytes).map(|()| None).boxed(),
        ]);
        let fault = duties.next().await.flatten();
        self.disk.take_fault().or(fault).unwrap_or_else(|| match metrics(raft).running_state {
            Err(fatal) => io::Error::other(fatal),
            Ok(()) => io::Error::other("Raft has stopped"),
        })
    }

    /// If `fault` is a full disk, waits for room and starts over from what the disk holds.
    async fn recover_from(&self, mut fault: io::Error) -> io::Result<Instance> {
        let (storage, node) = (&self.disk.storage, self.settings.id);
        let has_room = || offload(storage, |disk| Ok(disk.has_room()));
        loop {
            // The libraries below do not always keep the kind of an error.
            let is_full = match fault.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => true,
                ErrorKind::Other => !has_room().await?,
                _ => false,
            };
            if !is_full {
                return Err(fault);
            }
            tracing::error!(
                "node {node} steps aside, as its disk is full ({fault}); free some space, and it will return by itself"
            );
            loop {
                tokio::time::sleep(ROOM_CHECK).await;
                if has_room().await? {
                    break;
                }
            }
            let restart = async {
                offload(storage, move |disk| disk.open(node)).await?;
                self.disk.take_fault();
                self.start().await
            };
            fault = match restart.await {
                Ok(instance) => {
                    tracing::info!("node {node} has room again, and is back");
                    return Ok(instance);
                }
                Err(error) => error,
            };
        }
    }
}
