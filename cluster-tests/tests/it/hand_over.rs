//! An exhaustive search of early hand-over, on the real `state` code.
//!
//! Three claims queue on one key. Their owners give up or downgrade at any moment, through the
//! leader or through a deposed one. Any request may be lost in an election and sent again later,
//! or never. One mishap may happen besides: a revoke, a replay, a session's end, or time passing.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use stateright::{Checker, Model, Property};
use tenure::model::*;
use tenure::state::{HandOver, Output, State};

const LEASE: Duration = Duration::from_secs(1);
/// Outlasts the one step that time takes, as the sessions do.
const LONG: Duration = Duration::from_secs(60);
/// The session that revokes, and replays a detached claim's request.
const OUTSIDER: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Terms {
    Exclusive,
    Shared,
    Leased,
    MinimumHold,
    Detached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    Waiting,
    Holding { is_leased: bool },
    Done,
}

/// What one claim's owner believes and has asked for.
#[derive(Clone, Debug)]
struct Owner {
    terms: Terms,
    phase: Phase,
    mode: Mode,
    /// Its grant's token, once it has been told.
    token: Option<Token>,
    requests: Vec<Request>,
    /// Whether the leader lacks some of them.
    must_resend: bool,
}

#[derive(Clone)]
struct Leader {
    state: Arc<State>,
    digest: u128,
    hand_over: HandOver,
}

#[derive(Clone)]
struct World {
    leader: Leader,
    deposed: Option<Leader>,
    uncommitted: Vec<Command>,
    owners: Vec<Owner>,
    now: Duration,
    had_mishap: bool,
    tokens_fell: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    GiveUp { owner: usize, to_deposed: bool },
    Downgrade(usize),
    Resend(usize),
    Commit,
    Elect,
    Revoke(usize),
    EndSession(usize),
    Replay,
    PassTime,
}

fn session(owner: usize) -> SessionId {
    SessionId([owner as u8; 16])
}

fn key() -> Key {
    Key::new("k").unwrap()
}

impl Owner {
    fn new(terms: Terms, index: usize) -> Self {
        let mode = if terms == Terms::Shared { Mode::Shared } else { Mode::Exclusive };
        let mut acquire =
            Acquire::new(Target::Locks(Locks::new([Lock { key: key(), mode }]).unwrap()));
        match terms {
            Terms::Exclusive | Terms::Shared => {}
            Terms::Leased => acquire.lease = Some(LEASE),
            Terms::MinimumHold => acquire.hold_at_least = Some(LONG),
            Terms::Detached => {
                let request_id = Some(RequestId(Name::new("id", "job").unwrap()));
                acquire.lease = Some(LONG);
                acquire.detach = Some(Box::new(Detach {
                    handle: Handle([index as u8; 16]),
                    request_id,
                    origin: None,
                }));
            }
        }
        Self {
            terms,
            phase: Phase::Waiting,
            mode,
            token: None,
            requests: vec![Request::Acquire(acquire)],
            must_resend: false,
        }
    }

    fn holds(&self) -> bool {
        matches!(self.phase, Phase::Holding { .. })
    }
}

impl World {
    /// The first two claims are committed. The third has only been received.
    fn new(terms: [Terms; 3]) -> Self {
        let mut world = Self {
            leader: Leader { state: Arc::default(), digest: 0, hand_over: HandOver::default() },
            deposed: None,
            uncommitted: Vec::new(),
            owners: terms
                .into_iter()
                .enumerate()
                .map(|(index, terms)| Owner::new(terms, index))
                .collect(),
            now: Duration::ZERO,
            had_mishap: false,
            tokens_fell: false,
        };
        let origin = Arc::new(Origin { host: Name::new("host", "model").unwrap(), pid: 0 });
        for owner in 0..=OUTSIDER {
            world.apply(Some(Command {
                session: session(owner),
                action: Action::Open { ttl: LONG, origin: origin.clone() },
            }));
        }
        (0..3).for_each(|owner| world.send(owner, false));
        (0..2).for_each(|_| world.take(Step::Commit));
        world
    }

    fn apply(&mut self, command: Option<Command>) {
        let reading = Reading { run: 0, monotonic_us: self.now.as_micros() as u64, wall_us: 0 };
        let mut output = Output { events: Some(Vec::new()), ..Output::default() };
        let Leader { state, digest, hand_over } = &mut self.leader;
        Arc::make_mut(state).apply(
            Leadership::default(),
            Batch { reading, commands: command.into_iter().collect() },
            &mut output,
        );
        *digest = state.freeze().digest();
        let mut events = output.events.unwrap();
        hand_over.settle(state, &mut events);
        self.tell(events);
    }

