//! Early hand-over: telling a waiter that it holds before the releases ahead of it are committed.
//!
//! A waiter's place is already committed. Once the owner of every conflicting claim ahead of it has
//! given that claim up, nobody else can hold, whatever becomes of those requests or of this leader.

use std::collections::BTreeMap;

use super::State;
use super::claim::Claim;
use super::locks::{Front, Place};
use super::slab::Slot;
use crate::model::{Acquire, ClaimId, Event, Lock, SessionId, Token};

/// A leader's memo of the give-ups that it has received but not yet applied.
///
/// It only reads the state, and may be dropped at any time. It serves one [`State`]: when that is
/// replaced, call [`settle`](Self::settle) or start afresh.
#[derive(Clone, Debug, Default)]
pub struct HandOver {
    given_up: BTreeMap<Token, Slot>,
    /// Waiters that have been told.
    told: BTreeMap<Token, Slot>,
    /// How far the grant rule gets in each contended queue without the claims that were given up.
    fronts: BTreeMap<Slot, Front>,
    /// The state's count of batches when `fronts` was worked out.
    applied: u64,
}

impl HandOver {
    /// Notes that `session` has given up its claim `id`, and pushes a `Granted` for each waiter that
    /// thereby became the rightful holder.
    pub fn give_up(
        &mut self,
        state: &State,
        session: SessionId,
        id: ClaimId,
        grants: &mut Vec<(SessionId, Event)>,
    ) {
        if self.applied != state.applied {
            self.settle(state, grants);
        }
        let found = state.sessions.find(session).and_then(|slot| state.sessions.claim(slot, id));
        let Some(slot) = found else { return };
        let claim = &state.claims[slot];
        // A minimum hold outlasts the give-up. A detached claim can be extended through its handle
        // or taken over by a replay, so its asker does not speak for it.
        let terms = claim.terms();
        if claim.permits().is_some() || terms.hold_us.is_some() || terms.handle.is_some() {
            return;
        }
        self.given_up.insert(claim.token, slot);
        let mut cleared = Vec::new();
        advance(&mut self.fronts, &self.given_up, state, claim, &mut cleared);
        self.tell(state, cleared, grants);
    }

    /// Catches up with an applied batch: forgets what has ended, and pushes a `Granted` for each
    /// rightful holder that the batch brought.
    pub fn settle(&mut self, state: &State, grants: &mut Vec<(SessionId, Event)>) {
        let live = |token: Token, slot| state.claims.get(slot).filter(|claim| claim.token == token);
        self.applied = state.applied;
        self.given_up.retain(|token, slot| live(*token, *slot).is_some());
        self.told.retain(|token, slot| live(*token, *slot).is_some_and(|claim| !claim.holds()));
        self.fronts.clear();
        let mut cleared = Vec::new();
        for slot in self.given_up.values() {
            advance(&mut self.fronts, &self.given_up, state, &state.claims[*slot], &mut cleared);
        }
        self.tell(state, cleared, grants);
    }

    /// The waiters that have been told, and that the state does not yet show as holders.
    pub fn told(&self) -> impl Iterator<Item = Token> {
        self.told.keys().copied()
    }

    /// Whether `token` is one of [those](Self::told).
    pub fn has_told(&self, token: Token) -> bool {
        self.told.contains_key(&token)
    }

    fn tell(
        &mut self,
        state: &State,
        mut cleared: Vec<(Token, Slot)>,
        grants: &mut Vec<(SessionId, Event)>,
    ) {
        cleared.sort_unstable();
        cleared.dedup();
        for (token, slot) in cleared {
            let claim = &state.claims[slot];
            if claim.may_receive_early()
                && state.queues.places_from(claim.seat).all(|place| self.is_clear(state, place))
                && let Some(session) = claim.session.map(|slot| &state.sessions.records[slot])
                && session.ending.is_none()
                && self.told.insert(token, slot).is_none()
            {
                grants.push((session.id, Event::Granted(claim.id, state.grant_of(claim))));
            }
        }
    }

    fn is_clear(&self, state: &State, place: &Place) -> bool {
        let token = |place: &Place| state.claims[place.claim].token;
        let is_behind = |front: &Front| {
            front.blocked.is_none_or(|blocked| token(place) < token(&state.queues.places[blocked]))
        };
        place.clear || self.fronts.get(&place.queue).is_some_and(is_behind)
    }
}

/// With this many waiters, a lock can pass on for a while without any new entry.
const CROWD: usize = 16;

impl State {
    /// Whether a crowd waits for one of the locks of `session`'s claim `id`.
    pub fn is_crowded(&self, session: SessionId, id: ClaimId) -> bool {
        let claim = self.sessions.find(session).and_then(|slot| self.sessions.claim(slot, id));
        claim.is_some_and(|slot| self.has_crowd(self.claims[slot].locks()))
    }

    /// Whether `acquire` would wait behind a crowd.
    pub fn would_queue_far_back(&self, acquire: &Acquire) -> bool {
        acquire.wait && !self.followers.is_empty() && self.has_crowd(acquire.target.locks())
    }

    fn has_crowd(&self, locks: &[Lock]) -> bool {
        locks.iter().any(|lock| self.queues.find(&lock.key).is_some_and(|it| it.waiting() >= CROWD))
    }
}

/// Runs the grant rule on the queues of `claim`, and collects the claims whose places it clears.
fn advance(
    fronts: &mut BTreeMap<Slot, Front>,
    given_up: &BTreeMap<Token, Slot>,
    state: &State,
    claim: &Claim,
    cleared: &mut Vec<(Token, Slot)>,
) {
    let gone = |slot| given_up.contains_key(&state.claims[slot].token);
    for place in state.queues.places_from(claim.seat) {
        let committed = state.queues.of(place).front;
        if committed.blocked.is_some() {
            let front = fronts.entry(place.queue).or_insert(committed);
            while let Some(slot) = state.queues.next_clear(front, gone) {
                let claim = state.queues.places[slot].claim;
                cleared.push((state.claims[claim].token, claim));
            }
        }
    }
}
