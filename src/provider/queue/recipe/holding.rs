//! One claim's task, from its grant to its end: leases, minimum holds, revokes and release.
//!
//! The store knows only sessions and timers. A session claim's lease is kept here, by removing its
//! entries when that runs out.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use super::claim::{Claim, Due, Errand};
use super::detached::{self, Detachment};
use super::entry::{Record, not_held};
use super::session::Session;
use crate::clock::Moment;
use crate::model::limits::TTL;
use crate::model::{ClaimId, Error, ErrorKind, Grant, Handle, Mode, Reply, Result, Target};
use crate::provider::queue::store::{Life, Timer, Write};

/// After a longer wait the time of the grant is worth a write. Below it, hand-overs stay quick.
const RESTAMP_AFTER: Duration = Duration::from_secs(1);

/// How a granted claim is kept.
pub(super) enum Held {
    Session(Terms),
    Detached(Handle, Moment),
    /// It had to wait, and detaches at its first `extend`.
    Untaken(Handle),
    /// It is an earlier call's claim, which that call's owner may be using.
    Replayed(Handle),
}

pub(super) struct Terms {
    capacity: Option<u32>,
    lease_end: Option<Moment>,
    /// Its minimum hold: the timer, and when that is due.
    hold: Option<(Timer, Moment)>,
    off_session: Option<OffSession>,
}

/// Tells a session's renewals that a claim's entries are on a timer that runs until `end`.
struct OffSession {
    session: Arc<Session>,
    end: (Moment, ClaimId),
    /// When the timer has one ttl left.
    return_at: Moment,
}

impl OffSession {
    fn new(session: &Arc<Session>, hold: Duration, id: ClaimId) -> Self {
        let now = session.now();
        let end = (now + hold, id);
        session.off_session.send_modify(|timers| _ = timers.insert(end));
        Self { session: session.clone(), end, return_at: now + (hold - session.ttl) }
    }
}

impl Drop for OffSession {
    fn drop(&mut self) {
        self.session.off_session.send_modify(|timers| _ = timers.remove(&self.end));
    }
}

async fn at(session: &Session, moment: Option<Moment>) {
    match moment {
        Some(moment) => session.view.clock.sleep_until(moment).await,
        None => pending().await,
    }
}

impl Claim {
    /// Makes whatever writes its grant needs. A plain claim needs none.
    pub async fn take_grant(
        &mut self,
        due: Due,
        waited: Option<Duration>,
    ) -> Result<(Grant, Held)> {
        let capacity = match due {
            Due::Turn(capacity) => capacity,
            Due::Replay(first) => return Box::pin(self.replay(first)).await,
        };
        let mut terms = Terms { capacity, lease_end: None, hold: None, off_session: None };
        let restamps = waited.is_some_and(|time| self.nodes.len() > 1 || time >= RESTAMP_AFTER);
        if self.acquire.detach.is_some() {
            return Box::pin(self.detach(capacity, waited.is_some())).await;
        } else if let Some(hold) = self.acquire.hold_at_least {
            Box::pin(self.start_minimum_hold(hold, &mut terms)).await?;
        } else if restamps && capacity.is_none() {
            let now_us = self.session.view.clock.wall_us();
            let stamp = |record: &mut Record| (record.waits, record.since_us) = (false, now_us);
            self.session.amend(&mut self.nodes, Life::Same, stamp).await?;
        }
        terms.lease_end = self.acquire.lease.map(|lease| self.session.now() + lease);
        Ok((self.grant(self.acquire.lease, capacity), Held::Session(terms)))
    }

    async fn detach(&mut self, capacity: Option<u32>, has_waited: bool) -> Result<(Grant, Held)> {
        match detached::detach(&self.session, &self.acquire, &mut self.nodes, has_waited).await? {
            Detachment::Done(handle, _) if has_waited => {
                Ok((self.grant(Some(Duration::ZERO), capacity), Held::Untaken(handle)))
            }
            Detachment::Done(handle, lease) => {
                let held = Held::Detached(handle, self.session.now() + lease);
                Ok((self.grant(Some(lease), capacity), held))
            }
            Detachment::Forestalled(first) => self.replay(first).await,
        }
    }

