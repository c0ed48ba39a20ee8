//! The state machine's tests, and the driver that they share.

mod bounds;
mod claims;
mod naive;
mod script;
mod stock;
mod transcript;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::{HandOver, Output, Record, State};
use crate::model::*;

type Events = Vec<(SessionId, Event)>;

/// Plays the leader: numbers requests, keeps the clocks, and applies an entry per command.
#[derive(Default)]
struct Driver {
    state: State,
    leadership: Leadership,
    reading: Reading,
    hand_over: HandOver,
    /// Each session's last request number.
    numbers: BTreeMap<SessionId, RequestNo>,
    /// What the last entry told watchers.
    changes: Vec<Change>,
    /// Replicas that must agree with `state` after every entry: one with no listeners, and one that
    /// is restored from its records before each.
    replicas: Option<(State, State)>,
}

impl Driver {
    fn replicated() -> Self {
        Self { replicas: Some(Default::default()), ..Self::default() }
    }

    fn apply(&mut self, commands: Vec<Command>) -> Events {
        let batch = Batch { reading: self.reading, commands };
        let listen = |state: &mut State| {
            let mut out = Output {
                events: Some(Vec::new()),
                changes: Some(Vec::new()),
                meter: Some(Box::default()),
            };
            state.apply(self.leadership, batch.clone(), &mut out);
            (out.events.unwrap(), out.changes.unwrap())
        };
        let heard = listen(&mut self.state);
        if let Some((follower, restored)) = &mut self.replicas {
            let frozen = restored.freeze();
            let digest_before = follower.freeze().digest();
            *restored = State::from_records(reloaded(frozen.records())).unwrap();
            follower.apply(self.leadership, batch.clone(), &mut Output::default());
            assert_eq!(listen(restored), heard);
            assert_eq!(frozen.digest(), digest_before);
            let digest = self.state.freeze().digest();
            assert_eq!([follower.freeze().digest(), restored.freeze().digest()], [digest; 2]);
            assert_eq!(restored.next_deadline(), self.state.next_deadline());
            assert_eq!(listing(restored), listing(&self.state));
        }
        self.changes = heard.1;
        heard.0
    }

    fn act(&mut self, session: SessionId, action: Action) -> Events {
        self.apply(vec![Command { session, action }])
    }

    fn open(&mut self, session: SessionId, ttl: Duration) -> Events {
        let host = name(session_name(&session));
        self.act(session, Action::Open { ttl, origin: Arc::new(Origin { host, pid: 0 }) })
    }

    /// Sends the session's next requests, and acknowledges all before them.
    fn send(&mut self, session: SessionId, requests: Vec<Request>) -> Events {
        requests.iter().for_each(|request| request.validate().unwrap());
        let last = self.numbers.entry(session).or_default();
        let acked = std::mem::replace(last, *last + requests.len() as u64);
        self.act(session, Action::Requests { first: acked + 1, acked, requests })
    }

    fn pass(&mut self, time: Duration) {
        self.reading.monotonic_us += time.as_micros() as u64;
    }

    fn tick(&mut self, time: Duration) -> Events {
        self.pass(time);
        self.apply(Vec::new())
    }
}

fn encode(record: &Record) -> Vec<u8> {
    bincode::serde::encode_to_vec(record, bincode::config::standard()).unwrap()
}

fn decode(bytes: &[u8]) -> Option<Record> {
    let config = bincode::config::standard().with_limit::<{ 1 << 20 }>();
    bincode::serde::decode_from_slice(bytes, config).ok().map(|(record, _)| record)
}

/// The records as a checkpoint would return them, in another order and so into other slots.
fn reloaded(records: impl Iterator<Item = Record>) -> Vec<Record> {
    let mut records: Vec<_> = records.map(|record| decode(&encode(&record)).unwrap()).collect();
    records.reverse();
    records
}

fn listing(state: &State) -> Vec<KeyInfo> {
    match state.query(&Query::List { prefix: String::new(), after: None, limit: usize::MAX }) {
        Ok(Answer::Page(page)) => page.keys,
        other => panic!("a listing was answered with {other:?}"),
    }
}

/// The answer to the last request among `events`.
fn answer(events: &Events) -> Result<Reply> {
    let reply = |(_, event): &(_, Event)| match event {
        Event::Reply(_, answer) => Some(answer.clone()),
        _ => None,
    };
    events.iter().rev().find_map(reply).expect("a request is answered")
}

/// Runs `test` on the same `cases` inputs every time, and shrinks one that fails.
fn for_all<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let outcome = TestRunner::new_with_rng(config, rng).run(&inputs, |input| {
        test(input);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn padded(text: &str) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    bytes
}

fn unpadded(bytes: &[u8; 16]) -> &str {
    str::from_utf8(bytes).unwrap().trim_end_matches('\0')
}

fn session(name: impl ToString) -> SessionId {
    SessionId(padded(&name.to_string()))
}

fn session_name(session: &SessionId) -> &str {
    unpadded(&session.0)
}

fn key(text: impl ToString) -> Key {
    Key::new(text.to_string()).unwrap()
}

fn name(text: impl ToString) -> Name {
    Name::new("name", text.to_string()).unwrap()
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn give_up(id: ClaimId) -> Request {
    Request::GiveUp { claim: ClaimRef::Own(id), unused: false }
}
