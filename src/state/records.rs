//! The state as a set of small records: freezing it, its digest, and loading it back.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::State;
use super::claim::{Claim, Phase};
use super::request_ids::{Outcome, Remembered};
use super::sessions::Session;
use super::slab::SharedSlab;
use super::stock::Booking;
use super::time::{Clock, TOKEN_MAX};
use crate::model::limits::QUANTITY_MAX;
use crate::model::{
    ClaimId, Error, ErrorKind, Key, Locks, Reply, RequestNo, Result, SemaphoreLimits, SessionId,
    StockLevel, Target,
};

/// One piece of a checkpoint. It is opaque: serialize it, and hand it to [`State::from_records`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record(Part);

// Checkpoints store a part by its position: add new ones at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Part {
    Clock(Clock),
    Session(Session),
    Reply(SessionId, RequestNo, Result<Reply>),
    Revoked(SessionId, ClaimId),
    Claim(Option<SessionId>, Claim),
    Limits(Key, Arc<SemaphoreLimits>),
    Item(StockLevel),
    Booking(Booking),
    RequestId(Remembered),
}

/// The state at one moment. It shares its memory with the live state until that changes.
#[derive(Clone)]
pub struct Frozen {
    pub(super) clock: Clock,
    sessions: SharedSlab<Session>,
    pub(super) claims: SharedSlab<Claim>,
    limits: SharedSlab<(Key, Arc<SemaphoreLimits>)>,
    items: SharedSlab<StockLevel>,
    bookings: SharedSlab<Booking>,
    request_ids: SharedSlab<Remembered>,
}

/// A hash that is the same on every platform and in every build, which `std::hash` is not.
pub(super) fn hash(value: &impl Serialize) -> u128 {
    hash_in(&mut Vec::new(), value)
}

fn hash_in(buffer: &mut Vec<u8>, value: &impl Serialize) -> u128 {
    buffer.clear();
    bincode::serde::encode_into_std_write(value, buffer, bincode::config::standard())
        .expect("plain data encodes into memory");
    xxh3_128(buffer)
}

impl Frozen {
    /// All its records, in no particular order.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let sessions = self.sessions.values().flat_map(|session| {
            let replies = session.replies.iter();
            let bare =
                Session { replies: Arc::default(), revoked: Arc::default(), ..session.clone() };
            (replies.map(|(number, answer)| Part::Reply(session.id, *number, answer.clone())))
                .chain(session.revoked.iter().map(|id| Part::Revoked(session.id, *id)))
                .chain([Part::Session(bare)])
        });
        let claims = self.claims.values().map(|claim| {
            Part::Claim(claim.session.map(|slot| self.sessions[slot].id), claim.clone())
        });
        ([Part::Clock(self.clock.clone())].into_iter())
            .chain(sessions)
            .chain(claims)
            .chain(self.limits.values().map(|(key, set)| Part::Limits(key.clone(), set.clone())))
            .chain(self.items.values().cloned().map(Part::Item))
            .chain(self.bookings.values().cloned().map(Part::Booking))
            .chain(self.request_ids.values().cloned().map(Part::RequestId))
            .map(Record)
    }

    /// A digest that is equal on replicas that have applied the same entries. It reads every record.
    pub fn digest(&self) -> u128 {
        Record::digest(self.records())
    }
}

impl Record {
    /// The digest of a state's records, whatever their order.
    pub fn digest(records: impl Iterator<Item = Self>) -> u128 {
        let mut buffer = Vec::new();
        let hashes = records.map(|Record(part)| match &part {
            // Replicas of different builds may word an error differently.
            Part::Reply(session, number, Err(error)) => {
                let facts = (error.label(), error.blocker(), error.shortage());
                hash_in(&mut buffer, &("error", session, number, facts))
            }
            part => hash_in(&mut buffer, part),
        });
        hashes.fold(0, u128::wrapping_add)
    }
}

fn damaged(fault: &str) -> Error {
    Error::new(ErrorKind::Storage, format!("the saved state is inconsistent: {fault}"))
}