    /// Only grants are delivered: bad news may always be slow.
    fn tell(&mut self, events: Vec<(SessionId, Event)>) {
        for (SessionId([index, ..]), event) in events {
            let (Event::Granted(1, grant) | Event::Reply(1, Ok(Reply::Held(grant)))) = event else {
                continue;
            };
            let Some(Owner { phase: Phase::Waiting, mode, .. }) =
                self.owners.get(usize::from(index))
            else {
                continue;
            };
            let is_later =
                |other: &Owner| other.mode.conflicts_with(*mode) && other.token > Some(grant.token);
            self.tokens_fell |= self.owners.iter().any(is_later);
            let owner = &mut self.owners[usize::from(index)];
            owner.phase =
                Phase::Holding { is_leased: grant.lease_left.is_some_and(|left| left <= LEASE) };
            owner.token = Some(grant.token);
        }
    }

    /// Sends all of an owner's requests. Those that were applied before take no further effect.
    fn send(&mut self, owner: usize, to_deposed: bool) {
        let requests = self.owners[owner].requests.clone();
        let leader = self.deposed.as_mut().filter(|_| to_deposed).unwrap_or(&mut self.leader);
        let mut grants = Vec::new();
        if let Some(Request::GiveUp { .. }) = requests.last() {
            leader.hand_over.give_up(&leader.state, session(owner), 1, &mut grants);
        }
        self.tell(grants);
        self.owners[owner].must_resend = to_deposed;
        if !to_deposed {
            self.uncommitted.push(Command {
                session: session(owner),
                action: Action::Requests { first: 1, acked: 0, requests },
            });
        }
    }

    fn take(&mut self, step: Step) {
        self.had_mishap |= matches!(
            step,
            Step::Revoke(_)
                | Step::EndSession(_)
                | Step::Replay
                | Step::PassTime
                | Step::Downgrade(_)
        );
        match step {
            Step::GiveUp { owner, to_deposed } => {
                let unused = !self.owners[owner].holds();
                self.owners[owner].phase = Phase::Done;
                self.owners[owner]
                    .requests
                    .push(Request::GiveUp { claim: ClaimRef::Own(1), unused });
                self.send(owner, to_deposed);
            }
            Step::Downgrade(owner) => {
                self.owners[owner].mode = Mode::Shared;
                self.owners[owner].requests.push(Request::Downgrade(1));
                self.send(owner, false);
            }
            Step::Resend(owner) => self.send(owner, false),
            Step::Commit => {
                let command = self.uncommitted.remove(0);
                self.apply(Some(command));
            }
            Step::Elect => {
                self.deposed = Some(self.leader.clone());
                self.leader.hand_over = HandOver::default();
                for Command { session: SessionId([index, ..]), .. } in self.uncommitted.drain(..) {
                    self.owners[usize::from(index)].must_resend = true;
                }
            }
            Step::Revoke(owner) => {
                let requests = vec![Request::Revoke {
                    key: key(),
                    token: Some(owner as Token + 1),
                    force: false,
                }];
                self.apply(Some(Command {
                    session: session(OUTSIDER),
                    action: Action::Requests { first: 1, acked: 0, requests },
                }));
            }
            // An owner gives its guard up for lost before its session can end.
            Step::EndSession(owner) => {
                self.owners[owner].phase = Phase::Done;
                self.apply(Some(Command { session: session(owner), action: Action::Close }));
            }
            Step::Replay => {
                self.owners.push(Owner::new(Terms::Detached, OUTSIDER));
                self.send(OUTSIDER, false);
            }
            Step::PassTime => {
                self.now += LEASE;
                for owner in self
                    .owners
                    .iter_mut()
                    .filter(|owner| owner.phase == Phase::Holding { is_leased: true })
                {
                    owner.phase = Phase::Done;
                }
                self.apply(None);
            }
        }
    }

    /// Whether a holder meets a rival that holds, or whose minimum hold has begun.
    fn has_two_holders(&self) -> bool {
        let excludes = |owner: &Owner| {
            owner.holds() || (owner.terms == Terms::MinimumHold && owner.token.is_some())
        };
        let pairs =
            self.owners.iter().enumerate().flat_map(|(index, one)| {
                self.owners[..index].iter().map(move |other| (one, other))
            });
        pairs.into_iter().any(|(one, other)| {
            excludes(one) && excludes(other) && one.mode.conflicts_with(other.mode)
        })
    }

    /// Whether the second claim lives on, though its give-up has been applied.
    fn has_ignored_give_up(&self) -> bool {
        let Owner { terms, requests, must_resend, .. } = &self.owners[1];
        let is_applied = matches!(requests.last(), Some(Request::GiveUp { .. }))
            && !must_resend
            && self.uncommitted.iter().all(|command| command.session != session(1));
        let check = Query::Check { key: key(), token: 2 };
        is_applied
            && *terms != Terms::MinimumHold
            && self.leader.state.query(&check) == Ok(Answer::Live(true))
    }

