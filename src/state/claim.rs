//! A claim's record, and how it is described to its owner and to others.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::slab::Slot;
use super::time::{Due, Timer};
use super::{Output, State};
use crate::model::{
    Blocker, Change, ClaimId, ClaimInfo, Error, ErrorKind, Event, Grant, Handle, Happened, Key,
    Kind, Lock, Mode, Name, Obstacle, Origin, Permits, Reply, RequestId, Result, Rival, Target,
    Token,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Waiting,
    Held,
    /// Its owner is gone, and only its minimum hold keeps it.
    Lingering,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Claim {
    pub token: Token,
    pub id: ClaimId,
    pub target: Target,
    pub phase: Phase,
    pub revoked: bool,
    /// When it joined the queues or, once it holds, when it was granted.
    pub since_us: u64,
    /// The capacity that a held semaphore claim was judged by.
    pub judged_by: u32,
    pub terms: Option<Box<Terms>>,
    /// The session that knows it as `id`.
    #[serde(skip)]
    pub session: Option<Slot>,
    /// A lock claim's first place, or a semaphore claim's tenant.
    #[serde(skip)]
    pub seat: Option<Slot>,
    /// On how many of its locks an earlier claim conflicts with it.
    #[serde(skip)]
    pub blocked_keys: u16,
}

/// What a plain claim does without, kept apart so that it takes neither room nor an allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub label: Option<Name>,
    pub lease_us: Option<u64>,
    pub hold_us: Option<u64>,
    /// When its lease, its revocation or its minimum hold ends it.
    pub deadline_us: Option<u64>,
    /// The claims that it is made under, while it waits.
    pub under: Vec<Token>,
    pub handle: Option<Handle>,
    /// It has a handle and was granted after a wait, which its asker may have given up on unheard.
    /// It detaches only once an extend or a replay shows that somebody took the grant.
    pub is_untaken: bool,
    pub request_id: Option<RequestId>,
    /// Who asked, if its session does not say.
    pub origin: Option<Arc<Origin>>,
}

static NO_TERMS: Terms = Terms {
    label: None,
    lease_us: None,
    hold_us: None,
    deadline_us: None,
    under: Vec::new(),
    handle: None,
    is_untaken: false,
    request_id: None,
    origin: None,
};

pub(super) fn not_held() -> Error {
    static ERROR: LazyLock<Error> =
        LazyLock::new(|| Error::new(ErrorKind::NotHeld, "the claim has ended"));
    ERROR.clone()
}

/// News of a revoke, as `Lost`, or the refusal of a request on a revoked claim, as `NotHeld`.
pub(super) fn revoked(kind: ErrorKind) -> Error {
    Error::new(kind, "the claim was revoked")
}

impl Claim {
    pub fn terms(&self) -> &Terms {
        self.terms.as_deref().unwrap_or(&NO_TERMS)
    }

    pub fn terms_mut(&mut self) -> &mut Terms {
        self.terms.get_or_insert_default()
    }

    pub fn holds(&self) -> bool {
        self.phase != Phase::Waiting
    }

    pub fn is_detached(&self) -> bool {
        self.holds() && self.terms().handle.is_some() && !self.terms().is_untaken
    }

    /// Whether it may be told early that it holds: only its owner or its session can then end it.
    pub fn may_receive_early(&self) -> bool {
        let terms = self.terms();
        self.permits().is_none()
            && !self.revoked
            && terms.lease_us.is_none()
            && terms.hold_us.is_none()
    }

    pub fn locks(&self) -> &[Lock] {
        self.target.locks()
    }

    pub fn permits(&self) -> Option<&Permits> {
        self.target.permits()
    }

    pub fn mode_on(&self, key: &Key) -> Option<Mode> {
        let locks = self.locks();
        locks.binary_search_by(|lock| lock.key.cmp(key)).ok().map(|index| locks[index].mode)
    }

    pub fn keys(&self) -> impl Iterator<Item = (&Key, Kind)> {
        let locks = self.locks().iter().map(|lock| (&lock.key, Kind::Lock));
        locks.chain(self.permits().map(|permits| (&permits.key, Kind::Semaphore)))
    }

    /// How many queues it stands in.
    pub fn place_count(&self) -> usize {
        self.locks().len().max(1)
    }

    pub fn seat(&self) -> Slot {
        self.seat.expect("a claim is in its queues from the start")
    }

    pub fn timer(&self) -> Option<Timer> {
        Some(Timer { at_us: self.terms().deadline_us?, due: Due::Claim, serial: self.token })
    }
}