fn ensure(is_sound: bool, fault: &str) -> Result<()> {
    if is_sound { Ok(()) } else { Err(damaged(fault)) }
}

impl State {
    /// The state as it is now. This costs a pointer for every thousand records.
    pub fn freeze(&self) -> Frozen {
        Frozen {
            clock: self.clock.clone(),
            sessions: self.sessions.records.clone(),
            claims: self.claims.clone(),
            limits: self.semaphores.limits.clone(),
            items: self.stock.items.clone(),
            bookings: self.stock.bookings.clone(),
            request_ids: self.request_ids.records.clone(),
        }
    }

    /// Rebuilds a state from all its records, in any order. Fails as `Storage` if they disagree.
    pub fn from_records(records: impl IntoIterator<Item = Record>) -> Result<Self> {
        let mut state = Self::default();
        let (mut clocks, mut claims, mut bookings) = (Vec::new(), Vec::new(), Vec::new());
        let (mut replies, mut revoked, mut serials) = (Vec::new(), Vec::new(), Vec::new());
        for Record(part) in records {
            match part {
                Part::Clock(clock) => clocks.push(clock),
                Part::Reply(session, number, answer) => replies.push((session, number, answer)),
                Part::Revoked(session, id) => revoked.push((session, id)),
                Part::Claim(session, claim) => claims.push((session, claim)),
                Part::Booking(booking) => bookings.push(booking),
                Part::Session(session) => {
                    ensure(state.sessions.find(session.id).is_none(), "a session appears twice")?;
                    let is_sound = session.acked <= session.applied && session.applied < 1 << 63;
                    ensure(is_sound, "a session's request numbers are out of range")?;
                    serials.push(session.serial);
                    state.timers.insert(session.timer(), state.sessions.insert(session));
                }
                Part::Limits(key, limits) => {
                    ensure(state.semaphores.find(&key).is_none(), "a limit appears twice")?;
                    state.semaphores.set_limits(&key, Some(limits));
                }
                Part::Item(level) => {
                    let total = level.available.saturating_add(level.reserved);
                    ensure(total <= QUANTITY_MAX, "an item's counts are out of range")?;
                    ensure(!state.stock.by_key.contains_key(&level.key), "an item appears twice")?;
                    state.stock.insert_item(level);
                }
                Part::RequestId(record) => {
                    let is_new = !state.request_ids.by_id.contains_key(&record.id);
                    ensure(is_new, "a request id appears twice")?;
                    serials.push(record.serial);
                    state.request_ids.insert(record, &mut state.timers);
                }
            }
        }
        [state.clock] = clocks.try_into().map_err(|_| damaged("it needs exactly one clock"))?;
        let Clock { last_token, last_serial, .. } = state.clock;
        ensure(last_token <= TOKEN_MAX && last_serial < 1 << 63, "a counter is out of range")?;
        serials.extend(bookings.iter().map(|booking| booking.serial));
        serials.sort_unstable();
        let rising = serials.iter().copied().chain([last_serial + 1]).is_sorted_by(|a, b| a < b);
        ensure(rising, "a serial number is used twice, or was never drawn")?;

        let find = |state: &Self, id| state.sessions.find(id).ok_or_else(|| damaged(NO_SESSION));
        for (session, number, answer) in replies {
            state.sessions.remember(find(&state, session)?, number, answer);
        }
        for (session, id) in revoked {
            state.sessions.list_revoked(find(&state, session)?, id);
        }
        // Queue order is token order.
        claims.sort_unstable_by_key(|(_, claim)| claim.token);
        let tokens = claims.iter().map(|(_, claim)| claim.token).chain([last_token + 1]);
        ensure(tokens.is_sorted_by(|a, b| a < b), "a token is used twice, or was never drawn")?;
        for (session, mut claim) in claims {
            claim.session = session.map(|id| find(&state, id)).transpose()?;
            state.load_claim(claim)?;
        }
        state.load_bookings(bookings)?;
        state.check_loaded()?;
        Ok(state)
    }

