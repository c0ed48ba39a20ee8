//! The driver's decisions: sessions, numbered requests and their time limits.
//!
//! It is told the time, and lists the orders to send and the futures to wake. It does no I/O.

mod brake;
mod claims;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use self::brake::Brake;
use self::claims::Entry;
use super::claim::{Claim, Notice};
use super::mailbox::Slot;
use super::prefix::Prefix;
use super::watchdog::{NEVER, Watchdog};
use crate::clock::Moment;
use crate::model::limits::CLIENT_BACKLOG_MAX;
use crate::model::{
    Blocker, ClaimId, ClaimRef, Error, ErrorKind, Event, Reply, Request, RequestNo, Result, roughly,
};
use crate::provider::Order;

/// How long the provider may be silent before a permit with a fallback stops waiting for it.
const FALLBACK_AFTER: Duration = Duration::from_millis(300);
/// The least time between two searches for requests that have gone unanswered for too long.
const SWEEP_GAP: Duration = Duration::from_millis(20);

/// Where a call's outcome goes.
pub(super) type ReplySlot = Arc<Slot<Notice>>;

/// What callers ask of the driver.
pub(super) enum Command {
    /// Makes a claim, nested under others.
    Acquire(Arc<Claim>, Vec<Arc<Claim>>),
    /// Gives up a claim whose last guard has gone.
    Release(Arc<Claim>),
    /// Gives up a claim that never got a guard.
    Abandon(Arc<Claim>),
    Extend(Arc<Claim>, Duration, ReplySlot),
    Downgrade(Arc<Claim>, ReplySlot),
    /// Sends a request that concerns no claim of this session.
    Call(Box<Request>, ReplySlot),
    /// Answers once a session is open.
    Connect(ReplySlot),
    /// Ends the driver. `last` says that no handle is left to wait for it at leisure.
    Close {
        last: bool,
    },
}

impl Command {
    /// Whether a cluster under load would turn it away.
    fn may_be_shed(&self) -> bool {
        match self {
            Self::Acquire(..) => true,
            Self::Call(request, _) => request.is_new_work(),
            _ => false,
        }
    }

    /// Tells whoever waits on it that it failed, and returns whom to wake.
    #[must_use]
    pub fn refuse(&self, error: Error) -> Option<Waker> {
        let slot = match self {
            Self::Acquire(claim, _) | Self::Release(claim) => &claim.slot,
            Self::Extend(.., slot)
            | Self::Downgrade(_, slot)
            | Self::Call(_, slot)
            | Self::Connect(slot) => slot,
            Self::Abandon(_) | Self::Close { .. } => return None,
        };
        slot.put(Notice::Answer(Err(error)))
    }
}

/// The error of every call on a closed client.
pub(super) fn closed() -> Error {
    Error::unavailable("the client is closed")
}

/// The error for a reply that does not fit its request, which only a faulty provider gives.
pub(super) fn misfit() -> Error {
    Error::new(ErrorKind::OutcomeUnknown, "the provider's reply does not fit the request")
}

/// What a request's reply is for.
enum Purpose {
    /// The claim whose id is the request's number.
    Acquire,
    /// The `extend` of a leased claim before it gets its guard.
    Refresh(ClaimId),
    Release(Arc<Claim>),
    /// A give-up that nobody waits for.
    Withdraw(Arc<Claim>),
    /// A give-up at the end of a wait, with what was in the way when the wait began.
    TimeOut(Arc<Claim>, Box<Blocker>),
    Extend(Arc<Claim>, ReplySlot),
    Call(ReplySlot),
}

struct Unanswered {
    purpose: Purpose,
    sent_at: Moment,
    answer_by: Moment,
}

pub(super) struct Ledger {
    /// To be sent in the current session.
    pub orders: Vec<Order>,
    pub wakers: Vec<Waker>,
    /// Whether a permit with a fallback found the provider silent, and nothing has come since.
    pub is_down: bool,
    now: Moment,
    call_limit: Duration,
    prefix: Option<Prefix>,
    watchdog: Option<Watchdog>,
    heard_at: Moment,
    /// Why the last attempt to open a session failed.
    open_failure: Option<Error>,
    /// Commands that wait for a session, each with its time limit.
    unsent: Vec<(Command, Moment)>,
    /// Requests by number, from `first_unanswered` on.
    unanswered: VecDeque<Option<Unanswered>>,
    first_unanswered: RequestNo,
    brake: Brake,
    /// No time limit in `unsent` or `unanswered` is earlier. Nearly every request is answered long
    /// before its limit, so a rare search costs less than a timer each.
    sweep_at: Moment,
    claims: BTreeMap<ClaimId, Entry>,
    /// The ends of waits and leases.
    timers: BTreeSet<(Moment, ClaimId)>,
}

