//! The state, and all that must change in step with it, under one lock.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::queue::Queue;
use super::routes::Routes;
use super::stats::Record;
use super::watchers::Watchers;
use crate::model::{Batch, ClaimRef, Event, Leadership, Request, SessionId};
use crate::state::{HandOver, Meter, Output, State};
use crate::wire::Frame;

/// What a log applies its entries to.
#[derive(Clone, Default)]
pub(crate) struct Machine(Arc<Shared>);

#[derive(Default)]
struct Shared {
    core: Mutex<Core>,
    /// Wakes the proposer.
    queued: Notify,
    /// Wakes readers that wait for hand-overs.
    applied: Notify,
}

#[derive(Default)]
pub(super) struct Core {
    pub state: State,
    pub watchers: Watchers,
    /// Present while this node leads.
    pub office: Option<Office>,
    pub meter: Option<Box<Meter>>,
    pub record: Record,
}

/// What only a leader has. None of it is replicated: clients resend what is dropped with it.
#[derive(Default)]
pub(super) struct Office {
    pub queue: Queue,
    pub routes: Routes,
    hand_over: HandOver,
    /// Empty between calls; kept for its capacity.
    events: Vec<(SessionId, Event)>,
}

impl Machine {
    /// Applies a committed entry, which `leadership` wrote, and tells whoever is listening.
    pub fn apply(&self, leadership: Leadership, batch: Batch) {
        let Core { state, watchers, office, meter, .. } = &mut *self.lock();
        let mut output = Output {
            events: office.as_mut().map(|office| std::mem::take(&mut office.events)),
            changes: watchers.any().then(Vec::new),
            // Only a leader counts, or a replay would, and a sum over the nodes would count thrice.
            meter: office.is_some().then(|| meter.take().unwrap_or_default()),
        };
        state.apply(leadership, batch, &mut output);
        if output.meter.is_some() {
            *meter = output.meter;
        }
        if let (Some(office), Some(mut events)) = (office, output.events) {
            office.hand_over.settle(state, &mut events);
            office.routes.deliver(&mut events);
            office.events = events;
            self.0.applied.notify_waiters();
        }
        if let Some(changes) = output.changes {
            watchers.deliver(changes);
        }
    }

    /// The state as it now stands, for a checkpoint. This is quick whatever its size.
    #[cfg(feature = "node")]
    pub fn freeze(&self) -> crate::state::Frozen {
        self.lock().state.freeze()
    }

    /// Replaces the state with a checkpoint's.
    #[cfg(feature = "node")]
    pub fn restore(&self, state: State) {
        let mut core = self.lock();
        core.watchers.end_all();
        let replaced = std::mem::replace(&mut core.state, state);
        drop(core);
        drop(replaced);
    }

    /// Starts an office afresh if this node `leads`, and otherwise closes it.
    pub(super) fn reset_office(&self, leads: bool) {
        self.lock().office = leads.then(Office::default);
        self.0.applied.notify_waiters();
    }

    /// Resolves once the state shows the early hand-overs that have been made so far.
    pub(super) async fn hand_overs_applied(&self) {
        let mut told: Vec<_> =
            self.lock().office.iter().flat_map(|it| it.hand_over.told()).collect();
        while !told.is_empty() {
            let applied = self.0.applied.notified();
            {
                let Some(office) = &self.lock().office else { return };
                told.retain(|token| office.hand_over.has_told(*token));
            }
            if !told.is_empty() {
                applied.await;
            }
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Core> {
        self.0.core.lock()
    }

    pub(super) fn queued(&self) -> &Notify {
        &self.0.queued
    }
}

impl Office {
    /// Queues a frame, and at once tells any waiter that its give-ups make the rightful holder.
    /// Returns whether the proposer needs waking.
    pub fn receive(&mut self, state: &State, session: SessionId, frame: Frame) -> bool {
        let mut may_linger = frame.renewal.is_none() && frame.recheck.is_empty() && !frame.close;
        for request in &frame.requests {
            let told = self.events.len();
            if let Request::GiveUp { claim: ClaimRef::Own(claim), .. } = request {
                self.hand_over.give_up(state, session, *claim, &mut self.events);
            }
            may_linger = may_linger
                && match request {
                    Request::GiveUp { .. } => self.events.get(told).is_some_and(|(heir, event)| {
                        matches!(event, Event::Granted(id, _) if state.is_crowded(*heir, *id))
                    }),
                    Request::Acquire(acquire) => state.would_queue_far_back(acquire),
                    _ => false,
                };
        }
        self.routes.deliver(&mut self.events);
        let was_empty = self.queue.is_empty();
        let bytes = self.queue.push_frame(session, frame, may_linger);
        self.routes.charge(session, bytes);
        was_empty || !may_linger
    }
}
