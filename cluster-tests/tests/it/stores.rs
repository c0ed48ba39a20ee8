//! Tests that run on both etcd and ZooKeeper, which share one recipe, and helpers for their own.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use cluster_tests::workload::{Plan, Trial};
use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, StreamExt};
use tenure::{Client, ClientBuilder, Error, ErrorKind, Guard, Result};
use test_servers::{Fleet, PATIENCE, Proxy, etcd, zookeeper};
use tokio::task::{JoinHandle, block_in_place};

/// Outlasts an election on a busy machine.
pub const LONG_TTL: Duration = Duration::from_secs(40);

fn builder(url: &str) -> ClientBuilder {
    Client::builder(url).ttl(LONG_TTL).connect_timeout(PATIENCE)
}

pub async fn connect(url: &str) -> Client {
    builder(url).connect().await.unwrap()
}

/// Why a client cannot connect. Neither form of the error shows `hunter2`, the tests' password.
pub async fn refusal(url: &str) -> Error {
    let error = builder(url).connect().await.expect_err("the client connected");
    assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
    error
}

#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !is_so().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until_counts(client: &Client, key: &str, wanted: (u64, u64)) {
    eventually(&format!("{key} has {wanted:?} holders and waiters"), async || {
        let shown = client.show(key).await.unwrap();
        shown.first().map_or((0, 0), |it| (it.holder_count, it.waiter_count)) == wanted
    })
    .await;
}

/// Starts waiting for a lock, without a limit.
pub fn wait_for_lock(client: &Client, key: &str) -> JoinHandle<Result<Guard>> {
    tokio::spawn(client.lock(key).wait_forever().into_future())
}

pub async fn granted(waiter: JoinHandle<Result<Guard>>) -> Guard {
    tokio::time::timeout(PATIENCE, waiter).await.expect("it was never granted").unwrap().unwrap()
}

/// Another tool, spoken to in lines.
pub struct Tool {
    child: Child,
    said: Lines<BufReader<ChildStdout>>,
}

impl Tool {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { said: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn hear(&mut self) -> String {
        block_in_place(|| self.said.next().expect("the tool has exited").unwrap())
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.hear()
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// How one of the stores is started and used.
#[derive(Clone, Copy)]
pub struct Kind {
    scheme: &'static str,
    /// They start with `?`.
    options: &'static str,
    start: fn(usize) -> Fleet,
    leader: fn(&Fleet) -> usize,
    /// The option for how long a server may be silent.
    silence: &'static str,
}

pub const ETCD: Kind = Kind {
    scheme: "etcd",
    options: "?",
    start: etcd::start,
    leader: etcd::leader,
    silence: "command_timeout",
};

pub const ZOOKEEPER: Kind = Kind {
    scheme: "zookeeper",
    options: "?tick_time=500ms",
    start: zookeeper::start_quick,
    leader: zookeeper::leader,
    silence: "connection_timeout",
};

/// A store's servers.
pub struct Store {
    pub fleet: Fleet,
    kind: Kind,
}

impl Store {
    pub fn start(kind: Kind, size: usize) -> Self {
        Self { fleet: (kind.start)(size), kind }
    }

    pub fn url(&self) -> String {
        self.fleet.url_with(self.kind.scheme) + self.kind.options
    }

    /// A client whose every connection goes through the proxies that come with it.
    async fn wired(&self, ttl: Duration) -> (Client, Vec<Proxy>) {
        let wires: Vec<_> = self.fleet.iter().map(|server| Proxy::start(&server.address)).collect();
        let addresses: Vec<_> = wires.iter().map(|wire| wire.address.as_str()).collect();
        let url = format!("{}://{}{}", self.kind.scheme, addresses.join(","), self.kind.options);
        (builder(&url).ttl(ttl).connect().await.unwrap(), wires)
    }

    fn kill_leader(&mut self) -> usize {
        block_in_place(|| {
            let leader = (self.kind.leader)(&self.fleet);
            self.fleet[leader].kill();
            (self.kind.leader)(&self.fleet);
            leader
        })
    }

    /// A client that is connected through the first of two proxies, and a lock that it holds. The
    /// second is silent.
    pub async fn with_two_ways(&self, ttl: Duration) -> (Client, Guard, [Proxy; 2]) {
        let ways = [(); 2].map(|()| Proxy::start(&self.fleet[0].address));
        ways[1].silence();
        let Kind { scheme, options, silence, .. } = self.kind;
        let url =
            format!("{scheme}://{},{}{options}&{silence}=2s", ways[0].address, ways[1].address);
        let client = builder(&url).ttl(ttl).connect().await.unwrap();
        let witness = client.lock("witness").wait(PATIENCE).await.unwrap();
        (client, witness, ways)
    }
}

macro_rules! on_both {
    ($($test:ident,)*) => {
        on_both!(on_etcd, ETCD, $($test)*);
        on_both!(on_zookeeper, ZOOKEEPER, $($test)*);
    };
    ($module:ident, $kind:ident, $($test:ident)*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test(super::$kind).await;
            }
        )*}
    };
}

