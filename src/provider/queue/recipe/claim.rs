//! One claim's task, from its request to its grant. `holding` takes it from there.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::batches::are_apart;
use super::detached::{self, Remembered};
use super::entry::{Record, encode, not_held, revoked};
use super::locks::{self, Blocked};
use super::permits::{Roll, Rolls};
use super::session::Session;
use super::turns::Turn;
use crate::model::{
    Acquire, Blocker, ClaimId, Error, ErrorKind, Event, Grant, Key, Kind, Mode, Reply, RequestNo,
    Result, Target,
};
use crate::provider::queue::store::{Life, Node, Place};

/// A later request about a claim.
pub(super) struct Letter {
    pub number: RequestNo,
    pub errand: Errand,
    pub _turn: Turn,
}

pub(super) enum Errand {
    GiveUp { unused: bool },
    Extend(Duration),
    Downgrade,
}

pub(super) struct Claim {
    pub session: Arc<Session>,
    pub id: ClaimId,
    pub acquire: Acquire,
    /// It runs dry when the session is closed.
    pub inbox: mpsc::UnboundedReceiver<Letter>,
    pub bell: watch::Receiver<()>,
    /// Its entries, in the order of its keys.
    pub nodes: Vec<Node>,
    seat: Option<(Key, usize)>,
}

/// Why a claim may stop waiting.
pub(super) enum Due {
    /// Its turn has come. Permits come with the capacity that they were judged by.
    Turn(Option<u32>),
    /// Another call with its request id has been granted.
    Replay(Remembered),
}

enum Wait {
    Locks(Vec<Blocked>),
    Permits(Rolls, Arc<Roll>),
}

enum Standing {
    Due(Due),
    Behind(Blocker, Wait),
}

impl Claim {
    pub fn new(
        session: Arc<Session>,
        id: ClaimId,
        acquire: Acquire,
        inbox: mpsc::UnboundedReceiver<Letter>,
    ) -> Self {
        let bell = session.bell.subscribe();
        Self { bell, session, id, acquire, inbox, nodes: Vec::new(), seat: None }
    }

    pub async fn run(mut self, turn: Turn) -> ClaimId {
        turn.comes().await;
        let mut turn = Some(turn);
        let answer = match self.enter(&mut turn).await {
            Ok(Standing::Due(due)) => match self.take_grant(due, None).await {
                Ok((grant, held)) => {
                    self.session.reply(self.id, Ok(Reply::Held(grant)));
                    turn = None;
                    self.hold(held).await;
                    None
                }
                Err(error) => Some(Err(error)),
            },
            Ok(Standing::Behind(blocker, wait)) if self.acquire.wait => {
                self.session.reply(self.id, Ok(Reply::Waiting(Box::new(blocker.clone()))));
                turn = None;
                Box::pin(self.wait(blocker, wait)).await;
                None
            }
            Ok(Standing::Behind(blocker, _)) => Some(Ok(Reply::Blocked(Box::new(blocker)))),
            Err(error) => Some(Err(error)),
        };
        if let Some(answer) = answer {
            self.leave().await;
            self.session.reply(self.id, answer);
        }
        drop(turn);
        self.inbox.close();
        while let Ok(letter) = self.inbox.try_recv() {
            self.session.reply(letter.number, Err(not_held()));
        }
        self.id
    }

    /// Deletes its entries. False if some were already gone.
    pub async fn leave(&mut self) -> bool {
        let were_there = self.session.remove(std::mem::take(&mut self.nodes)).await;
        if let Some((key, seat)) = self.seat.take() {
            self.session.seats.lock().give_back(&key, seat);
        }
        were_there
    }

    /// Looks at its entries after the bell has rung, and says why if it has ended.
    pub async fn check(&mut self) -> Result<()> {
        match self.session.reread(&mut self.nodes).await {
            Ok(()) if !self.nodes.iter().any(|node| Record::of(node).revoked) => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotHeld => Err(error),
            _ => Err(revoked(ErrorKind::Lost)),
        }
    }

