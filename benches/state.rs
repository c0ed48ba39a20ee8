//! What the state machine alone costs, in time and memory: `cargo bench --bench state`.
//!
//! Times cover `State::apply` with events on, as on a leader, and are medians over batches. Building
//! a batch is not timed. Memory is the bytes asked of the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenure::model::*;
use tenure::state::{HandOver, Output, State};

const BATCHES: usize = 400;
const CYCLES_PER_BATCH: usize = 256;
const SESSION: SessionId = SessionId([1; 16]);

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: both methods hand their arguments, unchanged, to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A state with one session, and the requests for its next batch.
struct Bench {
    state: State,
    out: Output,
    applied: RequestNo,
    pending: Vec<Request>,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    nanos: f64,
    allocations: f64,
}

impl Bench {
    fn new() -> Self {
        let out = Output { events: Some(Vec::new()), ..Output::default() };
        let mut bench = Self { state: State::default(), out, applied: 0, pending: Vec::new() };
        let origin = Arc::new(Origin { host: name("bench"), pid: 0 });
        bench.apply(Action::Open { ttl: limits::TTL_DEFAULT, origin });
        bench
    }

    fn apply(&mut self, action: Action) -> Cost {
        let commands = vec![Command { session: SESSION, action }];
        let batch = Batch { reading: Reading::default(), commands };
        let (allocations, start) = (ALLOCATIONS.get(), Instant::now());
        self.state.apply(Leadership::default(), batch, &mut self.out);
        let nanos = start.elapsed().as_nanos() as f64;
        let allocations = (ALLOCATIONS.get() - allocations) as f64;
        for (_, event) in self.out.events.iter_mut().flat_map(|events| events.drain(..)) {
            assert!(!matches!(event, Event::Reply(_, Err(_))), "{event:?}");
        }
        Cost { nanos, allocations }
    }

    fn push(&mut self, request: Request) -> RequestNo {
        self.pending.push(request);
        self.applied + self.pending.len() as u64
    }

    fn flush(&mut self) -> Cost {
        let (acked, requests) = (self.applied, std::mem::take(&mut self.pending));
        self.applied += requests.len() as u64;
        self.apply(Action::Requests { first: acked + 1, acked, requests })
    }

    fn fill(&mut self, requests: impl Iterator<Item = Request>) -> VecDeque<RequestNo> {
        let push = |request| {
            if self.pending.len() == 1024 {
                self.flush();
            }
            self.push(request)
        };
        let numbers = requests.map(push).collect();
        self.flush();
        numbers
    }

    /// The cost of one of the `cycles` that each call of `batch` spends.
    fn measure(&mut self, cycles: usize, mut batch: impl FnMut(&mut Self) -> Cost) -> Cost {
        let count = BATCHES * CYCLES_PER_BATCH / cycles;
        let mut costs: Vec<_> = (0..count).map(|_| batch(self)).collect();
        costs.sort_by(|a, b| a.nanos.total_cmp(&b.nanos));
        let Cost { nanos, allocations } = costs[count / 2];
        Cost { nanos: nanos / cycles as f64, allocations: allocations / cycles as f64 }
    }

    /// Acquires in one entry and releases in the next, as a client must.
    fn cycles(&mut self, acquire: impl Fn(usize) -> Request, held: usize) -> Cost {
        self.measure(held, |bench| {
            let ids: Vec<_> = (0..held).map(|worker| bench.push(acquire(worker))).collect();
            let first = bench.flush();
            bench.pending.extend(ids.into_iter().map(give_up));
            let second = bench.flush();
            Cost {
                nanos: first.nanos + second.nanos,
                allocations: first.allocations + second.allocations,
            }
        })
    }

    /// Times give-ups alone, four to an entry. Each claim is replaced, so the queue keeps its length.
    fn give_ups(
        &mut self,
        mut ids: VecDeque<ClaimId>,
        position: usize,
        mut replacement: impl FnMut() -> Request,
    ) -> Cost {
        self.measure(4, |bench| {
            bench.pending.extend(ids.drain(position..position + 4).map(give_up));
            let cost = bench.flush();
            ids.extend((0..4).map(|_| bench.push(replacement())));
            bench.flush();
            cost
        })
    }
}

fn name(text: impl ToString) -> Name {
    Name::new("name", text.to_string()).unwrap()
}

fn key(number: usize) -> Key {
    Key::new(format!("order:{number}")).unwrap()
}

fn lock(number: usize) -> Request {
    let locks = Locks::new([Lock { key: key(number), mode: Mode::Exclusive }]).unwrap();
    Request::Acquire(Acquire::new(Target::Locks(locks)))
}

fn permit(tenant: Option<usize>) -> Request {
    let (quota, tenant) = (tenant.map(|_| 1), tenant.map(name));
    let permits = Permits { key: key(0), capacity: 1 << 20, permits: 1, tenant, quota, id: None };
    Request::Acquire(Acquire::new(Target::Permits(Box::new(permits))))
}

