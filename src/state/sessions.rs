//! Sessions: their life, and applying their requests in order, once.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::claim::not_held;
use super::slab::{SharedSlab, Slot};
use super::time::{Due, Timer, micros};
use super::{Output, State, is_sparse, overloaded};
use crate::model::limits::{REQUESTS_UNACKED_MAX, SESSIONS_MAX};
use crate::model::{
    Action, ClaimId, Command, Error, Event, Origin, Reply, Request, RequestNo, Result,
    SESSION_REPLY, SessionId,
};

/// Why a session is over. Its record stays until its last claim has been dealt with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Ending {
    Closed,
    Expired,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Session {
    pub id: SessionId,
    pub origin: Arc<Origin>,
    pub serial: u64,
    pub ttl_us: u64,
    pub deadline_us: u64,
    pub applied: RequestNo,
    pub acked: RequestNo,
    pub ending: Option<Ending>,
    /// Unacknowledged answers, but for those that a live claim gives, and `Done`.
    ///
    /// This and `revoked` are checkpointed as a record per element, and shared with frozen copies.
    #[serde(skip)]
    pub replies: Arc<BTreeMap<RequestNo, Result<Reply>>>,
    /// Revoked claims that it has not given up, whether or not they have ended.
    #[serde(skip)]
    pub revoked: Arc<BTreeSet<ClaimId>>,
}

impl Session {
    pub fn timer(&self) -> Timer {
        Timer { at_us: self.deadline_us, due: Due::Session, serial: self.serial }
    }
}

#[derive(Clone, Default)]
pub(super) struct Sessions {
    pub records: SharedSlab<Session>,
    by_id: HashMap<SessionId, Slot>,
    /// Each session's claims, at its slot's index.
    claims: Vec<BTreeMap<ClaimId, Slot>>,
    ending_count: usize,
}

impl Sessions {
    pub fn open_count(&self) -> usize {
        self.records.len() - self.ending_count
    }

    pub fn find(&self, id: SessionId) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    pub fn claim(&self, session: Slot, id: ClaimId) -> Option<Slot> {
        self.claims[session.index()].get(&id).copied()
    }

    pub fn insert(&mut self, session: Session) -> Slot {
        let id = session.id;
        self.ending_count += usize::from(session.ending.is_some());
        let slot = self.records.insert(session);
        self.by_id.insert(id, slot);
        if self.claims.len() <= slot.index() {
            self.claims.resize_with(slot.index() + 1, BTreeMap::new);
        }
        slot
    }

    fn remove(&mut self, slot: Slot) -> Session {
        let session = self.records.remove(slot);
        self.ending_count -= 1;
        self.claims[slot.index()] = BTreeMap::new();
        self.by_id.remove(&session.id);
        if is_sparse(self.by_id.len(), self.by_id.capacity()) {
            self.by_id.shrink_to_fit();
        }
        session
    }

    pub fn own(&mut self, session: Slot, id: ClaimId, claim: Slot) {
        self.claims[session.index()].insert(id, claim);
    }

    pub fn disown(&mut self, session: Slot, id: ClaimId) {
        self.claims[session.index()].remove(&id);
        let record = &self.records[session];
        // The claim can no longer answer for a duplicate of its acquire.
        if id > record.acked && record.ending.is_none() {
            self.remember(session, id, Err(not_held()));
        }
    }

    pub fn remember(&mut self, session: Slot, number: RequestNo, answer: Result<Reply>) {
        Arc::make_mut(&mut self.records[session].replies).insert(number, answer);
    }

    pub fn list_revoked(&mut self, session: Slot, id: ClaimId) {
        Arc::make_mut(&mut self.records[session].revoked).insert(id);
    }

    pub fn unlist_revoked(&mut self, session: Slot, id: ClaimId) {
        if self.records[session].revoked.contains(&id) {
            Arc::make_mut(&mut self.records[session].revoked).remove(&id);
        }
    }
}

impl State {
    pub(super) fn command(&mut self, command: Command, budget: &mut usize, out: &mut Output) {
        let Command { session: id, action } = command;
        let found = self.sessions.find(id);
        let open = found.filter(|slot| self.sessions.records[*slot].ending.is_none());
        match (action, open) {
            (Action::Open { ttl, origin }, None) if found.is_none() => {
                let answer = self.open_session(id, micros(ttl), origin);
                out.tell(id, || Event::Reply(SESSION_REPLY, answer));
            }
            (_, None) => out.tell(id, || Event::SessionEnded),
            (Action::Open { .. }, Some(slot)) => {
                self.renew(slot);
                out.tell(id, || Event::Reply(SESSION_REPLY, Ok(Reply::Done)));
            }
            (Action::Renew(renewal), Some(slot)) => {
                self.renew(slot);
                let revoked = &self.sessions.records[slot].revoked;
                out.tell(id, || Event::Renewed {
                    renewal,
                    revoked: revoked.iter().copied().collect(),
                });
            }
            (Action::Requests { first, acked, requests }, Some(slot)) => {
                self.requests(slot, first, acked, requests, out);
            }
            (Action::Recheck(claims), Some(slot)) => {
                if let Some(events) = &mut out.events {
                    let news = claims.into_iter().filter_map(|claim| self.news(slot, claim));
                    events.extend(news.map(|event| (id, event)));
                }
            }
            (Action::Close, Some(slot)) => {
                self.set_session_deadline(slot, self.clock.now_us);
                self.end_session(slot, Ending::Closed, budget, out);
            }
        }
    }