    /// Takes a seat, if it has one key and will end by leaving it.
    fn take_seat(&mut self) -> Option<usize> {
        let key = match (&self.acquire.target, self.acquire.target.locks()) {
            _ if self.acquire.detach.is_some() || self.acquire.hold_at_least.is_some() => {
                return None;
            }
            (Target::Permits(permits), _) => &permits.key,
            (_, [lock]) => &lock.key,
            _ => return None,
        };
        let seat = self.session.seats.lock().take(key);
        self.seat = Some((key.clone(), seat));
        Some(seat)
    }

    fn places(&mut self) -> Result<Vec<Place>> {
        let (claim, seat) = (self.id, self.take_seat());
        let Self { session, acquire, .. } = &*self;
        let origin = acquire.detach.as_ref().and_then(|detach| detach.origin.as_ref());
        let origin = origin.unwrap_or(&session.origin).clone();
        let mut record = Record::new(Some(session.id), origin, session.view.clock.wall_us());
        record.label = acquire.label.clone();
        record.ends_us = acquire.lease.map(|lease| session.view.wall_after(lease));
        if let Target::Permits(permits) = &acquire.target {
            record.permits = Some((**permits).clone());
        }
        let mut place = |kind, key, mode| {
            record.mode = mode;
            let directory = session.view.layout.directory(kind, key)?;
            Ok::<_, Error>(Place { directory, claim, seat, mode, data: encode(&record) })
        };
        let places: Vec<_> = match &acquire.target {
            Target::Locks(locks) => locks
                .iter()
                .map(|lock| place(Kind::Lock, &lock.key, lock.mode))
                .collect::<Result<_>>()?,
            Target::Permits(permits) => {
                vec![place(Kind::Semaphore, &permits.key, Mode::Exclusive)?]
            }
        };
        if places.len() > 1 && !are_apart(&places) {
            return Err(Error::invalid(
                "with compat, a key names the same lock with and without a slash in front; \
                 write it in one way",
            ));
        }
        Ok(places)
    }

    /// Joins its queues, and finds out how it stands.
    async fn enter(&mut self, turn: &mut Option<Turn>) -> Result<Standing> {
        if self.acquire.detach.is_some()
            && let Some(first) = Box::pin(detached::recall(&self.session, &self.acquire)).await?
        {
            return Ok(Standing::Due(Due::Replay(first)));
        }
        let places = self.places()?;
        let joined = self.session.join(places).await?;
        self.nodes = joined.iter().map(|(node, _)| node.clone()).collect();
        // Its place is fixed. Only a try keeps others back, as it may have to leave again.
        turn.take_if(|_| self.acquire.wait);
        match &self.acquire.target {
            Target::Locks(locks) => {
                let mut blocked = locks::judge(&self.session, locks, joined).await?;
                let Some(first) = blocked.first_mut() else {
                    return Ok(Standing::Due(Due::Turn(None)));
                };
                let blocker = locks::blocker(&self.session, first).await?;
                if self.acquire.wait && locks.len() > 1 {
                    self.session.amend(&mut self.nodes, Life::Same, |it| it.waits = true).await?;
                }
                Ok(Standing::Behind(blocker, Wait::Locks(blocked)))
            }
            Target::Permits(permits) => {
                let mut rolls = Rolls::of(&self.session, &permits.key, &self.nodes[0]);
                let roll = rolls.next().await?;
                if let Some(entry) = roll.grant(&self.nodes[0])? {
                    self.nodes[0] = entry.node.clone();
                    return Ok(Standing::Due(Due::Turn(entry.record.granted)));
                }
                roll.check_length(&self.nodes[0], &permits.key)?;
                let blocker = roll.blocker(&self.session.view, permits).ok_or_else(not_held)?;
                Ok(Standing::Behind(blocker, Wait::Permits(rolls, roll)))
            }
        }
    }

