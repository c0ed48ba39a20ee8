//! What happens to a claim after it has joined its queues: from its grant to its end.

use std::sync::Arc;

use smallvec::SmallVec;

use super::claim::{Phase, not_held, revoked};
use super::semaphores::check_fit;
use super::sessions::Ending;
use super::slab::Slot;
use super::{Output, State, is_sparse, overloaded};
use crate::model::limits::LIMITED_SEMAPHORES_MAX;
use crate::model::{
    Change, ClaimId, ClaimRef, Error, ErrorKind, Event, Happened, Key, Kind, Lock, Locks, Mode,
    Reply, Result, SemaphoreLimits, Target, Token,
};

/// Claims that one of their locks no longer holds up: a claim appears once for each such lock.
type Cleared = SmallVec<[Slot; 4]>;

impl State {
    pub(super) fn start_holding(&mut self, slot: Slot, out: &mut Output) {
        let claim = &mut self.claims[slot];
        out.count(|meter| meter.granted(claim, self.clock.now_us));
        claim.phase = Phase::Held;
        claim.since_us = self.clock.now_us;
        if claim.permits().is_none() {
            self.queues.hold(claim.seat);
        }
        if let Some(terms) = &mut claim.terms {
            let mut lease_us = terms.lease_us;
            // Nobody will learn of a grant to a session that is ending, so it must not outlast it.
            if claim.session.is_some_and(|slot| self.sessions.records[slot].ending.is_some()) {
                terms.hold_us = None;
                lease_us = Some(0);
            }
            if let Some(lease_us) = lease_us {
                self.hasten(slot, self.clock.after(lease_us));
            }
            self.nest(slot, Vec::new());
        }
        self.report(slot, Happened::Granted, out);
    }

    /// Grants a claim that waited.
    fn wake(&mut self, slot: Slot, out: &mut Output) {
        if let Some(terms) = &mut self.claims[slot].terms {
            terms.is_untaken = terms.handle.is_some();
        }
        self.start_holding(slot, out);
        let claim = &self.claims[slot];
        if !claim.revoked {
            self.tell_owner(claim, out, |id| Event::Granted(id, self.grant_of(claim)));
        }
    }

    fn wake_cleared(&mut self, mut cleared: Cleared, out: &mut Output) {
        cleared.retain(|slot| {
            let claim = &mut self.claims[*slot];
            claim.blocked_keys -= 1;
            claim.blocked_keys == 0
        });
        cleared.sort_unstable_by_key(|slot| self.claims[*slot].token);
        for slot in cleared {
            self.wake(slot, out);
        }
    }

    fn wake_admitted(&mut self, semaphore: Option<Slot>, out: &mut Output) {
        while let Some((slot, judged_by)) = semaphore.and_then(|slot| self.semaphores.admit(slot)) {
            self.claims[slot].judged_by = judged_by;
            self.wake(slot, out);
        }
    }

    fn set_deadline(&mut self, slot: Slot, at_us: u64) {
        let claim = &mut self.claims[slot];
        if let Some(timer) = claim.timer() {
            self.timers.remove(&timer);
        }
        claim.terms_mut().deadline_us = Some(at_us);
        self.timers.extend(claim.timer().map(|timer| (timer, slot)));
    }

    /// Makes a claim end at `at_us`, unless it ends sooner.
    fn hasten(&mut self, slot: Slot, at_us: u64) {
        if self.claims[slot].terms().deadline_us.is_none_or(|deadline_us| at_us < deadline_us) {
            self.set_deadline(slot, at_us);
        }
    }

    /// Takes a claim that lives on from its session.
    pub(super) fn unlink(&mut self, slot: Slot) {
        let origin = self.origin(&self.claims[slot]).clone();
        let claim = &mut self.claims[slot];
        claim.terms_mut().origin = Some(origin);
        if let Some(session) = claim.session.take() {
            self.sessions.disown(session, claim.id);
        }
    }

    /// Voids a claim's handle, and starts its request id's retention or `forget`s it at once.
    fn void_handle(&mut self, slot: Slot, forget: bool) {
        let Some(handle) = self.claims[slot].terms().handle else { return };
        self.by_handle.remove(&handle);
        let terms = self.claims[slot].terms_mut();
        terms.handle = None;
        if let Some(id) = terms.request_id.take() {
            self.request_ids.claim_ended(&id, forget, &mut self.clock, &mut self.timers);
        }
    }

