//! A session's main task: it hands each order to a task of its own, renews, and closes.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::batches::{self, Jobs};
use super::claim::{Claim, Errand, Letter};
use super::entry::not_held;
use super::session::Session;
use super::turns::{Keys, Turns};
use super::{View, detached, operator};
use crate::clock::{Clock, Moment};
use crate::model::{
    ClaimId, ClaimRef, Error, ErrorKind, Event, Origin, Reply, Request, RequestNo, Result, Target,
};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::Opened;
use crate::provider::{self, Order};

type Orders = mpsc::UnboundedReceiver<Vec<Order>>;

/// Starts serving a session.
pub(in crate::provider::queue) fn start(
    Opened { id, ttl, reader, writer }: Opened,
    layout: Arc<Layout>,
    clock: Arc<dyn Clock>,
    origin: Arc<Origin>,
) -> provider::Session {
    let (orders, orders_in) = mpsc::unbounded_channel();
    let (events_out, events) = mpsc::unbounded_channel();
    let (batches, jobs) = batches::channel();
    let session = Arc::new(Session {
        id,
        ttl,
        origin,
        view: View { reader, layout, clock },
        writer,
        events: events_out,
        ended: Default::default(),
        bell: Default::default(),
        off_session: Default::default(),
        ushers: Default::default(),
        seats: Default::default(),
        batches,
        crowds: Default::default(),
    });
    tokio::spawn(run(session, orders_in, jobs));
    provider::Session { ttl, orders, events }
}