on_both! {
    the_history_is_clean_with_leaders_killed_and_clients_cut_off,
    a_change_of_leader_costs_no_guard_and_no_place,
    an_acquire_that_arrives_after_its_release_never_holds,
    a_release_that_arrives_late_spares_the_next_claim,
    acquires_that_share_a_lost_write_each_make_one_claim,
    releases_that_share_a_write_each_get_their_own_answer,
    a_claim_may_have_a_thousand_keys,
    tokens_can_be_offset,
    a_bad_url_or_an_unreachable_server_is_named,
}

async fn the_history_is_clean_with_leaders_killed_and_clients_cut_off(kind: Kind) {
    let mut store = Store::start(kind, 3);
    let ttl = Duration::from_secs(3);
    let (clients, wires): (Vec<_>, Vec<_>) =
        join_all((0..3).map(|_| store.wired(ttl))).await.into_iter().unzip();
    let mut trial = Trial::start(clients.clone(), Plan::light(ttl), 7);
    trial.progress().await;
    for (client, wires) in clients.iter().zip(&wires).take(2) {
        let killed = store.kill_leader();
        trial.progress().await;
        store.fleet[killed].start();

        // Writes that take effect, and whose replies are lost.
        wires.iter().for_each(Proxy::hold_replies);
        tokio::time::sleep(ttl / 10).await;
        wires.iter().for_each(Proxy::reset);
        wires.iter().for_each(Proxy::heal);

        let witness = client.lock("witness").wait(PATIENCE).await.unwrap();
        wires.iter().for_each(Proxy::silence);
        drop(clients[2].lock("witness").wait(PATIENCE).await.unwrap());
        assert!(!witness.is_held());
        wires.iter().for_each(Proxy::heal);
        trial.progress().await;
    }
    let report = trial.finish().await;
    report.assert_clean();
    let tally = report.tally;
    assert!(tally.permits > 0 && tally.queued > 0 && tally.lost > 0, "{tally:?}");
}

async fn a_change_of_leader_costs_no_guard_and_no_place(kind: Kind) {
    let mut store = Store::start(kind, 3);
    let (ann, bob) = (connect(&store.url()).await, connect(&store.url()).await);
    let lock = |number| ann.lock(format!("k{number}")).wait(PATIENCE).into_future();
    let mut guards = try_join_all((0..1000).map(lock)).await.unwrap();
    let first = wait_for_lock(&bob, "k999");
    until_counts(&ann, "k999", (1, 1)).await;
    let second = wait_for_lock(&ann, "k999");
    until_counts(&ann, "k999", (1, 2)).await;
    let places = ann.show("k999").await.unwrap().remove(0).waiters;

    store.kill_leader();
    guards[0].deadline_after(guards[0].deadline()).await;
    assert!(guards.iter().all(Guard::is_held));
    drop(guards.pop());
    assert_eq!(granted(first).await.token(), places[0].token);
    assert_eq!(granted(second).await.token(), places[1].token);

    // One of three is not a majority, whatever it believes.
    assert!(ann.status().await.unwrap().quorum);
    let leader = (kind.leader)(&store.fleet);
    store.fleet[leader].kill();
    assert!(!ann.status().await.unwrap().quorum);
}

async fn an_acquire_that_arrives_after_its_release_never_holds(kind: Kind) {
    let store = Store::start(kind, 1);
    let bob = connect(&store.url()).await;
    let (ann, witness, [late, direct]) = store.with_two_ways(LONG_TTL).await;
    ann.lock("late").wait(PATIENCE).await.unwrap().release().await.unwrap();

    late.silence();
    direct.heal();
    ann.lock("late").wait(PATIENCE).await.unwrap().release().await.unwrap();
    late.heal();
    // A ghost would stay for as long as the session.
    witness.deadline_after(witness.deadline()).await;
    assert!(witness.is_held());
    assert_eq!(bob.show("late").await.unwrap(), []);
}

async fn a_release_that_arrives_late_spares_the_next_claim(kind: Kind) {
    let store = Store::start(kind, 1);
    let bob = connect(&store.url()).await;
    let (ann, _, [late, direct]) = store.with_two_ways(LONG_TTL / 2).await;
    let first = ann.lock("late").wait(PATIENCE).await.unwrap();

    late.silence();
    direct.heal();
    drop(first);
    let second = ann.lock("late").wait(PATIENCE).await.unwrap();
    late.heal();
    second.deadline_after(second.deadline()).await;
    assert!(bob.check("late", second.token()).await.unwrap());
}