fn give_up(id: ClaimId) -> Request {
    Request::GiveUp { claim: ClaimRef::Own(id), unused: false }
}

fn print_cost(what: &str, Cost { nanos, allocations }: Cost) {
    println!("{what:<58}{nanos:>8.0} ns {allocations:>5.2} allocations");
}

fn print_ratio(what: &str, [small, large]: [Cost; 2]) {
    let ratio = large.nanos / small.nanos;
    println!("{what:<58}{:>8.0} ns against {:.0} ns: {ratio:.2}x", large.nanos, small.nanos);
}

fn print_figure(what: &str, figure: f64, unit: &str) {
    println!("{what:<58}{figure:>8.1} {unit}");
}

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = black_box(work());
    print_figure(what, start.elapsed().as_secs_f64() * 1e6, "µs");
    result
}

fn queues() {
    let queue = |waiters: usize, position| {
        let mut bench = Bench::new();
        let ids = bench.fill((0..=waiters).map(|_| lock(0)));
        bench.give_ups(ids, position, || lock(0))
    };
    print_ratio("release, 100,000 waiters against 10", [10, 100_000].map(|n| queue(n, 0)));
    print_ratio("cancel in the middle, the same", [10, 100_000].map(|n| queue(n, n / 2)));

    // Each tenant holds one permit, its whole quota, and each release admits that tenant's next.
    let semaphore = |(tenants, waiters)| {
        let mut bench = Bench::new();
        let mut claims = (0..tenants).cycle().map(|tenant| permit(Some(tenant)));
        let ids = bench.fill(claims.by_ref().take(tenants + waiters));
        bench.give_ups(ids, 0, || claims.next().unwrap())
    };
    let costs = [(10, 10), (10_000, 100_000)].map(semaphore);
    print_ratio("permit release, 10,000 tenants, 100,000 waiters, against 10", costs);
}

fn hand_over() {
    let mut bench = Bench::new();
    let ids = bench.fill((0..CYCLES_PER_BATCH).map(lock));
    let cost = bench.measure(ids.len(), |bench| {
        let (mut memo, mut grants) = (HandOver::default(), Vec::new());
        let (allocations, start) = (ALLOCATIONS.get(), Instant::now());
        ids.iter().for_each(|id| memo.give_up(&bench.state, SESSION, *id, &mut grants));
        memo.settle(&bench.state, &mut grants);
        let nanos = start.elapsed().as_nanos() as f64;
        Cost { nanos, allocations: (ALLOCATIONS.get() - allocations) as f64 }
    });
    print_cost("early hand-over's note of an uncontended release", cost);
}

fn stock() {
    let write = |write| Request::Stock(Box::new(write));
    let amount = |quantity| vec![Amount { key: key(0), quantity }];
    let mut bench = Bench::new();
    bench.fill([write(StockWrite::Add(amount(1 << 40)))].into_iter());
    let (before, mut sales) = (LIVE_BYTES.get(), 0);
    let cost = bench.measure(CYCLES_PER_BATCH, |bench| {
        for _ in 0..CYCLES_PER_BATCH {
            sales += 1;
            let (id, expires_in) = (name(sales), Duration::from_secs(60));
            bench.push(write(StockWrite::Reserve { id: id.clone(), items: amount(1), expires_in }));
            bench.push(write(StockWrite::Confirm(vec![id])));
        }
        bench.flush()
    });
    print_cost("reserve and confirm, one item", cost);
    let bytes = (LIVE_BYTES.get() - before) as f64;
    print_figure("memory per settled reservation", bytes / sales as f64, "bytes");
}

fn a_million_locks() {
    const HELD: usize = 1_000_000;
    let mut bench = Bench::new();
    let before = LIVE_BYTES.get();
    bench.fill((0..HELD).map(lock));
    let bytes = || (LIVE_BYTES.get() - before) as f64;
    print_figure("memory per held lock, 1,000,000 held", bytes() / HELD as f64, "bytes");
    let cost = bench.cycles(|worker| lock(HELD + worker), CYCLES_PER_BATCH);
    print_cost("  acquire and release beside them", cost);
    let page = Query::List { prefix: "order:5".into(), after: None, limit: 100 };
    timed("  a page of 100 keys", || bench.state.query(&page)).unwrap();
    let frozen = timed("  freeze", || bench.state.freeze());
    timed("  digest", || frozen.digest());
    timed("  load from records", || State::from_records(frozen.records())).unwrap();
    drop(frozen);
    bench.fill((1..=HELD as u64).map(give_up));
    print_figure("  memory left once all are released", bytes() / 1024.0, "KiB");
}

fn main() {
    print_cost("acquire and release, one key", Bench::new().cycles(lock, 1));
    print_cost(
        "acquire and release, 256 keys at a time",
        Bench::new().cycles(lock, CYCLES_PER_BATCH),
    );
    let cost = Bench::new().cycles(|_| permit(None), CYCLES_PER_BATCH);
    print_cost("acquire and release, 256 permits at a time", cost);
    hand_over();
    queues();
    stock();
    a_million_locks();
}
