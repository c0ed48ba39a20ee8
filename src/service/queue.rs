//! Commands that wait for the next batch, and what to turn away when there are too many.

use std::collections::VecDeque;

use crate::model::{Action, Command, Request, SessionId};
use crate::wire::Frame;

/// A batch is closed once it holds this much, by [`Request::bytes_bound`].
const BATCH_BYTES: usize = 512 << 10;
/// With this much waiting, new work is turned away as overloaded: about 40,000 short requests.
const QUEUED_BYTES_MAX: usize = 4 << 20;
/// What a command counts as, apart from its requests.
const COMMAND_BYTES: usize = 64;

/// A command, and what it counts as.
pub(super) struct Queued {
    pub command: Command,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    /// These go first, so that a backlog costs no session.
    renewals: VecDeque<Queued>,
    others: VecDeque<Queued>,
    bytes: usize,
    /// Whether anything here is wanted in the log at once.
    is_urgent: bool,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.renewals.is_empty() && self.others.is_empty()
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent && !self.is_empty()
    }

    /// Queues `action`, and returns what it counts as.
    pub fn push(&mut self, session: SessionId, action: Action) -> usize {
        let bytes = COMMAND_BYTES
            + match &action {
                Action::Requests { requests, .. } => {
                    requests.iter().map(Request::bytes_bound).sum()
                }
                Action::Recheck(claims) => claims.len() * COMMAND_BYTES,
                Action::Open { origin, .. } => origin.host.len(),
                Action::Renew(_) | Action::Close => 0,
            };
        let line =
            if matches!(action, Action::Renew(_)) { &mut self.renewals } else { &mut self.others };
        line.push_back(Queued { command: Command { session, action }, bytes });
        self.bytes += bytes;
        self.is_urgent = true;
        bytes
    }

    /// Queues all that `frame` asks for, and returns what that counts as.
    pub fn push_frame(&mut self, session: SessionId, frame: Frame, may_linger: bool) -> usize {
        let is_urgent = self.is_urgent() || !may_linger;
        let Frame { first, mut requests, acked, recheck, renewal, close } = frame;
        if self.bytes > QUEUED_BYTES_MAX {
            requests
                .iter_mut()
                .filter(|request| request.is_new_work())
                .for_each(|request| *request = Request::Shed);
        }
        let requests =
            (!requests.is_empty()).then_some(Action::Requests { first, acked, requests });
        let recheck = (!recheck.is_empty()).then_some(Action::Recheck(recheck));
        let actions =
            [renewal.map(Action::Renew), recheck, requests, close.then_some(Action::Close)];
        let bytes = actions.into_iter().flatten().map(|action| self.push(session, action)).sum();
        self.is_urgent = is_urgent;
        bytes
    }

    /// Takes one batch's worth.
    pub fn take(&mut self) -> impl Iterator<Item = Queued> {
        let mut taken_bytes = 0;
        std::iter::from_fn(move || {
            if taken_bytes >= BATCH_BYTES {
                return None;
            }
            let queued = self.renewals.pop_front().or_else(|| self.others.pop_front())?;
            taken_bytes += queued.bytes;
            self.bytes -= queued.bytes;
            Some(queued)
        })
    }
}
