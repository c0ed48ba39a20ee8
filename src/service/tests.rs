//! The service over a log that commits only when a test says so. Time is paused.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::*;
use crate::clock::Moment;
use crate::model::*;
use crate::wire::{Attached, Frame, Hello};

const FIRST: Leadership = Leadership { term: 1, node: 1 };
const TTL: Duration = Duration::from_secs(10);
const CONFIRMING: Duration = Duration::from_millis(200);

struct Proposal {
    leadership: Leadership,
    batch: Batch,
    applied: oneshot::Sender<()>,
}

struct HeldLog {
    leader: watch::Sender<Leader>,
    proposals: mpsc::UnboundedSender<Proposal>,
    has_majority: AtomicBool,
    /// Whether it stops waiting for a majority after [`CONFIRMING`].
    gives_up: AtomicBool,
}

#[async_trait]
impl Log for HeldLog {
    fn leader(&self) -> watch::Receiver<Leader> {
        self.leader.subscribe()
    }

    async fn propose(
        &self,
        leadership: Leadership,
        batch: Batch,
    ) -> BoxFuture<'static, Result<()>> {
        let (applied, outcome) = oneshot::channel();
        assert!(self.proposals.send(Proposal { leadership, batch, applied }).is_ok());
        Box::pin(async { outcome.await.map_err(|_| Error::unavailable("discarded")) })
    }

    async fn catch_up(&self) -> Result<()> {
        if self.has_majority.load(Ordering::Relaxed) {
            Ok(())
        } else {
            if !self.gives_up.load(Ordering::Relaxed) {
                return std::future::pending().await;
            }
            tokio::time::sleep(CONFIRMING).await;
            Err(Error::unavailable("no majority has answered"))
        }
    }

    fn status(&self) -> Status {
        Status::default()
    }
}

struct PausedClock(Instant);

impl Clock for PausedClock {
    fn now(&self) -> Moment {
        Moment::default() + self.0.elapsed()
    }

    fn wall_us(&self) -> u64 {
        0
    }
}

struct Bench {
    service: Service,
    log: Arc<HeldLog>,
    clock: Arc<PausedClock>,
    proposals: mpsc::UnboundedReceiver<Proposal>,
}

struct Peer {
    frames: mpsc::UnboundedSender<Frame>,
    events: mpsc::UnboundedReceiver<Result<Vec<Event>>>,
}

/// With time paused, this returns only once every task has done all that it can.
async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

fn hello() -> Hello {
    Hello::Open {
        ttl: TTL,
        origin: Arc::new(Origin { host: Name::new("host", "test").unwrap(), pid: 1 }),
    }
}

fn acquire(key: &str) -> Request {
    let lock = Lock { key: Key::new(key).unwrap(), mode: Mode::Exclusive };
    Request::Acquire(Acquire::new(Target::Locks(Locks::new([lock]).unwrap())))
}

impl Bench {
    fn new() -> Self {
        let (send, proposals) = mpsc::unbounded_channel();
        let log = Arc::new(HeldLog {
            leader: watch::Sender::new(Leader::Me(FIRST)),
            proposals: send,
            has_majority: false.into(),
            gives_up: false.into(),
        });
        let clock = Arc::new(PausedClock(Instant::now()));
        let (service, run) = Service::new(Machine::default(), log.clone(), clock.clone());
        tokio::spawn(run);
        Self { service, log, clock, proposals }
    }

    fn commit(&self, Proposal { leadership, batch, applied }: Proposal) {
        self.service.machine.apply(leadership, batch);
        _ = applied.send(());
    }

    async fn commit_all(&mut self) {
        settle().await;
        while let Ok(proposal) = self.proposals.try_recv() {
            self.commit(proposal);
            settle().await;
        }
    }

    async fn attach(&mut self, frames: stream::BoxStream<'static, Frame>) -> Attached {
        let link = self.service.link();
        tokio::join!(link.attach(hello(), frames), self.commit_all()).0.unwrap()
    }

    async fn peer(&mut self) -> Peer {
        let (frames, outgoing) = mpsc::unbounded_channel();
        let (tell, events) = mpsc::unbounded_channel();
        let attached = self.attach(UnboundedReceiverStream::new(outgoing).boxed()).await;
        tokio::spawn(
            attached.events.for_each(move |heard| std::future::ready(_ = tell.send(heard))),
        );
        Peer { frames, events }
    }
}

impl Peer {
    async fn send(&self, first: RequestNo, requests: Vec<Request>) {
        self.frames.send(Frame { first, requests, ..Frame::default() }).unwrap();
        settle().await;
    }