    /// Takes a claim out of its queues and drops it. Returns a semaphore that may admit others.
    pub(super) fn withdraw(&mut self, slot: Slot, out: &mut Output) -> Option<Slot> {
        self.nest(slot, Vec::new());
        let claim = self.claims.remove(slot);
        if let Some(timer) = claim.timer() {
            self.timers.remove(&timer);
        }
        if let Some(permits) = claim.permits() {
            return self.semaphores.leave(claim.seat(), claim.token, permits);
        }
        if !self.followers.is_empty()
            && self.followers.remove(&claim.token).is_some()
            && is_sparse(self.followers.len(), self.followers.capacity())
        {
            self.followers.shrink_to_fit();
        }
        let mut cleared = Cleared::new();
        self.queues.leave(claim.seat(), claim.locks(), claim.holds(), |slot| cleared.push(slot));
        if !cleared.is_empty() {
            self.wake_cleared(cleared, out);
        }
        None
    }

    /// Ends a claim, but leaves it to the caller to admit others to the semaphore that it returns.
    fn evict(
        &mut self,
        slot: Slot,
        what: Happened,
        forget: bool,
        out: &mut Output,
    ) -> Option<Slot> {
        self.report(slot, what, out);
        self.void_handle(slot, forget);
        let claim = &self.claims[slot];
        out.count(|meter| meter.ended(claim, what, self.clock.now_us));
        if let Some(session) = claim.session {
            self.sessions.disown(session, claim.id);
        }
        self.withdraw(slot, out)
    }

    fn end(&mut self, slot: Slot, what: Happened, forget: bool, out: &mut Output) {
        let semaphore = self.evict(slot, what, forget, out);
        self.wake_admitted(semaphore, out);
    }

    /// What watchers are told when a claim is given up or forced out.
    fn leaving(&self, slot: Slot) -> Happened {
        if self.claims[slot].holds() { Happened::Released } else { Happened::Cancelled }
    }

    /// Keeps a claim whose owner is gone for the rest of its minimum hold, if any is left.
    fn linger(&mut self, slot: Slot) -> bool {
        let claim = &self.claims[slot];
        let Some(hold_us) = claim.terms().hold_us else { return false };
        let until_us = claim.since_us.saturating_add(hold_us);
        if !claim.holds() || claim.revoked || until_us <= self.clock.now_us {
            return false;
        }
        self.unlink(slot);
        self.void_handle(slot, false);
        self.set_deadline(slot, until_us);
        self.claims[slot].phase = Phase::Lingering;
        true
    }

    /// Deals with one claim of a session that is over.
    pub(super) fn orphan(&mut self, slot: Slot, why: Ending, budget: &mut usize, out: &mut Output) {
        *budget = budget.saturating_sub(self.claims[slot].place_count());
        if self.claims[slot].is_detached() {
            self.unlink(slot);
        } else if !self.linger(slot) {
            let what = if why == Ending::Expired { Happened::Expired } else { self.leaving(slot) };
            self.end(slot, what, false, out);
        }
    }

    pub(super) fn expire_claim(&mut self, slot: Slot, budget: &mut usize, out: &mut Output) {
        let claim = &self.claims[slot];
        *budget = budget.saturating_sub(claim.place_count() - 1);
        if !claim.revoked {
            self.tell_owner(claim, out, |id| {
                Event::Ended(id, Error::new(ErrorKind::NotHeld, "the lease ran out"))
            });
        }
        self.end(slot, Happened::Expired, false, out);
    }

    pub(super) fn resolve(&self, session: Slot, claim: ClaimRef) -> Result<Slot> {
        match claim {
            ClaimRef::Own(id) => self.sessions.claim(session, id),
            ClaimRef::Detached(handle) => self.by_handle.get(&handle).copied(),
        }
        .ok_or_else(not_held)
    }

    pub(super) fn give_up(
        &mut self,
        session: Slot,
        which: ClaimRef,
        unused: bool,
        out: &mut Output,
    ) -> Result<Reply> {
        if let ClaimRef::Own(id) = which {
            self.sessions.unlist_revoked(session, id);
        }
        let slot = self.resolve(session, which)?;
        let claim = &self.claims[slot];
        if let (ClaimRef::Detached(_), Some(asker)) = (which, claim.session) {
            self.sessions.unlist_revoked(asker, claim.id);
            self.tell_owner(claim, out, |id| {
                let message = "the claim was released through its handle";
                Event::Ended(id, Error::new(ErrorKind::NotHeld, message))
            });
        }
        let reply = if claim.holds() { Reply::Done } else { Reply::Blocked(self.blocker(claim)) };
        if unused || !self.linger(slot) {
            self.end(slot, self.leaving(slot), unused, out);
        }
        Ok(reply)
    }

