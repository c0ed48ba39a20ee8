//! Clients' frames, from bytes through the log's encoding into the state.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use prost::Message;
use tenure::model::limits::{LEASE, TTL};
use tenure::model::*;
use tenure::state::{Output, State};
use tenure::wire::{Frame, Hello, decode_batch, encode_batch, pb};

use super::requests::{number, origin, request};
use super::{Edits, edits, for_all, mutated};

/// A state behind the steps that a leader takes with a frame.
pub struct Leader {
    pub state: State,
    now_us: u64,
    /// The last request that each session has had answered.
    answered: [RequestNo; 2],
}

/// A frame as its client meant it, and what then happens to its bytes.
#[derive(Clone, Debug)]
pub struct Sending {
    session: u8,
    after_ms: u64,
    requests: Vec<Request>,
    recheck: Vec<ClaimId>,
    /// The first request's number and the acknowledgement, if not the right ones.
    numbers: Option<(RequestNo, RequestNo)>,
    close: bool,
    edits: Edits,
}

pub fn conversation() -> impl Strategy<Value = Vec<Sending>> {
    let (numbers, edits) = (option::weighted(0.1, (number(), number())), option::of(edits()));
    let (requests, close) = (vec(request(), 0..4), prop::bool::weighted(0.02));
    let sending = (0..2u8, 0..900u64, requests, vec(number(), 0..2), numbers, close, edits)
        .prop_map(|(session, after_ms, requests, recheck, numbers, close, edits)| {
            let edits = edits.unwrap_or_default();
            Sending { session, after_ms, requests, recheck, numbers, close, edits }
        });
    vec(sending, 1..24)
}

impl Leader {
    pub fn of(state: State) -> Self {
        Self { state, now_us: 0, answered: [0; 2] }
    }

    fn with_sessions() -> Self {
        let mut leader = Self::of(State::default());
        let origin = std::sync::Arc::new(Origin { host: Name::new("host", "h").unwrap(), pid: 1 });
        for (session, ttl) in [(0, Duration::from_secs(3)), (1, *TTL.end())] {
            leader.commit(session, [Action::Open { ttl, origin: origin.clone() }]);
        }
        leader
    }

    /// Holds the conversation, and counts the mutated frames that were accepted.
    pub fn after(conversation: Vec<Sending>) -> (Self, usize) {
        let (mut leader, mut accepted) = (Self::with_sessions(), 0);
        for Sending { session, after_ms, requests, recheck, numbers, close, edits } in conversation
        {
            let answered = leader.answered[usize::from(session)];
            let (first, acked) = numbers.unwrap_or((answered + 1, answered.saturating_sub(3)));
            let frame = Frame { first, requests, acked, recheck, renewal: Some(after_ms), close };
            let bytes = mutated(pb::ClientFrame::from(frame).encode_to_vec(), &edits);
            leader.now_us += after_ms * 1000;
            accepted += usize::from(leader.receive(session, &bytes) && !edits.is_empty());
        }
        (leader, accepted)
    }

    /// Whether `bytes` are a frame or a hello. If so, they are applied.
    fn receive(&mut self, session: u8, bytes: &[u8]) -> bool {
        let Ok(frame) = pb::ClientFrame::decode(bytes) else { return false };
        match (Hello::try_from(frame.clone()), Frame::try_from(frame)) {
            (Ok(Hello::Open { ttl, origin } | Hello::OpenAs { ttl, origin, .. }), _) => {
                assert!(TTL.contains(&ttl));
                self.commit(session, [Action::Open { ttl, origin }]);
            }
            (Ok(Hello::Resume(_)), _) => {}
            (_, Ok(Frame { first, requests, acked, recheck, renewal, close })) => {
                requests.iter().for_each(assert_within_bound);
                let requests =
                    (!requests.is_empty()).then_some(Action::Requests { first, acked, requests });
                let recheck = Some(Action::Recheck(recheck));
                let actions =
                    [renewal.map(Action::Renew), recheck, requests, close.then_some(Action::Close)];
                self.commit(session, actions.into_iter().flatten());
            }
            (Err(_), Err(error)) => {
                assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
                return false;
            }
        }
        true
    }

    fn commit(&mut self, session: u8, actions: impl IntoIterator<Item = Action>) {
        let session = SessionId([session; 16]);
        let commands = actions.into_iter().map(|action| Command { session, action }).collect();
        let reading = Reading { run: 1, monotonic_us: self.now_us, wall_us: 0 };
        let batch = Batch { reading, commands };
        assert_eq!(decode_batch(encode_batch(batch.clone())).as_ref(), Ok(&batch));
        let mut out = Output {
            events: Some(Vec::new()),
            changes: Some(Vec::new()),
            meter: Some(Box::default()),
        };
        self.state.apply(Leadership::default(), batch, &mut out);
        for (session, event) in out.events.unwrap() {
            if let (Event::Reply(number, _), Some(answered)) =
                (event, self.answered.get_mut(usize::from(session.0[0])))
            {
                *answered = number.max(*answered);
            }
        }
    }

    /// Lists the keys, then lets leases run out, one waiter's after another's.
    pub fn run_down(&mut self) {
        let everything = Query::List { prefix: String::new(), after: None, limit: usize::MAX };
        self.state.query(&everything).unwrap();
        for _ in 0..4 {
            self.now_us += LEASE.end().as_micros() as u64;
            self.commit(0, []);
        }
    }
}

fn assert_within_bound(request: &Request) {
    let alone = pb::ClientFrame { requests: vec![request.clone().into()], ..Default::default() };
    assert!(alone.encoded_len() <= request.bytes_bound(), "{request:?} exceeds its bound");
}

#[test]
fn mutated_frames_are_refused_or_leave_a_state_that_reloads_and_empties() {
    for_all(500, conversation(), |conversation| {
        let (mut leader, accepted) = Leader::after(conversation);
        let frozen = leader.state.freeze();
        let reloaded = State::from_records(frozen.records()).unwrap();
        assert_eq!(reloaded.freeze().digest(), frozen.digest());
        leader.run_down();
        assert_eq!((leader.state.session_count(), leader.state.claim_count()), (0, 0));
        accepted
    });
}

#[test]
fn mutated_hellos_are_refused_or_open_a_session() {
    for_all(2000, (origin(), edits()), |(origin, edits)| {
        let hello = pb::ClientFrame::from(Hello::Open { ttl: *TTL.start(), origin });
        Leader::of(State::default()).receive(0, &mutated(hello.encode_to_vec(), &edits)).into()
    });
}

#[test]
fn arbitrary_bytes_are_refused_or_applied() {
    // Small bytes are the tags and lengths that lead further in.
    let byte = prop_oneof![0..4u8, (1..8u8).prop_map(|field| field << 3), Just(26), any::<u8>()];
    for_all(5000, vec(byte, 0..16), |bytes| {
        if let Ok(batch) = decode_batch(bytes.clone().into()) {
            assert_eq!(decode_batch(encode_batch(batch.clone())), Ok(batch));
        }
        Leader::with_sessions().receive(0, &bytes).into()
    });
}

#[test]
fn every_request_encodes_within_its_bound() {
    for_all(3000, request(), |request| {
        assert_within_bound(&request);
        request.validate().is_ok().into()
    });
}