    fn open_session(&mut self, id: SessionId, ttl_us: u64, origin: Arc<Origin>) -> Result<Reply> {
        if self.sessions.records.len() >= SESSIONS_MAX {
            return Err(overloaded(SESSIONS_MAX, "sessions"));
        }
        let session = Session {
            id,
            origin,
            serial: self.clock.serial(),
            ttl_us,
            deadline_us: self.clock.after(ttl_us),
            applied: 0,
            acked: 0,
            ending: None,
            replies: Arc::default(),
            revoked: Arc::default(),
        };
        self.timers.insert(session.timer(), self.sessions.insert(session));
        Ok(Reply::Done)
    }

    fn renew(&mut self, slot: Slot) {
        self.set_session_deadline(slot, self.clock.after(self.sessions.records[slot].ttl_us));
    }

    fn set_session_deadline(&mut self, slot: Slot, at_us: u64) {
        let session = &mut self.sessions.records[slot];
        self.timers.remove(&session.timer());
        session.deadline_us = at_us;
        self.timers.insert(session.timer(), slot);
    }

    /// Makes every session overdue. All are marked first, so that none passes a key to another.
    pub(super) fn doom_sessions(&mut self) {
        let slots: Vec<_> = self.sessions.by_id.values().copied().collect();
        for slot in slots {
            self.set_session_deadline(slot, self.clock.now_us);
            self.sessions.records[slot].ending = Some(Ending::Expired);
        }
        self.sessions.ending_count = self.sessions.records.len();
    }

    pub(super) fn expire_session(&mut self, slot: Slot, budget: &mut usize, out: &mut Output) {
        let ending = self.sessions.records[slot].ending.unwrap_or(Ending::Expired);
        self.end_session(slot, ending, budget, out);
    }

    /// Ends as many of its claims as `budget` allows. Its overdue timer brings the rest back here.
    fn end_session(&mut self, slot: Slot, ending: Ending, budget: &mut usize, out: &mut Output) {
        let session = &mut self.sessions.records[slot];
        if session.ending.replace(ending).is_none() {
            self.sessions.ending_count += 1;
            out.count(|meter| meter.session_expiries += u64::from(ending == Ending::Expired));
            out.tell(session.id, || Event::SessionEnded);
        }
        // Newest first, so that its holders do not pass their keys to its own waiters.
        while let Some((_, &claim)) = self.sessions.claims[slot.index()].last_key_value() {
            self.orphan(claim, ending, budget, out);
            if *budget == 0 {
                return;
            }
        }
        self.timers.remove(&self.sessions.remove(slot).timer());
    }

    fn requests(
        &mut self,
        slot: Slot,
        first: RequestNo,
        acked: RequestNo,
        requests: Vec<Request>,
        out: &mut Output,
    ) {
        let session = &mut self.sessions.records[slot];
        let (id, mut applied) = (session.id, session.applied);
        let acked = acked.clamp(session.acked, applied);
        session.acked = acked;
        while session.replies.first_key_value().is_some_and(|(number, _)| *number <= acked) {
            Arc::make_mut(&mut session.replies).pop_first();
        }
        for (number, request) in (first..=RequestNo::MAX).zip(requests) {
            if number <= acked {
                continue;
            }
            let answer = if number <= applied {
                self.sessions.records[slot].replies.get(&number).cloned()
            } else if let Err(error) = check_turn(number, applied, acked) {
                out.tell(id, || Event::Reply(SESSION_REPLY, Err(error)));
                break;
            } else {
                applied = number;
                let answer = self.request(slot, number, request, out).transpose();
                out.count(|meter| meter.answered(answer.as_ref()));
                if let Some(answer) = answer.as_ref().filter(|a| !matches!(a, Ok(Reply::Done))) {
                    self.sessions.remember(slot, number, answer.clone());
                }
                answer
            };
            if out.events.is_some() {
                let answer = answer.unwrap_or_else(|| match self.sessions.claim(slot, number) {
                    Some(claim) => self.standing(claim, out),
                    None => Ok(Reply::Done),
                });
                out.tell(id, || Event::Reply(number, answer));
            }
        }
        self.sessions.records[slot].applied = applied;
    }

    /// Applies a request. No reply means that it made a claim, whose standing is the answer.
    pub(super) fn request(
        &mut self,
        session: Slot,
        number: RequestNo,
        request: Request,
        out: &mut Output,
    ) -> Result<Option<Reply>> {
        match request {
            Request::Acquire(acquire) => return self.acquire(session, number, acquire, out),
            Request::GiveUp { claim, unused } => self.give_up(session, claim, unused, out),
            Request::Extend { claim, lease } => self.extend(session, claim, micros(lease)),
            Request::Downgrade(id) => self.downgrade(session, id, out),
            Request::Revoke { key, token, force } => Ok(self.revoke(&key, token, force, out)),
            Request::SetLimits { key, limits } => self.set_limits(key, limits.map(Arc::from), out),
            Request::Stock(write) => self.write_stock(*write, out),
            Request::Once(id, request) => return self.once(session, number, id, *request, out),
            Request::Shed => Err(Error::shed()),
        }
        .map(Some)
    }
}

fn check_turn(number: RequestNo, applied: RequestNo, acked: RequestNo) -> Result<()> {
    let next = applied + 1;
    if number > next {
        return Err(Error::unavailable(format!(
            "request {number} came before request {next}; send again from there"
        )));
    }
    if number - acked > REQUESTS_UNACKED_MAX as u64 {
        return Err(overloaded(REQUESTS_UNACKED_MAX, "unacknowledged requests"));
    }
    Ok(())
}