impl Ledger {
    pub fn new(call_limit: Duration, prefix: Option<Prefix>) -> Self {
        Self {
            orders: Vec::new(),
            wakers: Vec::new(),
            is_down: false,
            now: Moment::default(),
            call_limit,
            prefix,
            watchdog: None,
            heard_at: Moment::default(),
            open_failure: None,
            unsent: Vec::new(),
            unanswered: VecDeque::new(),
            first_unanswered: 1,
            brake: Brake::default(),
            sweep_at: NEVER,
            claims: BTreeMap::new(),
            timers: BTreeSet::new(),
        }
    }

    /// Takes a reading from before anything that is sent next.
    pub fn set_time(&mut self, now: Moment) {
        self.now = now;
    }

    pub fn has_live_session(&self) -> bool {
        self.watchdog.as_ref().is_some_and(|watchdog| watchdog.is_live(self.now))
    }

    pub fn wants_session(&self) -> bool {
        self.watchdog.is_none() && (self.is_down || !self.unsent.is_empty())
    }

    pub fn is_connecting(&self) -> bool {
        self.unsent.iter().any(|(command, _)| matches!(command, Command::Connect(_)))
    }

    /// Whether closing now would leave nothing behind but an empty session.
    pub fn is_idle(&self) -> bool {
        self.claims.is_empty() && self.unanswered.is_empty()
    }

    /// When it next needs a [`tick`](Self::tick).
    pub fn alarm(&self) -> Moment {
        let session = self.watchdog.as_ref().map_or(NEVER, |watchdog| watchdog.alarm(self.now));
        session.min(self.sweep_at).min(self.timers.first().map_or(NEVER, |(at, _)| *at))
    }

    pub fn opened(&mut self, ttl: Duration, asked_at: Moment) {
        self.watchdog = Some(Watchdog::new(ttl, asked_at));
        self.open_failure = None;
        self.heard();
        if self.has_live_session() {
            for (command, answer_by) in mem::take(&mut self.unsent) {
                self.start(command, answer_by);
            }
        }
    }

    /// Takes a failure to open a session. Unless it is `hopeless`, commands wait for the next attempt.
    pub fn failed_to_open(&mut self, error: Error, hopeless: bool) {
        let is_refusal = error.kind() != ErrorKind::Unavailable;
        if hopeless || is_refusal {
            self.is_down = !is_refusal;
            self.refuse_unsent(&error);
        }
        self.open_failure = Some(error);
    }

    pub fn refuse_unsent(&mut self, error: &Error) {
        let wakers = self.unsent.drain(..).filter_map(|(command, _)| command.refuse(error.clone()));
        self.wakers.extend(wakers);
    }

    pub fn command(&mut self, command: Command) {
        let answer_by = match &command {
            Command::Acquire(claim, _) if claim.patience.hasty => self.now + FALLBACK_AFTER,
            Command::Acquire(claim, _) => claim.patience.answer_by,
            _ => self.now + self.call_limit,
        };
        let is_new_work =
            matches!(command, Command::Acquire(..) | Command::Call(..) | Command::Connect(_));
        if is_new_work && self.unsent.len() + self.unanswered.len() >= CLIENT_BACKLOG_MAX {
            let message = format!(
                "{CLIENT_BACKLOG_MAX} calls of this client are waiting for the provider to answer"
            );
            self.wakers.extend(command.refuse(Error::new(ErrorKind::Overloaded, message)));
        } else if self.is_braking() && command.may_be_shed() {
            self.wakers.extend(command.refuse(Error::shed()));
        } else if is_new_work && self.watchdog.is_none() {
            self.hold_back(command, answer_by);
        } else {
            self.start(command, answer_by);
        }
    }

