//! Making a claim, or taking an earlier one over by replaying its request id.

use super::claim::{Claim, Phase, Terms, not_held, revoked};
use super::request_ids::Outcome;
use super::slab::Slot;
use super::time::micros;
use super::{Output, State, overloaded, records};
use crate::model::limits::{PLACES_MAX, WAITERS_PER_KEY_MAX, WAITERS_PER_TENANT_MAX};
use crate::model::{
    Acquire, ClaimId, ClaimRef, Error, ErrorKind, Event, Happened, Reply, Result, Target, Token,
};

impl State {
    /// Makes the claim `id`. There is a reply only if it was turned away.
    pub(super) fn acquire(
        &mut self,
        session: Slot,
        id: ClaimId,
        acquire: Acquire,
        out: &mut Output,
    ) -> Result<Option<Reply>> {
        self.check_open()?;
        let mut remembered = None;
        if let Some(detach) = &acquire.detach {
            if let Some(request_id) = &detach.request_id {
                // A retry has another handle, and may have less time left to wait.
                let Acquire { target, lease, hold_at_least, label, .. } = &acquire;
                let payload = records::hash(&("acquire", target, lease, hold_at_least, label));
                match self.request_ids.recall(request_id, payload)? {
                    Some(Outcome::Claim(handle)) => {
                        return self.take_over(self.by_handle[handle], session, id, acquire, out);
                    }
                    Some(_) => return Err(not_held()),
                    None => remembered = Some((request_id.clone(), payload, detach.handle)),
                }
            }
            if self.by_handle.contains_key(&detach.handle) {
                return Err(Error::invalid("the handle is in use; each claim needs a fresh one"));
            }
        }

        let Acquire { target, wait, lease, hold_at_least, label, under, detach } = acquire;
        let (lease_us, hold_us) = (lease.map(micros), hold_at_least.map(micros));
        let mut terms = Terms { label, lease_us, hold_us, ..Terms::default() };
        self.clock.note_term(hold_us);
        if let Some(detach) = detach {
            self.clock.note_term(lease_us);
            terms.handle = Some(detach.handle);
            terms.request_id = detach.request_id;
            terms.origin = detach.origin;
        }
        let (slot, holds) = self.join(session, id, target, terms)?;
        if !holds && let Some(refusal) = self.start_waiting(slot, session, wait, &under).transpose()
        {
            // It is last in every queue, so nobody else is the wiser.
            self.withdraw(slot, out);
            return refusal.map(Some);
        }

        let claim = &self.claims[slot];
        self.clock.last_token = claim.token;
        self.sessions.own(session, id, slot);
        self.by_handle.extend(claim.terms().handle.map(|handle| (handle, slot)));
        if let Some((request_id, payload, handle)) = remembered {
            let (clock, timers) = (&mut self.clock, &mut self.timers);
            self.request_ids.remember(request_id, payload, Outcome::Claim(handle), clock, timers);
        }
        if holds {
            self.start_holding(slot, out);
        } else {
            self.report(slot, Happened::Queued, out);
        }
        Ok(None)
    }

    /// Puts a new claim at the end of its queues, and says whether it may hold at once.
    fn join(
        &mut self,
        session: Slot,
        id: ClaimId,
        target: Target,
        terms: Terms,
    ) -> Result<(Slot, bool)> {
        let token = self.clock.next_token().ok_or_else(|| {
            Error::new(ErrorKind::Overloaded, "the cluster has used every token below 2^53")
        })?;
        let mut claim = Claim {
            token,
            id,
            target,
            phase: Phase::Waiting,
            revoked: false,
            since_us: self.clock.now_us,
            judged_by: 0,
            terms: (terms != Terms::default()).then(|| Box::new(terms)),
            session: Some(session),
            seat: None,
            blocked_keys: 0,
        };
        let places = self.queues.places.len() + self.semaphores.claim_count;
        if places + claim.place_count() > PLACES_MAX {
            return Err(overloaded(PLACES_MAX, "held and awaited keys"));
        }
        let mut room = None;
        if let Target::Permits(permits) = &claim.target {
            self.semaphores.check(permits)?;
            let tenant = self.semaphores.enter(permits);
            room = self.semaphores.room_for(tenant, permits);
            claim.seat = Some(tenant);
            claim.judged_by = room.unwrap_or(0);
        }
        Ok(self.enqueue(claim, room.is_some()))
    }