    async fn replay(&mut self, first: detached::Remembered) -> Result<(Grant, Held)> {
        self.leave().await;
        // Extending by nothing still writes, which tells the first call that it is not alone.
        let grant = detached::extend(&self.session, first.handle, Duration::ZERO).await?.grant;
        Ok((grant, Held::Replayed(first.handle)))
    }

    /// Sees to it that the entries outlast a crash by `hold` from now. A fresh renewal does for a
    /// short one. For a long one they go on a timer, and come back when that has a ttl left.
    async fn start_minimum_hold(&mut self, hold: Duration, terms: &mut Terms) -> Result<()> {
        let session = &self.session;
        if hold > session.ttl {
            terms.off_session = Some(OffSession::new(session, hold, self.id));
        } else {
            session.renew().await?;
        }
        let timer = session.start_timer(hold).await?;
        let life = if terms.off_session.is_some() { Life::Timer(timer) } else { Life::Same };
        let (now_us, due_us) = (session.view.clock.wall_us(), session.view.wall_after(hold));
        let stamp = |record: &mut Record| {
            (record.waits, record.since_us, record.hold) = (false, now_us, Some((timer, due_us)));
        };
        session.amend(&mut self.nodes, life, stamp).await?;
        terms.hold = Some((timer, session.now() + hold));
        Ok(())
    }

    pub async fn hold(&mut self, held: Held) {
        match held {
            Held::Session(terms) => self.hold_in_session(terms).await,
            Held::Detached(handle, end) => Box::pin(self.see_off(handle, Some(end), true)).await,
            Held::Untaken(handle) => {
                Box::pin(self.see_off(handle, Some(self.session.now()), false)).await;
            }
            Held::Replayed(handle) => Box::pin(self.see_off(handle, None, true)).await,
        }
    }

    async fn hold_in_session(&mut self, mut terms: Terms) {
        let session = self.session.clone();
        let cause = loop {
            let return_at = terms.off_session.as_ref().map(|off| off.return_at);
            let outcome = tokio::select! {
                biased;
                () = at(&session, terms.lease_end) => {
                    self.end(Error::new(ErrorKind::NotHeld, "the lease ran out"));
                    self.leave().await;
                    return;
                }
                letter = self.inbox.recv() => {
                    // The session is closing, which takes the entries unless they must linger.
                    let Some(letter) = letter else { self.linger(&terms).await; return; };
                    let reply = match letter.errand {
                        Errand::GiveUp { unused: false } if self.linger(&terms).await => {
                            session.reply(letter.number, Ok(Reply::Done));
                            let end = terms.hold.map(|(_, end)| end);
                            drop((letter, terms));
                            return Box::pin(self.expire_at(end)).await;
                        }
                        Errand::GiveUp { .. } => {
                            let was_there = self.leave().await;
                            let reply = was_there.then_some(Reply::Done).ok_or_else(not_held);
                            return session.reply(letter.number, reply);
                        }
                        Errand::Extend(lease) => Box::pin(self.extend(lease, &mut terms)).await,
                        Errand::Downgrade => Box::pin(self.downgrade()).await,
                    };
                    session.reply(letter.number, reply);
                    Ok(())
                }
                () = at(&session, return_at) => Box::pin(self.return_to_session(&mut terms)).await,
                Ok(()) = self.bell.changed() => Box::pin(self.check()).await,
            };
            if let Err(cause) = outcome {
                break cause;
            }
        };
        self.end(Error::new(ErrorKind::Lost, cause.to_string()));
        // Its guard has been told, and counts on no renewal after the ones so far.
        let free_at = session.now() + session.ttl;
        let free_at = terms.lease_end.map_or(free_at, |end| end.min(free_at));
        drop(terms);
        Box::pin(self.free_when_given_up(free_at)).await;
    }

    async fn free_when_given_up(&mut self, at_the_latest: Moment) {
        let session = self.session.clone();
        loop {
            let letter = tokio::select! {
                letter = self.inbox.recv() => letter,
                () = at(&session, Some(at_the_latest)) => None,
            };
            let Some(letter) = letter else {
                self.leave().await;
                return;
            };
            if let Errand::GiveUp { .. } = letter.errand {
                let reply = self.leave().await.then_some(Reply::Done).ok_or_else(not_held);
                return session.reply(letter.number, reply);
            }
            session.reply(letter.number, Err(not_held()));
        }
    }