impl State {
    pub(super) fn origin<'a>(&'a self, claim: &'a Claim) -> &'a Arc<Origin> {
        let of_session = || Some(&self.sessions.records[claim.session?].origin);
        let origin = claim.terms().origin.as_ref().or_else(of_session);
        origin.expect("a claim takes its origin along when it leaves its session")
    }

    pub(super) fn grant_of(&self, claim: &Claim) -> Grant {
        let terms = claim.terms();
        // Until it is taken it may end with its session, so none of its lease can be counted on.
        let deadline_us = if terms.is_untaken { Some(0) } else { terms.deadline_us };
        Grant {
            token: claim.token,
            lease_left: deadline_us.map(|at_us| self.clock.until(at_us)),
            handle: terms.handle,
            capacity: claim.permits().map(|_| claim.judged_by),
        }
    }

    /// The event that ended a claim's wait, for an owner that may have missed it.
    pub(super) fn news(&self, session: Slot, id: ClaimId) -> Option<Event> {
        let record = &self.sessions.records[session];
        if record.revoked.contains(&id) {
            return Some(Event::Ended(id, revoked(ErrorKind::Lost)));
        }
        match self.sessions.claim(session, id).map(|slot| &self.claims[slot]) {
            Some(claim) => claim.holds().then(|| Event::Granted(id, self.grant_of(claim))),
            None => (id <= record.applied).then(|| Event::Ended(id, not_held())),
        }
    }

    /// How a claim stands: the answer to its acquire, however often that is sent.
    pub(super) fn standing(&self, slot: Slot, out: &mut Output) -> Result<Reply> {
        let claim = &self.claims[slot];
        if claim.revoked {
            self.tell_owner(claim, out, |id| Event::Ended(id, revoked(ErrorKind::Lost)));
            Err(revoked(ErrorKind::NotHeld))
        } else if claim.holds() {
            Ok(Reply::Held(self.grant_of(claim)))
        } else {
            Ok(Reply::Waiting(self.blocker(claim)))
        }
    }

    /// What keeps a waiting claim waiting.
    pub(super) fn blocker(&self, claim: &Claim) -> Box<Blocker> {
        let (key, obstacle, rival, waiting) = match claim.permits() {
            Some(permits) => {
                let (obstacle, rival) = self.semaphores.obstacle(claim.seat(), permits);
                (&permits.key, obstacle, rival, self.semaphores.waiting(claim.seat()).0)
            }
            None => {
                let mut places = claim.locks().iter().zip(self.queues.places_from(claim.seat));
                let (lock, place) =
                    places.find(|(_, place)| !place.clear).expect("a waiter has a blocked place");
                let rival = self.queues.rival(place, |slot| self.claims[slot].holds());
                (&lock.key, Obstacle::Conflict, rival, self.queues.of(place).waiting())
            }
        };
        let rival = rival.map(|slot| &self.claims[slot]).map(|rival| Rival {
            token: rival.token,
            holds: rival.holds(),
            age: self.clock.since(rival.since_us),
            label: rival.terms().label.clone(),
            origin: self.origin(rival).clone(),
        });
        Box::new(Blocker { key: key.clone(), obstacle, rival, waiting: waiting as u64 - 1 })
    }

    pub(super) fn claim_info(&self, claim: &Claim, key: &Key) -> ClaimInfo {
        let (terms, permits) = (claim.terms(), claim.permits());
        ClaimInfo {
            token: claim.token,
            mode: claim.mode_on(key),
            permits: permits.map(|permits| permits.permits),
            tenant: permits.and_then(|permits| permits.tenant.clone()),
            id: permits.and_then(|permits| permits.id.clone()),
            label: terms.label.clone(),
            origin: self.origin(claim).clone(),
            age: self.clock.since(claim.since_us),
            ends_in: terms.deadline_us.map(|at_us| self.clock.until(at_us)),
            detached: claim.is_detached(),
            revoked: claim.revoked,
            lingering: claim.phase == Phase::Lingering,
        }
    }

    pub(super) fn tell_owner(
        &self,
        claim: &Claim,
        out: &mut Output,
        event: impl FnOnce(ClaimId) -> Event,
    ) {
        if let Some(session) = claim.session.map(|slot| &self.sessions.records[slot])
            && session.ending.is_none()
        {
            out.tell(session.id, || event(claim.id));
        }
    }

    /// Tells watchers what happened to a claim, once for each of its keys.
    pub(super) fn report(&self, slot: Slot, what: Happened, out: &mut Output) {
        let Some(changes) = &mut out.changes else { return };
        let claim = &self.claims[slot];
        changes.extend(claim.keys().map(|(key, kind)| Change {
            key: key.clone(),
            kind,
            what,
            claim: Some(self.claim_info(claim, key)),
            reservation: None,
            level: None,
        }));
    }
}