    fn heard(&mut self) -> Result<Vec<Event>> {
        let frames: Result<Vec<_>> = std::iter::from_fn(|| self.events.try_recv().ok()).collect();
        Ok(frames?.concat())
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_granted_before_it_is_committed() {
    let mut bench = Bench::new();
    let mut ann = bench.peer().await;
    ann.send(1, vec![acquire("k")]).await;
    assert_eq!(ann.heard(), Ok(vec![]));
    bench.commit_all().await;
    assert!(matches!(ann.heard().unwrap()[..], [Event::Reply(1, Ok(Reply::Held(_)))]));
}

#[tokio::test(start_paused = true)]
async fn the_clock_is_read_after_the_batch_is_closed() {
    let mut bench = Bench::new();
    let ann = bench.peer().await;
    ann.send(1, vec![acquire("a")]).await;
    ann.send(2, vec![acquire("b")]).await;
    // With two entries in flight, these gather for the third over some time.
    ann.send(3, vec![acquire("c")]).await;
    tokio::time::sleep(TTL / 2).await;
    let last_sent = bench.clock.now();
    ann.send(4, vec![acquire("d")]).await;

    let first = bench.proposals.recv().await.unwrap();
    bench.commit(first);
    let (_second, third) = (bench.proposals.recv().await, bench.proposals.recv().await.unwrap());
    assert_eq!(third.batch.commands.len(), 2);
    assert!(third.batch.reading.monotonic_us >= last_sent.as_micros());
}

#[tokio::test(start_paused = true)]
async fn a_new_leadership_drops_the_old_ones_queue_and_streams() {
    let mut bench = Bench::new();
    let mut ann = bench.peer().await;
    for number in 1..=3 {
        ann.send(number, vec![acquire("k")]).await;
    }
    let second = Leadership { term: 2, ..FIRST };
    bench.log.leader.send_replace(Leader::Me(second));
    settle().await;
    let proposals = std::iter::from_fn(|| bench.proposals.try_recv().ok());
    let entries: Vec<_> =
        proposals.map(|entry| (entry.leadership, entry.batch.commands.len())).collect();
    assert_eq!(entries, [(FIRST, 1), (FIRST, 1), (second, 0)]);
    assert_eq!(ann.heard().unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_committed_waiter_is_told_when_the_release_is_received() {
    let mut bench = Bench::new();
    let (ann, mut bob, mut cy) = (bench.peer().await, bench.peer().await, bench.peer().await);
    ann.send(1, vec![acquire("k")]).await;
    bob.send(1, vec![acquire("k")]).await;
    bench.commit_all().await;
    assert!(matches!(bob.heard().unwrap()[..], [Event::Reply(1, Ok(Reply::Waiting(_)))]));

    let release = Request::GiveUp { claim: ClaimRef::Own(1), unused: false };
    cy.send(1, vec![acquire("k")]).await;
    ann.send(2, vec![release.clone()]).await;
    assert!(matches!(bob.heard().unwrap()[..], [Event::Granted(1, _)]));
    // Cy's claim is not committed, so its place is not yet a fact.
    bob.send(2, vec![release]).await;
    assert_eq!(cy.heard(), Ok(vec![]));
}

/// Has the key `k` handed over, with the release not yet committed.
async fn hand_over_early(bench: &mut Bench) -> Grant {
    bench.log.has_majority.store(true, Ordering::Relaxed);
    let (ann, mut bob) = (bench.peer().await, bench.peer().await);
    ann.send(1, vec![acquire("k")]).await;
    bob.send(1, vec![acquire("k")]).await;
    bench.commit_all().await;
    ann.send(2, vec![Request::GiveUp { claim: ClaimRef::Own(1), unused: false }]).await;
    let Some(Event::Granted(_, grant)) = bob.heard().unwrap().pop() else { panic!("not told") };
    grant
}

#[tokio::test(start_paused = true)]
async fn a_read_after_an_early_hand_over_shows_the_new_holder() {
    let mut bench = Bench::new();
    let grant = hand_over_early(&mut bench).await;
    let link = bench.service.link();
    let show = link.query(Query::Show(Key::new("k").unwrap()), Freshness::Current);
    let (Ok(Answer::Keys(keys)), ()) = tokio::join!(show, bench.commit_all()) else {
        panic!("no answer")
    };
    assert_eq!(keys[0].holders[0].token, grant.token);
}

#[tokio::test(start_paused = true)]
async fn a_read_does_not_wait_for_a_hand_over_of_a_leadership_that_has_ended() {
    let mut bench = Bench::new();
    hand_over_early(&mut bench).await;
    let link = bench.service.link();
    let show = link.query(Query::Show(Key::new("k").unwrap()), Freshness::Current);
    let (answer, ()) = tokio::join!(show, async {
        settle().await;
        bench.log.leader.send_replace(Leader::Me(Leadership { term: 2, ..FIRST }));
    });
    answer.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_gap_in_the_numbers_ends_the_stream() {
    let mut bench = Bench::new();
    let mut ann = bench.peer().await;
    ann.send(2, vec![acquire("k")]).await;
    bench.commit_all().await;
    assert!(ann.heard().is_err());
    assert_eq!(bench.service.machine.lock().state.claim_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_leader_without_a_majority_answers_only_stale_questions() {
    let link = Bench::new().service.link();
    let check = Query::Check { key: Key::new("k").unwrap(), token: 1 };
    let refusal = link.query(check.clone(), Freshness::Current).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    assert_eq!(link.query(check, Freshness::Stale).await, Ok(Answer::Live(false)));
    assert!(!link.status().await.unwrap().quorum);
}

#[tokio::test(start_paused = true)]
async fn reads_ride_out_a_majority_that_is_briefly_silent() {
    let bench = Bench::new();
    bench.log.gives_up.store(true, Ordering::Relaxed);
    let link = bench.service.link();
    let check =
        link.query(Query::Check { key: Key::new("k").unwrap(), token: 1 }, Freshness::Current);
    let (answer, status, ()) = tokio::join!(check, link.status(), async {
        tokio::time::sleep(3 * CONFIRMING).await;
        bench.log.has_majority.store(true, Ordering::Relaxed);
    });
    assert_eq!((answer, status.unwrap().quorum), (Ok(Answer::Live(false)), true));
}

#[tokio::test(start_paused = true)]
async fn an_idle_leader_ticks_often_until_the_last_deadline_and_then_rests() {
    let mut bench = Bench::new();
    let mut ann = bench.peer().await;
    let mut ticks = 0;
    while let Ok(tick) = timeout(100 * TTL, bench.proposals.recv()).await {
        bench.commit(tick.unwrap());
        ticks += 1;
    }
    assert_eq!(ticks, 50, "one every 200 ms of the ttl");
    assert_eq!(ann.heard(), Ok(vec![Event::SessionEnded]));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_read_while_the_log_is_stuck() {
    let mut bench = Bench::new();
    let pulled = Arc::new(AtomicU64::new(0));
    let counter = pulled.clone();
    let flood = stream::repeat_with(move || {
        let first = counter.fetch_add(1, Ordering::Relaxed) + 1;
        assert!(first < 100_000, "the stream is read without bound");
        Frame { first, requests: vec![acquire("k")], ..Frame::default() }
    });
    let mut events = bench.attach(flood.boxed()).await.events;
    assert!(timeout(TTL, events.next()).await.is_err());
    assert!(pulled.load(Ordering::Relaxed) > 0);
}

#[tokio::test(start_paused = true)]
async fn under_overload_new_claims_are_refused_and_renewals_go_first() {
    let mut bench = Bench::new();
    let mut crowd = Vec::new();
    for _ in 0..8 {
        crowd.push(bench.peer().await);
    }
    let mut ann = bench.peer().await;
    ann.send(1, vec![acquire("held")]).await;
    bench.commit_all().await;
    ann.heard().unwrap();
    for peer in &crowd {
        peer.send(1, vec![acquire(&"k".repeat(1000)); 900]).await;
    }
    ann.send(2, vec![acquire("new"), Request::GiveUp { claim: ClaimRef::Own(1), unused: false }])
        .await;
    ann.frames.send(Frame { renewal: Some(1), ..Frame::default() }).unwrap();
    bench.commit_all().await;
    let [Event::Renewed { .. }, Event::Reply(2, Err(refusal)), Event::Reply(3, Ok(Reply::Done))] =
        &ann.heard().unwrap()[..]
    else {
        panic!("the renewal should come first, and the release should be applied");
    };
    assert_eq!(refusal.kind(), ErrorKind::Overloaded);
}

#[tokio::test(start_paused = true)]
async fn a_release_to_a_crowd_lingers_until_company_comes_or_a_moment_has_passed() {
    let mut bench = Bench::new();
    let mut ann = bench.peer().await;
    ann.send(1, vec![acquire("k"); 20]).await;
    bench.commit_all().await;
    ann.heard().unwrap();
    let send_in_no_time = async |ann: &Peer, first, request| {
        ann.frames.send(Frame { first, requests: vec![request], ..Frame::default() }).unwrap();
        for _ in 0..20 {
            tokio::task::yield_now().await;
        }
    };
    let release = |id| Request::GiveUp { claim: ClaimRef::Own(id), unused: false };

    send_in_no_time(&ann, 21, release(1)).await;
    assert!(matches!(ann.heard().unwrap()[..], [Event::Granted(2, _)]));
    assert!(bench.proposals.is_empty());
    send_in_no_time(&ann, 22, acquire("free")).await;
    let both = bench.proposals.try_recv().unwrap();
    assert_eq!(both.batch.commands.len(), 2);
    bench.commit(both);

    let sent_at = Instant::now();
    send_in_no_time(&ann, 23, release(2)).await;
    assert_eq!(bench.proposals.recv().await.unwrap().batch.commands.len(), 1);
    assert!(sent_at.elapsed() <= Duration::from_millis(2), "it waited for a tick");
}