    /// A provider that has fallen silent is no longer merely busy, and a fallback must find that out.
    fn is_braking(&self) -> bool {
        self.brake.holds(self.now, self.unanswered.len())
            && self.now < self.heard_at + FALLBACK_AFTER
    }

    fn hold_back(&mut self, command: Command, answer_by: Moment) {
        self.sweep_at = self.sweep_at.min(answer_by);
        self.unsent.push((command, answer_by));
    }

    fn start(&mut self, command: Command, answer_by: Moment) {
        match command {
            Command::Acquire(claim, under) => self.acquire(claim, &under, answer_by),
            Command::Release(claim) => self.release(claim, answer_by),
            Command::Abandon(claim) => self.abandon(claim),
            Command::Extend(claim, _, slot) | Command::Downgrade(claim, slot)
                if !self.knows(&claim) =>
            {
                self.answer(&slot, Err(claim.loss(ErrorKind::NotHeld, self.now)));
            }
            Command::Extend(claim, lease, slot) => {
                let request = Request::Extend { claim: ClaimRef::Own(claim.id()), lease };
                self.send(request, Purpose::Extend(claim, slot), answer_by);
            }
            Command::Downgrade(claim, slot) => {
                self.send(Request::Downgrade(claim.id()), Purpose::Call(slot), answer_by);
            }
            Command::Call(mut request, slot) => match self.add_prefix(&mut request) {
                Ok(()) => _ = self.send(*request, Purpose::Call(slot), answer_by),
                Err(error) => self.answer(&slot, Err(error)),
            },
            Command::Connect(slot) => self.answer(&slot, Ok(Reply::Done)),
            Command::Close { .. } => {}
        }
    }

    fn add_prefix(&self, request: &mut Request) -> Result<()> {
        self.prefix.as_ref().map_or(Ok(()), |prefix| prefix.add_to_request(request))
    }

    fn send(&mut self, request: Request, purpose: Purpose, answer_by: Moment) -> RequestNo {
        let number = self.first_unanswered + self.unanswered.len() as u64;
        self.unanswered.push_back(Some(Unanswered { purpose, sent_at: self.now, answer_by }));
        self.sweep_at = self.sweep_at.min(answer_by);
        self.orders.push(Order::Request(number, request));
        number
    }

    fn answer(&mut self, slot: &Slot<Notice>, outcome: Result<Reply>) {
        self.wakers.extend(slot.put(Notice::Answer(outcome)));
    }

    fn heard(&mut self) {
        self.heard_at = self.now;
        self.is_down = false;
    }

    /// Takes an event of the current session. False if that session has ended.
    pub fn event(&mut self, mut event: Event) -> bool {
        self.heard();
        if let Some(prefix) = &self.prefix {
            prefix.strip_event(&mut event);
        }
        match event {
            Event::Reply(number, outcome) => self.reply(number, outcome),
            Event::Granted(id, grant) => self.granted_after_wait(id, grant),
            Event::Ended(id, cause) => self.ended(id, cause),
            Event::Renewed { renewal, revoked } => {
                // Marks come first: the provider frees a revoked key at the deadline that stood
                // before this renewal, so its guard must never see the new one.
                for id in revoked {
                    self.ended(id, Error::new(ErrorKind::Lost, "the claim was revoked"));
                }
                if let Some(watchdog) = &mut self.watchdog {
                    watchdog.confirm(renewal, self.now);
                }
            }
            Event::SessionEnded => return false,
        }
        true
    }

    fn reply(&mut self, number: RequestNo, outcome: Result<Reply>) {
        let index = number.checked_sub(self.first_unanswered);
        let asked = index.and_then(|index| self.unanswered.get_mut(index as usize)?.take());
        while self.unanswered.pop_front_if(|asked| asked.is_none()).is_some() {
            self.first_unanswered += 1;
        }
        let Some(Unanswered { purpose, sent_at, .. }) = asked else { return };
        match &outcome {
            Err(error) if *error == Error::shed() => {
                self.brake.pull(sent_at, self.now, self.unanswered.len());
            }
            _ => self.brake.count_answer(),
        }
        match purpose {
            Purpose::Acquire => self.acquire_answered(number, outcome, sent_at),
            Purpose::Refresh(id) => self.refreshed(id, outcome, sent_at),
            Purpose::Release(claim) => self.answer(&claim.slot, outcome),
            Purpose::Withdraw(_) => {}
            Purpose::TimeOut(claim, earlier) => match outcome {
                Ok(Reply::Blocked(fresher)) => self.blocked(&claim, *fresher),
                _ => self.blocked(&claim, *earlier),
            },
            Purpose::Extend(claim, slot) => {
                let outcome = self.extended(&claim, outcome, sent_at);
                self.answer(&slot, outcome);
            }
            Purpose::Call(slot) => self.answer(&slot, outcome),
        }
    }