    /// Whether the committed state has ended a claim that its owner believes it holds.
    fn has_forgotten_holder(&self) -> bool {
        self.owners.iter().filter(|owner| owner.holds()).any(|owner| {
            self.leader.state.query(&Query::Check { key: key(), token: owner.token.unwrap() })
                != Ok(Answer::Live(true))
        })
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for Leader { digest, hand_over, .. } in self.deposed.iter().chain([&self.leader]) {
            write!(f, "{digest:x} {hand_over:?} ")?;
        }
        for Owner { terms, phase, mode, token, requests, must_resend } in &self.owners {
            write!(f, "{:?}", (terms, phase, mode, token, requests.len(), must_resend))?;
        }
        for Command { session, action } in &self.uncommitted {
            let Action::Requests { requests, .. } = action else {
                unreachable!("all else is applied at once")
            };
            write!(f, "{:?}", (session.0[0], requests.len()))?;
        }
        write!(f, "{:?}", (self.now, self.had_mishap, self.tokens_fell))
    }
}

// `State` cannot be compared, but its digest can, and the text above holds all the rest.
impl Hash for World {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        format!("{self:?}").hash(hasher);
    }
}

impl PartialEq for World {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}

struct Search([Terms; 3]);

impl Model for Search {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(self.0)]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        let is_calm = !world.had_mishap;
        for (index, owner) in world.owners.iter().enumerate() {
            // The first two are enough to hand over along a chain.
            if owner.phase != Phase::Done && index < 2 {
                steps.push(Step::GiveUp { owner: index, to_deposed: false });
                steps.extend(
                    world
                        .deposed
                        .is_some()
                        .then_some(Step::GiveUp { owner: index, to_deposed: true }),
                );
            }
            steps.extend(owner.must_resend.then_some(Step::Resend(index)));
        }
        steps.extend((!world.uncommitted.is_empty()).then_some(Step::Commit));
        steps.extend(world.deposed.is_none().then_some(Step::Elect));
        if is_calm {
            let second = &world.owners[1];
            steps.extend(
                (second.holds() && second.terms == Terms::Exclusive).then_some(Step::Downgrade(1)),
            );
            // A revoke is meant to cut a minimum hold short.
            steps.extend((second.terms != Terms::MinimumHold).then_some(Step::Revoke(1)));
            steps.push(Step::EndSession(1));
            steps.extend(self.0.contains(&Terms::Leased).then_some(Step::PassTime));
            // A caller retries only after it has abandoned the first attempt.
            steps.extend(
                (self.0[0] == Terms::Detached && world.owners[0].phase == Phase::Done)
                    .then_some(Step::Replay),
            );
        }
    }

    fn next_state(&self, world: &World, step: Step) -> Option<World> {
        let mut next = world.clone();
        next.take(step);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no two holders", |_, world: &World| !world.has_two_holders()),
            Property::always("a give-up takes effect", |_, world: &World| {
                !world.has_ignored_give_up()
            }),
            Property::always("tokens rise", |_, world: &World| !world.tokens_fell),
            Property::always("a holder's claim lives", |_, world: &World| {
                !world.has_forgotten_holder()
            }),
        ]
    }
}

#[test]
fn early_hand_over_is_safe_in_every_interleaving() {
    use Terms::*;
    let queues = [
        [Exclusive, Exclusive, Exclusive],
        [Exclusive, Exclusive, Shared],
        [Shared, Shared, Exclusive],
        [Shared, Exclusive, Shared],
        [Exclusive, Leased, Exclusive],
        [Leased, Exclusive, Exclusive],
        [Exclusive, MinimumHold, Exclusive],
        [MinimumHold, Exclusive, Exclusive],
        [Detached, Exclusive, Exclusive],
    ];
    for terms in queues {
        let search = Search(terms).checker().spawn_bfs().join();
        println!("{terms:?}: {} states", search.unique_state_count());
        if let Some((property, path)) = search.discoveries().into_iter().next() {
            panic!("with {terms:?}, \"{property}\" fails after {:?}", path.into_actions());
        }
    }
}

#[test]
fn the_search_reaches_a_chain_of_hand_overs_with_nothing_committed() {
    let mut world = World::new([Terms::Exclusive; 3]);
    world.take(Step::Commit);
    (0..2).for_each(|owner| world.take(Step::GiveUp { owner, to_deposed: false }));
    assert!(world.owners[2].holds() && world.uncommitted.len() == 2);
}