async fn run(session: Arc<Session>, mut orders: Orders, jobs: Jobs) {
    let (renewals, wanted) = watch::channel((0, Moment::default()));
    let mut dispatcher = Dispatcher {
        session: session.clone(),
        renewals,
        turns: Turns::default(),
        claims: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let upkeep = async {
        if let Err(error) = tokio::try_join!(renew(&session, wanted), answer_bell(&session)) {
            tracing::warn!(%error, "cannot keep the session");
        }
    };
    let stop = tokio::select! {
        stop = dispatcher.serve(&mut orders) => stop,
        () = upkeep => Stop::Ended,
        () = session.serve_batches(jobs) => Stop::Ended,
        () = session.ended.cancelled() => Stop::Ended,
    };
    dispatcher.tasks.shutdown().await;
    match stop {
        Stop::Closed => {
            tokio::select! {
                _ = session.persist(|| session.writer.close()) => {}
                () = session.ended.cancelled() => {}
                () = abandoned(&mut orders) => {}
            }
            return session.tell(Event::SessionEnded);
        }
        Stop::Ended => session.tell(Event::SessionEnded),
        Stop::Abandoned => {}
    }
    // Dropping a ZooKeeper connection frees its keys at once, and guards may still count on them.
    session.view.clock.sleep_until(session.now() + session.ttl).await;
}

enum Stop {
    /// The driver closed it, and every request has been answered.
    Closed,
    Ended,
    Abandoned,
}

async fn abandoned(orders: &mut Orders) {
    while orders.recv().await.is_some() {}
}

/// Confirms the latest renewal, each time that there is a new one.
async fn renew(session: &Session, mut wanted: watch::Receiver<(u64, Moment)>) -> Result<()> {
    while wanted.changed().await.is_ok() {
        let (renewal, asked_at) = *wanted.borrow_and_update();
        session.renew().await?;
        // Renewing does nothing for entries that are on a timer, so their guards must not hear of
        // it unless that timer lasts as long.
        let until = asked_at + session.ttl;
        let mut off_session = session.off_session.subscribe();
        _ = off_session
            .wait_for(|timers| timers.first().is_none_or(|(end, _)| *end >= until))
            .await;
        // A revoked claim is freed only by this session, and only after it has told its guard.
        session.tell(Event::Renewed { renewal, revoked: Vec::new() });
    }
    Ok(())
}

/// Watches the session's own node, and tells its claims whenever that has been rewritten.
async fn answer_bell(session: &Session) -> Result<()> {
    let (path, mut heard) = (session.view.layout.session(session.id), None);
    loop {
        let Some(node) = session.get(&path).await? else { return session.end().await };
        if heard.replace(node.version) != Some(node.version) {
            session.bell.send_replace(());
        }
        session.until_changed(&path, heard).await?;
    }
}

struct Dispatcher {
    session: Arc<Session>,
    renewals: watch::Sender<(u64, Moment)>,
    turns: Turns,
    claims: HashMap<ClaimId, (Keys, mpsc::UnboundedSender<Letter>)>,
    /// Each ends with the number of the request that began it.
    tasks: JoinSet<RequestNo>,
}

impl Dispatcher {
    async fn serve(&mut self, orders: &mut Orders) -> Stop {
        let mut is_closing = false;
        while !(is_closing && self.tasks.is_empty()) {
            tokio::select! {
                biased;
                Some(finished) = self.tasks.join_next() => match finished {
                    Ok(number) => _ = self.claims.remove(&number),
                    Err(_) => return Stop::Ended,
                },
                batch = orders.recv() => {
                    let Some(batch) = batch else { return Stop::Abandoned };
                    for order in batch {
                        match order {
                            Order::Request(number, request) => self.request(number, request),
                            Order::Renew(number) => {
                                self.renewals.send_replace((number, self.session.now()));
                            }
                            // Each claim winds up once its letters have run out.
                            Order::Close => {
                                self.claims.clear();
                                is_closing = true;
                            }
                        }
                    }
                }
            }
        }
        Stop::Closed
    }

    fn request(&mut self, number: RequestNo, request: Request) {
        let session = self.session.clone();
        match request {
            Request::Acquire(acquire) => {
                let keys: Keys = match &acquire.target {
                    Target::Locks(locks) => locks.iter().map(|lock| lock.key.clone()).collect(),
                    Target::Permits(permits) => [permits.key.clone()].into(),
                };
                let (letters, inbox) = mpsc::unbounded_channel();
                let turn = self.turns.queue(number, keys.clone());
                self.claims.insert(number, (keys, letters));
                self.tasks.spawn(Box::pin(Claim::new(session, number, acquire, inbox).run(turn)));
            }
            Request::GiveUp { claim: ClaimRef::Own(id), unused } => {
                self.send(id, number, Errand::GiveUp { unused });
            }
            Request::Extend { claim: ClaimRef::Own(id), lease } => {
                self.send(id, number, Errand::Extend(lease));
            }
            Request::Downgrade(id) => self.send(id, number, Errand::Downgrade),
            Request::GiveUp { claim: ClaimRef::Detached(handle), unused } => {
                self.spawn(number, Keys::new(), async move {
                    detached::release(&session, handle, unused, None).await
                });
            }
            Request::Extend { claim: ClaimRef::Detached(handle), lease } => {
                self.spawn(number, Keys::new(), async move {
                    Ok(Reply::Held(detached::extend(&session, handle, lease).await?.grant))
                });
            }
            Request::Revoke { key, token, force } => {
                self.spawn(number, [key.clone()].into(), async move {
                    operator::revoke(&session, &key, token, force).await
                });
            }
            Request::SetLimits { key, limits } => {
                self.spawn(number, [key.clone()].into(), async move {
                    operator::set_limits(&session, &key, limits.as_deref()).await
                });
            }
            Request::Stock(_) | Request::Once(..) | Request::Shed => {
                let message = "etcd and ZooKeeper keep no stock, nor request ids for such calls";
                session.reply(number, Err(Error::new(ErrorKind::Unsupported, message)));
            }
        }
    }

    fn send(&self, id: ClaimId, number: RequestNo, errand: Errand) {
        let sent = self.claims.get(&id).is_some_and(|(keys, letters)| {
            let _turn = self.turns.pass(number, keys.clone());
            letters.send(Letter { number, errand, _turn }).is_ok()
        });
        if !sent {
            self.session.reply(number, Err(not_held()));
        }
    }

    fn spawn(
        &mut self,
        number: RequestNo,
        keys: Keys,
        work: impl Future<Output = Result<Reply>> + Send + 'static,
    ) {
        let (session, turn) = (self.session.clone(), self.turns.queue(number, keys));
        self.tasks.spawn(async move {
            turn.comes().await;
            session.reply(number, work.await);
            number
        });
    }
}