async fn acquires_that_share_a_lost_write_each_make_one_claim(kind: Kind) {
    let store = Store::start(kind, 1);
    let ((ann, wires), bob) = (store.wired(LONG_TTL).await, connect(&store.url()).await);
    let lock = |number| ann.lock(format!("k{number}")).wait(PATIENCE).into_future();
    // A first round sets up whatever a store sets up once for a key.
    let guards = try_join_all((0..100).map(lock)).await.unwrap();
    let tokens: BTreeSet<_> = guards.iter().map(Guard::token).collect();
    assert!(tokens.len() < guards.len(), "no write was shared");
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();

    let held = bob.lock("k1").await.unwrap();
    wires[0].hold_replies();
    let mut acquires: Vec<_> = (0..100).map(lock).map(tokio::spawn).collect();
    eventually("a write has been made", async || bob.list("").count().await > 1).await;
    wires[0].reset();
    wires[0].heal();
    let waiter = acquires.remove(1);
    let guards = join_all(acquires.into_iter().map(granted)).await;
    until_counts(&bob, "k1", (1, 1)).await;
    assert!(!waiter.is_finished());
    held.release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    assert_eq!(bob.list("").count().await, 0);
}

async fn releases_that_share_a_write_each_get_their_own_answer(kind: Kind) {
    let store = Store::start(kind, 1);
    let ((ann, wires), bob) = (store.wired(LONG_TTL).await, connect(&store.url()).await);
    let lock = |number| ann.lock(format!("k{number}")).wait(PATIENCE).into_future();
    let guards = try_join_all((0..100).map(lock)).await.unwrap();

    // The releases are sent before their client can hear of the revoke.
    wires[0].hold_replies();
    bob.revoke("k0").force().await.unwrap();
    let mut releases = Box::pin(join_all(guards.into_iter().map(Guard::release)));
    assert!((&mut releases).now_or_never().is_none());
    wires[0].heal();
    let outcomes = releases.await;
    assert_eq!(outcomes[0].as_ref().map_err(Error::kind), Err(ErrorKind::NotHeld));
    assert!(outcomes[1..].iter().all(Result::is_ok), "{outcomes:?}");
    assert_eq!(bob.list("").count().await, 0);
}

async fn a_claim_may_have_a_thousand_keys(kind: Kind) {
    let store = Store::start(kind, 1);
    let (ann, bob) = (connect(&store.url()).await, connect(&store.url()).await);
    let keys: Vec<_> = (0..1000).map(|number| format!("many/{number:03}")).collect();
    let last = bob.lock("many/999").await.unwrap();
    let waiter = tokio::spawn(ann.lock_all(&keys).wait_forever().into_future());
    until_counts(&bob, "many/000", (0, 1)).await;
    drop(last);
    let guard = granted(waiter).await;
    until_counts(&bob, "many/999", (1, 0)).await;
    guard.downgrade().await.unwrap();
    bob.lock("many/999").shared().await.unwrap().release().await.unwrap();
    guard.release().await.unwrap();
    until_counts(&bob, "many/999", (0, 0)).await;

    let long = (0..1000).map(|number| format!("{number:01000}"));
    let error = ann.lock_all(long).wait(PATIENCE).await.unwrap_err();
    assert_says(&error, ErrorKind::Invalid, "large");
}

async fn tokens_can_be_offset(kind: Kind) {
    let store = Store::start(kind, 1);
    let url = store.fleet.url_with(kind.scheme);
    let plain = connect(&url).await;
    let offset = connect(&format!("{url}?token_offset=2000000000000000")).await;
    let guard = offset.lock("offset").await.unwrap();
    let raw = plain.show("offset").await.unwrap()[0].holders[0].token;
    assert_eq!(guard.token(), raw + 2_000_000_000_000_000);
    assert!(offset.check("offset", guard.token()).await.unwrap());
    assert_eq!(offset.revoke("offset").token(guard.token()).await.unwrap(), [guard.token()]);
}

async fn a_bad_url_or_an_unreachable_server_is_named(Kind { scheme, .. }: Kind) {
    let nobody = test_servers::free_address();
    for (rest, kind, words) in [
        ("", ErrorKind::Unavailable, nobody.as_str()),
        ("?timeuot=1s", ErrorKind::Invalid, "unknown option \"timeuot\""),
        ("?compat=redisson", ErrorKind::Invalid, "compat is \"redisson\""),
        ("?token_offset=9007199254740992", ErrorKind::Invalid, "token_offset"),
    ] {
        assert_says(&refusal(&format!("{scheme}://ann:hunter2@{nobody}{rest}")).await, kind, words);
    }
    assert_says(
        &refusal(&format!("{scheme}://hunter2@{nobody}")).await,
        ErrorKind::Invalid,
        "PASSWORD",
    );
}