    pub(super) fn extend(
        &mut self,
        session: Slot,
        which: ClaimRef,
        lease_us: u64,
    ) -> Result<Reply> {
        // The claim may have run out after the backup, and its keys have gone to a forgotten one.
        self.check_open()?;
        let slot = self.resolve(session, which)?;
        let claim = &self.claims[slot];
        if claim.revoked {
            return Err(revoked(ErrorKind::NotHeld));
        }
        if !claim.holds() && !claim.may_receive_early() {
            return Ok(Reply::Waiting(self.blocker(claim)));
        }
        self.clock.note_term(claim.terms().handle.map(|_| lease_us));
        let at_us = self.clock.after(lease_us);
        if claim.terms().deadline_us.is_some_and(|deadline_us| deadline_us < at_us) {
            self.set_deadline(slot, at_us);
        }
        if let Some(terms) = &mut self.claims[slot].terms {
            terms.is_untaken = false;
        }
        Ok(Reply::Held(self.grant_of(&self.claims[slot])))
    }

    pub(super) fn downgrade(
        &mut self,
        session: Slot,
        id: ClaimId,
        out: &mut Output,
    ) -> Result<Reply> {
        let slot = self.resolve(session, ClaimRef::Own(id))?;
        let claim = &mut self.claims[slot];
        if claim.permits().is_some() {
            return Err(Error::invalid("permits cannot be downgraded; only locks can"));
        }
        if claim.locks().iter().any(|lock| lock.mode == Mode::Exclusive) {
            let shared = |lock: &Lock| Lock { key: lock.key.clone(), mode: Mode::Shared };
            claim.target = Target::Locks(Locks::new(claim.locks().iter().map(shared))?);
            let mut cleared = Cleared::new();
            self.queues.downgrade(claim.seat, |slot| cleared.push(slot));
            self.report(slot, Happened::Downgraded, out);
            self.wake_cleared(cleared, out);
        }
        Ok(Reply::Done)
    }

    pub(super) fn revoke(
        &mut self,
        key: &Key,
        token: Option<Token>,
        force: bool,
        out: &mut Output,
    ) -> Reply {
        let mut slots: Vec<Slot> = match token {
            Some(token) => self.find_claim(key, token).into_iter().collect(),
            None => {
                let permits = self.semaphores.find(key).map(|found| found.pool.holders.values());
                self.lock_holders(key).chain(permits.into_iter().flatten().copied()).collect()
            }
        };
        slots.sort_unstable_by_key(|slot| self.claims[*slot].token);
        let tokens = slots.iter().map(|slot| self.claims[*slot].token).collect();
        for slot in slots {
            self.mark_revoked(slot, out);
            // A lingering claim has no owner to wait for.
            if force || self.claims[slot].phase == Phase::Lingering {
                self.end(slot, self.leaving(slot), false, out);
            }
        }
        Reply::Revoked(tokens)
    }

    /// A waiter is marked like a holder, not removed: it may have been told early that it holds.
    fn mark_revoked(&mut self, slot: Slot, out: &mut Output) {
        if std::mem::replace(&mut self.claims[slot].revoked, true) {
            return;
        }
        let claim = &self.claims[slot];
        self.tell_owner(claim, out, |id| Event::Ended(id, revoked(ErrorKind::Lost)));
        // A detached claim rests on its lease, and its asker may never give it up.
        if let Some(session) = claim.session.filter(|_| !claim.is_detached()) {
            // Its owner counts on the renewals so far. Every later one tells it of the revoke.
            self.sessions.list_revoked(session, claim.id);
            self.hasten(slot, self.sessions.records[session].deadline_us);
        }
        self.report(slot, Happened::Revoked, out);
    }

    pub(super) fn set_limits(
        &mut self,
        key: Key,
        limits: Option<Arc<SemaphoreLimits>>,
        out: &mut Output,
    ) -> Result<Reply> {
        let old = self.semaphores.find(&key).and_then(|found| self.semaphores.limits_of(found));
        if old == limits.as_deref() {
            return Ok(Reply::Done);
        }
        if old.is_none() && self.semaphores.limits.len() >= LIMITED_SEMAPHORES_MAX {
            return Err(overloaded(LIMITED_SEMAPHORES_MAX, "semaphores with an operator's limits"));
        }
        self.semaphores.set_limits(&key, limits.clone());
        out.report(|| Change {
            key: key.clone(),
            kind: Kind::Semaphore,
            what: if limits.is_some() { Happened::Updated } else { Happened::Removed },
            claim: None,
            reservation: None,
            level: None,
        });
        let waiters = self.semaphores.find(&key).into_iter().flat_map(|found| &found.waiters);
        let misfit = |slot| check_fit(limits.as_deref(), self.claims[slot].permits()?).err();
        let misfits: Vec<_> =
            waiters.filter_map(|(_, &slot)| Some((slot, misfit(slot)?))).collect();
        // All of them go before anybody is admitted, or one would cost its tenant a turn.
        for (slot, error) in misfits {
            self.tell_owner(&self.claims[slot], out, |id| Event::Ended(id, error));
            self.evict(slot, Happened::Cancelled, true, out);
        }
        self.wake_admitted(self.semaphores.by_key.get(&key).copied(), out);
        Ok(Reply::Done)
    }
}