    /// Waits for its grant and holds it, or leaves the queue.
    async fn wait(&mut self, blocker: Blocker, wait: Wait) {
        let began = self.session.now();
        let outcome = match self.until_due(blocker, wait).await {
            Ok(Some(due)) => self.take_grant(due, Some(self.session.now() - began)).await,
            Ok(None) => return,
            Err(error) => Err(error),
        };
        match outcome {
            Ok((grant, held)) => {
                self.session.tell(Event::Granted(self.id, grant));
                self.hold(held).await;
            }
            Err(error) => {
                self.leave().await;
                self.end(error);
            }
        }
    }

    /// None if it was given up, or its session is closing.
    async fn until_due(&mut self, blocker: Blocker, wait: Wait) -> Result<Option<Due>> {
        let (session, acquire) = (self.session.clone(), self.acquire.clone());
        let (mut blocked, mut permits) = match wait {
            Wait::Locks(blocked) => (Some(blocked), None),
            Wait::Permits(rolls, roll) => (None, Some((rolls, roll))),
        };
        let mut clear = Box::pin(async {
            match blocked.take() {
                Some(blocked) => locks::until_clear(&session, blocked).await,
                None => pending().await,
            }
        });
        let mut replay = Box::pin(detached::until_granted_elsewhere(&session, &acquire));
        loop {
            tokio::select! {
                biased;
                letter = self.inbox.recv() => {
                    let Some(letter) = letter else { return Ok(None) };
                    if !matches!(letter.errand, Errand::GiveUp { .. }) {
                        session.reply(letter.number, Ok(Reply::Waiting(Box::new(blocker.clone()))));
                        continue;
                    }
                    drop((clear, replay));
                    let roll = permits.map(|(_, roll)| roll);
                    let blocker = self.cancel(roll.as_deref()).await.unwrap_or(blocker);
                    session.reply(letter.number, Ok(Reply::Blocked(Box::new(blocker))));
                    return Ok(None);
                }
                first = &mut replay => return Ok(Some(Due::Replay(first?))),
                cleared = &mut clear => return cleared.map(|()| Some(Due::Turn(None))),
                Some(roll) = async { Some(permits.as_mut()?.0.next().await) } => {
                    let roll = roll?;
                    if let Some(entry) = roll.grant(&self.nodes[0])? {
                        self.nodes[0] = entry.node.clone();
                        return Ok(Some(Due::Turn(entry.record.granted)));
                    }
                    permits = permits.map(|(rolls, _)| (rolls, roll));
                }
                Ok(()) = self.bell.changed() => {
                    // The wait is polled meanwhile, as it may be holding one of the store's slots.
                    tokio::select! {
                        checked = self.check() => checked?,
                        first = &mut replay => return Ok(Some(Due::Replay(first?))),
                        cleared = &mut clear => {
                            self.bell.mark_changed();
                            return cleared.map(|()| Some(Due::Turn(None)));
                        }
                    }
                }
            }
        }
    }

    /// Leaves the queue, and names what was in its way by then.
    async fn cancel(&mut self, roll: Option<&Roll>) -> Option<Blocker> {
        let nodes = self.nodes.clone();
        self.leave().await;
        match &self.acquire.target {
            Target::Locks(locks) => locks::last_blocker(&self.session, locks, &nodes).await,
            Target::Permits(permits) => roll?.blocker(&self.session.view, permits),
        }
    }

    /// The facts of its grant.
    pub fn grant(&self, lease_left: Option<Duration>, capacity: Option<u32>) -> Grant {
        let token = self.session.view.layout.token(self.nodes[0].born);
        let handle = self.acquire.detach.as_ref().map(|detach| detach.handle);
        Grant { token, lease_left, handle, capacity }
    }

    pub fn end(&self, cause: Error) {
        self.session.tell(Event::Ended(self.id, cause));
    }
}