    fn load_claim(&mut self, mut claim: Claim) -> Result<()> {
        let (holds, terms) = (claim.holds(), claim.terms());
        let is_owned = match claim.session {
            Some(session) => {
                claim.phase != Phase::Lingering
                    && claim.id <= self.sessions.records[session].applied
                    && self.sessions.claim(session, claim.id).is_none()
            }
            None => holds && terms.origin.is_some() && terms.deadline_us.is_some(),
        };
        ensure(is_owned, "a claim and its session disagree")?;
        let is_fresh = terms.handle.is_none_or(|handle| !self.by_handle.contains_key(&handle));
        ensure(is_fresh, "a handle appears twice")?;
        if let Some(id) = &terms.request_id {
            let record =
                self.request_ids.by_id.get(id).map(|slot| &self.request_ids.records[*slot]);
            let outcome = record.map(|record| &record.outcome);
            let agrees = matches!(outcome, Some(Outcome::Claim(h)) if Some(*h) == terms.handle);
            ensure(agrees, "a claim's request id is missing")?;
        }
        match &claim.target {
            Target::Locks(locks) => {
                let sorted = Locks::new(locks.iter().cloned());
                ensure(sorted.as_ref() == Ok(locks), "a claim's keys are out of order")?;
            }
            Target::Permits(permits) => claim.seat = Some(self.semaphores.enter(permits)),
        }

        let (slot, may_hold) = self.enqueue(claim, holds);
        ensure(holds == may_hold, "a lock's holders and its queue disagree")?;
        let claim = &self.claims[slot];
        if holds && claim.permits().is_none() {
            self.queues.hold(claim.seat);
        }
        if let Some(session) = claim.session {
            self.sessions.own(session, claim.id, slot);
        }
        let terms = claim.terms();
        let may_nest = terms.under.is_empty() || claim.permits().is_none();
        ensure(may_nest, "a claim for permits is nested")?;
        self.timers.extend(claim.timer().map(|timer| (timer, slot)));
        self.by_handle.extend(terms.handle.map(|handle| (handle, slot)));
        self.nested.extend(terms.under.iter().map(|parent| ((*parent, claim.token), slot)));
        Ok(())
    }

    fn load_bookings(&mut self, mut bookings: Vec<Booking>) -> Result<()> {
        let mut reserved: BTreeMap<Key, u64> = BTreeMap::new();
        // Serial numbers are drawn anew on settling, so this is the order of forgetting.
        bookings.sort_unstable_by_key(|booking| booking.serial);
        for booking in bookings {
            ensure(!self.stock.by_id.contains_key(&booking.id), "a reservation appears twice")?;
            let items = &booking.items;
            let is_sound = !items.is_empty() && items.iter().all(|item| item.quantity > 0);
            ensure(is_sound, "a reservation is for nothing")?;
            for item in items.iter().filter(|_| booking.is_open()) {
                let sum = reserved.entry(item.key.clone()).or_default();
                *sum = sum.saturating_add(item.quantity);
            }
            self.insert_booking(booking);
        }
        let mut levels = self.stock.items.values();
        let agrees = levels.all(|level| reserved.remove(&level.key).unwrap_or(0) == level.reserved);
        ensure(agrees && reserved.is_empty(), "the stock and its reservations disagree")
    }

    fn check_loaded(&mut self) -> Result<()> {
        for record in self.request_ids.records.values() {
            if let Outcome::Claim(handle) = &record.outcome {
                let claim = self.by_handle.get(handle).map(|slot| &self.claims[*slot]);
                let id = claim.and_then(|claim| claim.terms().request_id.as_ref());
                ensure(id == Some(&record.id), "a request id's claim is missing")?;
            }
        }
        let semaphores: Vec<_> = self.semaphores.by_key.values().copied().collect();
        let is_settled = semaphores.into_iter().all(|slot| self.semaphores.admit(slot).is_none());
        ensure(is_settled, "a semaphore has room for a claim that waits")
    }
}

const NO_SESSION: &str = "a record's session is missing";