    async fn return_to_session(&mut self, terms: &mut Terms) -> Result<()> {
        // Renewed now, the session outlasts what is left of the minimum hold.
        self.session.renew().await?;
        self.session.amend(&mut self.nodes, Life::Session, |_| {}).await?;
        terms.off_session = None;
        Ok(())
    }

    async fn extend(&mut self, lease: Duration, terms: &mut Terms) -> Result<Reply> {
        let session = &self.session;
        let left = terms.lease_end.map(|end| (end - session.now()).max(lease));
        let ends_us = left.map(|left| session.view.wall_after(left));
        // The write also proves that it has been neither revoked nor removed.
        session.amend(&mut self.nodes, Life::Same, |record| record.ends_us = ends_us).await?;
        terms.lease_end = terms.lease_end.map(|end| end.max(session.now() + lease));
        Ok(Reply::Held(self.grant(left, terms.capacity)))
    }

    async fn downgrade(&mut self) -> Result<Reply> {
        if let Target::Permits(_) = self.acquire.target {
            return Err(Error::invalid("permits cannot be downgraded; only locks can"));
        }
        self.session.amend(&mut self.nodes, Life::Same, |it| it.mode = Mode::Shared).await?;
        Ok(Reply::Done)
    }

    /// Leaves its entries to the timer of its minimum hold, if any of that is left.
    async fn linger(&mut self, terms: &Terms) -> bool {
        let Some((timer, _)) = terms.hold.filter(|(_, end)| *end > self.session.now()) else {
            return false;
        };
        let amend = self.session.amend(&mut self.nodes, Life::Timer(timer), Record::linger);
        Box::pin(amend).await.is_ok()
    }

    /// Deletes entries that are on a timer at `end`, unless they have been rewritten by then. The
    /// store's timers are coarse, and this keeps short ones from running long.
    async fn expire_at(&mut self, end: Option<Moment>) {
        let session = self.session.clone();
        while end.is_some_and(|end| end - session.now() <= *TTL.end()) {
            tokio::select! {
                letter = self.inbox.recv() => match letter {
                    Some(letter) => session.reply(letter.number, Err(not_held())),
                    None => return,
                },
                () = at(&session, end) => return self.delete_if_unchanged().await,
            }
        }
    }

    async fn delete_if_unchanged(&self) {
        let writes: Vec<_> = self.nodes.iter().map(Write::delete).collect();
        _ = self.session.write(&writes).await;
    }

    /// Stays for the requests that can follow a detached grant: the `extend` after a wait, and the
    /// give-up of a caller who has gone. `end` is its lease's, while nobody else has moved that.
    /// Until it `is_taken` no timer would end its entries, so this waits for one of the two.
    async fn see_off(&mut self, handle: Handle, mut end: Option<Moment>, mut is_taken: bool) {
        let session = self.session.clone();
        let stay_until = session.now() + *TTL.end();
        let has_request_id = self.acquire.detach.as_ref().is_some_and(|it| it.request_id.is_some());
        loop {
            let letter = tokio::select! {
                biased;
                () = at(&session, end), if is_taken => return self.delete_if_unchanged().await,
                letter = self.inbox.recv() => letter,
                () = at(&session, Some(stay_until)), if is_taken => None,
            };
            let Some(letter) = letter else { return };
            let version = self.nodes.first().filter(|_| end.is_some()).map(|node| node.version);
            let reply = match letter.errand {
                // Once a replay has been given the claim, it is no longer this call's to give up.
                Errand::GiveUp { .. } if has_request_id && version.is_none() => Err(not_held()),
                Errand::GiveUp { unused } => {
                    let untouched = version.filter(|_| has_request_id);
                    let reply = detached::release(&session, handle, unused, untouched).await;
                    return session.reply(letter.number, reply);
                }
                Errand::Extend(lease) => {
                    detached::extend(&session, handle, lease).await.map(|it| {
                        let left = it.grant.lease_left.unwrap_or(lease);
                        let untouched = end.filter(|_| version == Some(it.version_before));
                        end = untouched.map(|end| end.max(session.now() + left));
                        (self.nodes, is_taken) = (it.nodes, true);
                        Reply::Held(it.grant)
                    })
                }
                Errand::Downgrade => Err(Error::invalid("a detached claim cannot be downgraded")),
            };
            session.reply(letter.number, reply);
        }
    }
}
