//! Properties of locks and semaphores, on random histories that the naive model also plays.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::Index;

use super::naive::{self, Naive};
use super::*;

const TTL: Duration = Duration::from_secs(12);
const SEMAPHORE: &str = "s";

/// An index picks one of the open sessions, or of the live claims.
#[derive(Clone, Debug)]
enum Step {
    Acquire { by: Index, asked: Acquire, under: Vec<Index>, detach: bool },
    GiveUp { claim: Index, unused: bool },
    Receive(Index),
    Extend(Index, Duration),
    Downgrade(Index),
    Revoke { claim: Index, force: bool },
    Replay { claim: Index, by: Index },
    SetLimits(Option<SemaphoreLimits>),
    Renew(Index),
    Close(Index),
    Tick(Duration),
}

fn locks() -> impl Strategy<Value = Target> + Clone {
    let mode = prop_oneof![Just(Mode::Exclusive), Just(Mode::Shared)];
    vec((0..4, mode).prop_map(|(number, mode)| Lock { key: key(number), mode }), 1..3)
        .prop_map(|locks| Target::Locks(Locks::new(locks).unwrap()))
}

fn permits() -> impl Strategy<Value = Permits> + Clone {
    (4..7u32, 1..5u32, weighted(0.8, 0..3), weighted(0.8, 2..5u32)).prop_map(
        |(capacity, permits, tenant, quota)| Permits {
            key: key(SEMAPHORE),
            capacity,
            permits,
            tenant: tenant.map(name),
            quota: tenant.and(quota),
            id: None,
        },
    )
}

fn semaphore() -> impl Strategy<Value = Target> + Clone {
    permits().prop_map(|permits| Target::Permits(Box::new(permits)))
}

fn steps(target: impl Strategy<Value = Target> + 'static) -> impl Strategy<Value = Vec<Step>> {
    let (pick, rarely, time) =
        (any::<Index>, || prop::bool::weighted(0.2), || (1..6u64).prop_map(secs));
    let terms = (rarely(), weighted(0.25, time()), weighted(0.15, time()), any::<bool>());
    let acquire = (pick(), target, terms, vec(pick(), 0..3)).prop_map(
        |(by, target, (is_try, lease, hold, detach), under)| {
            let lease = lease.map(|lease| lease + hold.unwrap_or_default());
            let asked =
                Acquire { wait: !is_try, lease, hold_at_least: hold, ..Acquire::new(target) };
            Step::Acquire { by, asked, under, detach: detach && lease.is_some() }
        },
    );
    let limits = (0..8u32, weighted(0.5, 0..4u32), 0..4u32).prop_map(|(capacity, default, own)| {
        let quotas = [(name(0), own.min(capacity))].into();
        SemaphoreLimits {
            capacity,
            default_quota: default.map(|quota| quota.min(capacity)),
            quotas,
        }
    });
    let step = prop_oneof![
        24 => acquire,
        9 => (pick(), rarely()).prop_map(|(claim, unused)| Step::GiveUp { claim, unused }),
        6 => pick().prop_map(Step::Receive),
        2 => (pick(), time()).prop_map(|(claim, lease)| Step::Extend(claim, lease)),
        2 => pick().prop_map(Step::Downgrade),
        2 => (pick(), rarely()).prop_map(|(claim, force)| Step::Revoke { claim, force }),
        3 => (pick(), pick()).prop_map(|(claim, by)| Step::Replay { claim, by }),
        1 => weighted(0.6, limits).prop_map(Step::SetLimits),
        4 => pick().prop_map(Step::Renew),
        1 => pick().prop_map(Step::Close),
        4 => time().prop_map(Step::Tick),
    ];
    vec(step, 1..70)
}

/// The state machine and the naive model, played side by side.
#[derive(Default)]
struct Play {
    driver: Driver,
    naive: Naive,
    /// Counts out sessions, handles and request ids.
    serial: u64,
    /// The claims whose owners have been told that they hold, early or not.
    told: BTreeSet<Token>,
}

impl Play {
    fn run(driver: Driver, steps: Vec<Step>) -> Self {
        let mut play = Self { driver, ..Self::default() };
        for step in steps {
            while play.naive.sessions.len() < 3 {
                let id = session(play.fresh());
                play.driver.open(id, TTL);
                play.naive.sessions.push((id, play.naive.now + TTL));
            }
            let mut events = play.step(step).unwrap_or_default();
            play.naive.expire();
            play.driver.hand_over.settle(&play.driver.state, &mut events);
            play.check(events);
        }
        play
    }