    /// Stores a claim, which must have the largest token yet, and says whether it may hold. A claim
    /// for permits comes with its tenant for a seat, and is told whether it `has_permits`.
    pub(super) fn enqueue(&mut self, claim: Claim, has_permits: bool) -> (Slot, bool) {
        let slot = self.claims.insert(claim);
        let claim = &mut self.claims[slot];
        if let Some(permits) = claim.permits() {
            self.semaphores.seat(claim.seat(), slot, claim.token, permits, has_permits);
            return (slot, has_permits);
        }
        let joined = self.queues.join(slot, claim.locks());
        claim.seat = joined.seat;
        claim.blocked_keys = joined.blocked_keys;
        if joined.follows {
            self.followers.insert(claim.token, slot);
        }
        (slot, joined.blocked_keys == 0)
    }

    /// Lets a new claim wait, or gives the reply or error that turns it away.
    fn start_waiting(
        &mut self,
        slot: Slot,
        session: Slot,
        wait: bool,
        under: &[ClaimId],
    ) -> Result<Option<Reply>> {
        if !wait {
            return Ok(Some(Reply::Blocked(self.blocker(&self.claims[slot]))));
        }
        self.check_queue_lengths(&self.claims[slot])?;
        let under = self.check_nesting(slot, session, under)?;
        self.nest(slot, under);
        Ok(None)
    }

    fn check_queue_lengths(&self, claim: &Claim) -> Result<()> {
        let crowded = match claim.permits() {
            Some(permits) => {
                let (all, of_tenant) = self.semaphores.waiting(claim.seat());
                if let Some(tenant) = &permits.tenant
                    && of_tenant > WAITERS_PER_TENANT_MAX
                {
                    let what = format_args!("waiters of {tenant:?} on {:?}", permits.key);
                    return Err(overloaded(WAITERS_PER_TENANT_MAX, what));
                }
                (all > WAITERS_PER_KEY_MAX).then_some(&permits.key)
            }
            None => (claim.locks().iter().zip(self.queues.places_from(claim.seat)))
                .find(|(_, place)| self.queues.of(place).waiting() > WAITERS_PER_KEY_MAX)
                .map(|(lock, _)| &lock.key),
        };
        match crowded {
            Some(key) => Err(overloaded(WAITERS_PER_KEY_MAX, format_args!("waiters on {key:?}"))),
            None => Ok(()),
        }
    }

    /// Replaces the claims that a claim waits under.
    pub(super) fn nest(&mut self, slot: Slot, under: Vec<Token>) {
        if under.is_empty() && self.claims[slot].terms().under.is_empty() {
            return;
        }
        let claim = &mut self.claims[slot];
        let token = claim.token;
        let terms = claim.terms_mut();
        for parent in std::mem::replace(&mut terms.under, under) {
            self.nested.remove(&(parent, token));
        }
        self.nested.extend(terms.under.iter().map(|parent| ((*parent, token), slot)));
    }

    /// Gives a detached claim, held or waiting, to the replay of the request that made it.
    fn take_over(
        &mut self,
        slot: Slot,
        session: Slot,
        id: ClaimId,
        replay: Acquire,
        out: &mut Output,
    ) -> Result<Option<Reply>> {
        let claim = &self.claims[slot];
        if claim.revoked {
            return Err(revoked(ErrorKind::NotHeld));
        }
        let waits = !claim.holds();
        if waits && replay.wait {
            let under = self.check_nesting(slot, session, &replay.under)?;
            self.nest(slot, under);
        }
        self.tell_owner(&self.claims[slot], out, |id| {
            let message = "a retry with the same request id took the claim over";
            Event::Ended(id, Error::new(ErrorKind::NotHeld, message))
        });
        self.unlink(slot);
        self.sessions.own(session, id, slot);
        let claim = &mut self.claims[slot];
        (claim.session, claim.id) = (Some(session), id);
        claim.terms_mut().is_untaken = false;
        claim.terms_mut().origin = replay.detach.and_then(|detach| detach.origin);
        if waits && !replay.wait {
            return self.give_up(session, ClaimRef::Own(id), true, out).map(Some);
        }
        Ok(None)
    }
}