    /// Does what has fallen due.
    pub fn tick(&mut self) {
        let renewal = self.watchdog.as_mut().and_then(|watchdog| watchdog.renewal_due(self.now));
        self.orders.extend(renewal.map(Order::Renew));
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= self.now) {
            self.timers.pop_first();
            self.timer_fired(id);
        }
        if self.sweep_at <= self.now {
            self.sweep();
        }
    }

    fn sweep(&mut self) {
        self.sweep_at = NEVER;
        for (command, answer_by) in mem::take(&mut self.unsent) {
            match &command {
                Command::Acquire(claim, _) if claim.deadline.ahead_of(self.now).is_none() => {}
                _ if answer_by > self.now => self.hold_back(command, answer_by),
                _ => {
                    self.is_down |= matches!(&command, Command::Acquire(c, _) if c.patience.hasty);
                    self.wakers.extend(command.refuse(self.silence()));
                }
            }
        }
        for index in 0..self.unanswered.len() {
            if let Some(mut asked) = self.unanswered[index].take() {
                if asked.answer_by <= self.now {
                    self.overdue(self.first_unanswered + index as u64, &mut asked);
                }
                self.sweep_at = self.sweep_at.min(asked.answer_by);
                self.unanswered[index] = Some(asked);
            }
        }
        self.sweep_at = self.sweep_at.max(self.now + SWEEP_GAP);
    }

    /// The error of a call that took no effect because the provider did not answer.
    fn silence(&self) -> Error {
        let plain = || Error::unavailable("the provider did not answer; it may have no quorum");
        self.open_failure.clone().unwrap_or_else(plain)
    }

    /// Stops waiting for a reply. The request keeps its place, since the provider keeps trying it.
    fn overdue(&mut self, number: RequestNo, asked: &mut Unanswered) {
        asked.answer_by = NEVER;
        match &asked.purpose {
            Purpose::Acquire => asked.answer_by = self.acquire_overdue(number),
            Purpose::Refresh(id) => self.refreshed(*id, Err(self.silence()), asked.sent_at),
            Purpose::TimeOut(claim, blocker) => {
                self.blocked(claim, (**blocker).clone());
                asked.purpose = Purpose::Withdraw(claim.clone());
            }
            purpose => {
                let waited = roughly(self.call_limit);
                self.leave_unknown(purpose, &format!("the provider did not answer in {waited}"));
            }
        }
    }

    fn leave_unknown(&mut self, purpose: &Purpose, why: &str) {
        let slot = match purpose {
            Purpose::Release(claim) => &claim.slot,
            Purpose::Extend(_, slot) | Purpose::Call(slot) => slot,
            _ => return,
        };
        let message = format!("{why}, so the request may or may not have taken effect");
        self.answer(slot, Err(Error::new(ErrorKind::OutcomeUnknown, message)));
    }

    /// Makes every guard say lost, and only then lists the order that frees their keys. Acquires fail
    /// with `error`, or without one are told to queue again. Replies are still taken.
    pub fn end_session(&mut self, error: Option<&Error>) {
        if self.watchdog.take().is_some() {
            self.end_claims(error);
            self.orders.push(Order::Close);
        }
    }

    /// Gives up on the ended session's replies, and makes ready for the next one.
    pub fn forget_session(&mut self) {
        self.first_unanswered = 1;
        for Unanswered { purpose, .. } in mem::take(&mut self.unanswered).into_iter().flatten() {
            self.leave_unknown(&purpose, "the session ended before the answer came");
            if let Purpose::TimeOut(claim, blocker) = &purpose {
                self.blocked(claim, (**blocker).clone());
            }
            if let Purpose::Withdraw(claim) | Purpose::TimeOut(claim, _) = &purpose {
                self.release_orphan(claim);
            }
        }
    }
}