    fn fresh(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    fn session(&self, pick: Index) -> SessionId {
        pick.get(&self.naive.sessions).0
    }

    fn pick(&self, pick: Index, only: impl Fn(&naive::Claim) -> bool) -> Option<&naive::Claim> {
        let claims: Vec<_> = self.naive.claims.iter().filter(|claim| only(claim)).collect();
        (!claims.is_empty()).then(|| *pick.get(&claims))
    }

    fn owned(&self, pick: Index) -> Option<(Token, SessionId, ClaimId)> {
        let claim = self.pick(pick, |claim| claim.owner.is_some())?;
        claim.owner.map(|(session, id)| (claim.token, session, id))
    }

    /// Sends a request, and then a duplicate, which must change nothing and get the same answer.
    fn send(&mut self, session: SessionId, request: Request) -> Events {
        let events = self.driver.send(session, vec![request]);
        let first = self.driver.numbers[&session];
        let again = Action::Requests { first, acked: 0, requests: vec![Request::Shed] };
        assert_eq!(answer(&self.driver.act(session, again)), answer(&events));
        events
    }

    fn acquire(
        &mut self,
        by: SessionId,
        mut asked: Acquire,
        under: &[Index],
        detach: bool,
    ) -> Events {
        let is_own = |claim: &naive::Claim| claim.owner.is_some_and(|(session, _)| session == by);
        asked.under = under.iter().filter_map(|i| Some(self.pick(*i, is_own)?.owner?.1)).collect();
        asked.detach = detach.then(|| {
            let (handle, id) = (Handle(padded(&self.fresh())), RequestId(name(self.fresh())));
            Box::new(Detach { handle, request_id: Some(id), origin: None })
        });
        let events = self.send(by, Request::Acquire(asked.clone()));
        let outcome = answer(&events).map_err(|error| error.kind()).map(|reply| match reply {
            Reply::Blocked(_) => None,
            reply => Some(matches!(reply, Reply::Held(_))),
        });
        assert_eq!(outcome, self.naive.acquire((by, self.driver.numbers[&by]), asked));
        events
    }

    fn step(&mut self, step: Step) -> Option<Events> {
        Some(match step {
            Step::Acquire { by, asked, under, detach } => {
                self.acquire(self.session(by), asked, &under, detach)
            }
            Step::GiveUp { claim, unused } => {
                let (token, session, id) = self.owned(claim)?;
                self.naive.give_up(token, unused);
                self.send(session, Request::GiveUp { claim: ClaimRef::Own(id), unused })
            }
            Step::Receive(claim) => {
                let (token, session, id) = self.owned(claim)?;
                self.naive.claim(token).given_up = true;
                let mut grants = Vec::new();
                self.driver.hand_over.give_up(&self.driver.state, session, id, &mut grants);
                // It must be complete without the help of `settle`.
                self.check(grants);
                Vec::new()
            }
            Step::Extend(claim, lease) => {
                let (token, session, id) = self.owned(claim)?;
                self.naive.extend(token, lease);
                let mut events =
                    self.send(session, Request::Extend { claim: ClaimRef::Own(id), lease });
                // Only a guard extends, so the reply is no grant.
                events.pop();
                events
            }
            Step::Downgrade(claim) => {
                let (token, session, id) = self.owned(claim)?;
                self.naive.downgrade(token);
                self.send(session, Request::Downgrade(id))
            }
            Step::Revoke { claim, force } => {
                let claim = self.pick(claim, |_| true)?;
                let key = claim.locks().last().map_or(key(SEMAPHORE), |lock| lock.key.clone());
                let token = claim.token;
                self.naive.revoke(token, force);
                self.send(
                    self.naive.sessions[0].0,
                    Request::Revoke { key, token: Some(token), force },
                )
            }
            Step::Replay { claim, by } => {
                let may_replay =
                    |c: &naive::Claim| c.asked.detach.is_some() && !c.revoked && !c.lingering;
                let (by, claim) = (self.session(by), self.pick(claim, may_replay)?);
                let (token, asked) =
                    (claim.token, Acquire { under: vec![], ..claim.asked.clone() });
                let events = self.send(by, Request::Acquire(asked));
                let claim = self.naive.claim(token);
                claim.untaken = !claim.holds();
                (claim.owner, claim.under) = (Some((by, self.driver.numbers[&by])), vec![]);
                events
            }
            Step::SetLimits(limits) => {
                self.naive.set_limits(limits.clone());
                let request =
                    Request::SetLimits { key: key(SEMAPHORE), limits: limits.map(Box::new) };
                self.send(self.naive.sessions[0].0, request)
            }
            Step::Renew(by) => {
                let (id, deadline) = by.get_mut(&mut self.naive.sessions);
                *deadline = self.naive.now + TTL;
                self.driver.act(*id, Action::Renew(0))
            }
            Step::Close(by) => {
                let session = self.session(by);
                self.naive.end_session(session);
                self.driver.act(session, Action::Close)
            }
            Step::Tick(time) => {
                self.naive.now += time;
                self.driver.tick(time)
            }
        })
    }

    fn check(&mut self, events: Events) {
        for (_, event) in events {
            if let Event::Granted(_, grant) | Event::Reply(_, Ok(Reply::Held(grant))) = event {
                self.told.insert(grant.token);
            }
        }
        let Self { driver, naive, told, .. } = self;
        let queries = (0..4).map(key).chain([key(SEMAPHORE)]).map(Query::Show);
        let shown = queries.flat_map(|query| match driver.state.query(&query) {
            Ok(Answer::Keys(keys)) => keys,
            other => panic!("show was answered with {other:?}"),
        });
        let mut actual = BTreeSet::new();
        for info in shown {
            let counts = [info.holders.len() as u64, info.waiters.len() as u64];
            assert_eq!([info.holder_count, info.waiter_count], counts);
            for (claims, holds) in [(&info.holders, true), (&info.waiters, false)] {
                for claim in claims {
                    let check = Query::Check { key: info.key.clone(), token: claim.token };
                    assert_eq!(driver.state.query(&check), Ok(Answer::Live(true)));
                    actual.insert((claim.token, holds, claim.ends_in));
                }
            }
        }
        let ends_in = |claim: &naive::Claim| claim.deadline.map(|at| at - naive.now);
        let expected =
            naive.claims.iter().map(|claim| (claim.token, claim.holds(), ends_in(claim)));
        assert_eq!(actual, expected.collect());

        let holders = naive.claims.iter().filter(|claim| claim.holds() && !claim.revoked);
        for claim in holders.chain(naive.rightful()) {
            assert!(told.contains(&claim.token), "{} was not told that it holds", claim.token);
        }
        // A minimum hold, and a handle, protect a key whatever the asker has given up.
        let relies = |claim: &&naive::Claim| {
            let outlasts = claim.asked.hold_at_least.is_some() || claim.asked.detach.is_some();
            told.contains(&claim.token) && (outlasts || !claim.given_up)
        };
        for a in naive.claims.iter().filter(relies) {
            assert!(a.holds() || a.permits().is_none(), "{} has permits early", a.token);
            for b in naive.claims.iter().filter(relies).filter(|b| b.token < a.token) {
                assert!(!a.conflicts_with(b), "{} and {} both hold", a.token, b.token);
            }
        }
    }
}

/// Lets everything run out, after which nothing may be left of it.
fn assert_drains(driver: &mut Driver) {
    while let Some(time) = driver.state.next_deadline() {
        driver.tick(time);
    }
    let state = &driver.state;
    let permanent = 1 + state.semaphores.limits.len() + state.stock.items.len();
    assert_eq!(state.freeze().records().count(), permanent);
    assert_eq!(state.semaphores.by_key.len(), state.semaphores.limits.len());
    let State { queues, followers, by_handle, nested, .. } = state;
    let sizes = [queues.by_key.len(), queues.queues.len(), queues.places.len(), followers.len()];
    assert_eq!(sizes, [0; 4]);
    assert_eq!([by_handle.len(), nested.len(), state.semaphores.tenants.len()], [0; 3]);
}

#[test]
fn locks_behave_like_the_naive_model() {
    for_all(300, steps(locks()), |steps| {
        assert_drains(&mut Play::run(Driver::default(), steps).driver)
    });
}

#[test]
fn semaphores_behave_like_the_naive_model() {
    for_all(300, steps(semaphore()), |steps| {
        assert_drains(&mut Play::run(Driver::default(), steps).driver);
    });
}

#[test]
fn a_state_restored_at_any_point_has_the_same_digest_and_behaviour() {
    for_all(25, steps(prop_oneof![locks(), semaphore()]), |steps| {
        assert_drains(&mut Play::run(Driver::replicated(), steps).driver);
    });
}

#[test]
fn damaged_records_are_refused_or_harmless() {
    let damage = vec((any::<Index>(), any::<Index>(), 0..8u8), 12);
    for_all(60, (steps(prop_oneof![locks(), semaphore()]), damage), |(steps, damage)| {
        let frozen = Play::run(Driver::default(), steps).driver.state.freeze();
        for (which, offset, bit) in damage {
            let mut records: Vec<_> = frozen.records().collect();
            let record = records.swap_remove(which.index(records.len()));
            let mut bytes = encode(&record);
            *offset.get_mut(&mut bytes) ^= 1 << bit;
            for replacement in [vec![], vec![record; 2], decode(&bytes).into_iter().collect()] {
                match State::from_records(records.iter().cloned().chain(replacement)) {
                    Ok(state) => {
                        // As after any restart. The old leader's clock readings would stop time.
                        let leadership = Leadership { term: u64::MAX, node: 0 };
                        assert_drains(&mut Driver { state, leadership, ..Driver::default() });
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Storage),
                }
            }
        }
    });
}

/// One of the tenants keeps asking for single permits. Everybody who asked before is still served.
#[test]
fn no_grant_exceeds_a_limit_and_no_large_request_or_quiet_tenant_starves() {
    let can_fit = |asked: &Permits| asked.quota.is_none_or(|quota| asked.permits <= quota);
    for_all(100, vec(permits().prop_filter("it fits", can_fit), 1..10), |first| {
        let noisy = Permits { permits: 1, ..first[0].clone() };
        let (mut driver, me) = (Driver::default(), session("me"));
        driver.open(me, TTL);
        let mut waiting = BTreeMap::new();
        let mut held: Vec<(ClaimId, Permits)> = Vec::new();
        let mut arriving = [vec![noisy.clone(); 3], first].concat();
        let last = arriving.len() as u64;
        // For each, its tenant and then everybody may have to drain: at most 6 holders each time.
        for _ in 0..12 * last {
            let mut requests: Vec<_> =
                held.first().map(|(id, _)| give_up(*id)).into_iter().collect();
            held.drain(..requests.len());
            for asked in std::mem::replace(&mut arriving, vec![noisy.clone(); 2]) {
                let target = Target::Permits(Box::new(asked.clone()));
                requests.push(Request::Acquire(Acquire::new(target)));
                let before = driver.numbers.get(&me).copied().unwrap_or(0);
                waiting.insert(before + requests.len() as u64, asked);
            }
            for (_, event) in driver.send(me, requests) {
                if let Event::Granted(id, _) | Event::Reply(id, Ok(Reply::Held(_))) = event {
                    held.push((id, waiting.remove(&id).unwrap()));
                }
            }
            assert!(!held.is_empty(), "all permits are free while claims wait");
            for (_, asked) in &held {
                let all = || held.iter().map(|(_, other)| other);
                let kin = all().filter(|other| other.tenant == asked.tenant);
                assert!(all().map(|other| other.permits).sum::<u32>() <= asked.capacity);
                assert!(kin.map(|other| other.permits).sum::<u32>() <= asked.quota.unwrap_or(6));
            }
            if waiting.keys().all(|id| *id > last) {
                return;
            }
        }
        panic!("{:?} starved", waiting.first_key_value());
    });
}

#[test]
fn the_rule_on_a_plain_list_admits_whom_the_state_machine_does() {
    for_all(200, vec(permits(), 2..14), |asked| {
        let (mut driver, me) = (Driver::default(), session("me"));
        driver.open(me, TTL);
        let acquire = |asked: &Permits| Acquire::new(Target::Permits(Box::new(asked.clone())));
        let (mut holders, mut waiters) = (Vec::new(), Vec::new());
        for (_, event) in driver.send(me, asked.iter().map(acquire).map(Request::Acquire).collect())
        {
            match event {
                Event::Reply(id, Ok(Reply::Held(_))) => holders.push(id),
                Event::Reply(id, Ok(Reply::Waiting(_))) => waiters.push(id),
                _ => {}
            }
        }
        let Some(released) = holders.pop() else { return };
        let granted = driver.send(me, vec![give_up(released)]).into_iter();
        let granted = granted.filter_map(|(_, event)| match event {
            Event::Granted(id, grant) => Some((waiters.binary_search(&id).ok()?, grant.capacity?)),
            _ => None,
        });
        let list = |ids: &[u64]| -> Vec<_> {
            ids.iter().map(|id| asked[*id as usize - 1].clone()).collect()
        };
        let admitted = crate::state::admitted(&list(&holders), &list(&waiters));
        assert_eq!(admitted, granted.collect::<Vec<_>>());
    });
}
