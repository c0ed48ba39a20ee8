//! A node's service to clients, written once over any [`Log`].
//!
//! Frames from session streams wait in the [`queue`]. The [`proposer`] closes all that wait into one
//! batch. The log hands each committed batch to the [`Machine`], which applies it and puts the events
//! on the sessions' [`routes`]. A follower's [`front`] passes streams and queries on to the leader.

mod front;
mod log;
mod machine;
mod memory;
mod proposer;
mod queue;
mod routes;
mod stats;
mod stream;
#[cfg(test)]
mod tests;
mod watchers;

use std::sync::Arc;

use tokio::sync::watch;

#[cfg(feature = "node")]
pub(crate) use self::log::Standing;
pub(crate) use self::log::{Leader, Log};
pub(crate) use self::machine::Machine;
pub(crate) use self::memory::MemoryLog;
use crate::clock::Clock;
use crate::wire::Link;

/// A handle on a node's service.
#[derive(Clone)]
pub(crate) struct Service {
    machine: Machine,
    log: Arc<dyn Log>,
    /// The log's leader, published only once the machine is ready to act on it.
    leader: watch::Receiver<Leader>,
    last_survey: stats::LastSurvey,
}

impl Service {
    /// The service over `log`, which applies to `machine`, and the task that runs it. Dropping that
    /// task ends every stream.
    pub fn new(
        machine: Machine,
        log: Arc<dyn Log>,
        clock: Arc<dyn Clock>,
    ) -> (Self, impl Future<Output = ()> + Send + 'static) {
        let (publish, leader) = watch::channel(Leader::Unknown);
        let proposer = proposer::Proposer::new(machine.clone(), log.clone(), clock, publish);
        (Self { machine, log, leader, last_survey: Arc::default() }, proposer.run())
    }

    /// The link for clients.
    pub fn link(&self) -> Arc<dyn Link> {
        Arc::new(front::Front { service: self.clone(), forwards: true })
    }

    /// The link for what another node has passed on. It is answered here or not at all.
    #[cfg(feature = "node")]
    pub fn forwarded_link(&self) -> Arc<dyn Link> {
        Arc::new(front::Front { service: self.clone(), forwards: false })
    }

    /// This node's own view of the members, at once. It leaves `quorum` and the counts unset.
    #[cfg(feature = "node")]
    pub fn view(&self) -> crate::model::Status {
        self.log.status()
    }

    /// How far this node has come, unless it is out of service.
    #[cfg(feature = "node")]
    pub fn standing(&self) -> Option<Standing> {
        self.log.standing()
    }

    /// One page of the keys of some `kinds`, from this node's own copy of the state.
    #[cfg(feature = "node")]
    pub fn page(
        &self,
        kinds: &[crate::model::Kind],
        prefix: &str,
        after: Option<&(crate::model::Key, crate::model::Kind)>,
        limit: usize,
    ) -> crate::model::Page {
        self.machine.lock().state.page(kinds, prefix, after, limit)
    }

    /// Who leads. It closes when the service stops.
    #[cfg(feature = "node")]
    pub fn leader(&self) -> watch::Receiver<Leader> {
        self.leader.clone()
    }
}
