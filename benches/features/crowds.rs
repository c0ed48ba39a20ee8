//! Long queues and long listings.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Ok, Result, ensure};
use futures_util::TryStreamExt;
use indicatif::HumanCount;
use tenure::{Client, Guard};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::interfaces::tenure;
use crate::sheet::{Sheet, brief, median};

const SAMPLING_MAX: Duration = Duration::from_secs(5);
const SAMPLES: usize = 51;
/// How many join a queue at a time.
const WAVE: usize = 250;

pub async fn listing(client: &Client, url: Option<&str>, wanted: usize, sheet: &mut Sheet) {
    let (mut guards, per_claim) = (Vec::new(), wanted.min(1000));
    let built = async {
        while guards.len() * per_claim < wanted {
            let keys = (0..per_claim).map(|key| format!("listed:{}:{key}", guards.len()));
            guards.push(client.lock_all(keys).wait_forever().await?);
        }
        Ok(guards.len() * per_claim)
    };
    let count = match built.await {
        Result::Ok(count) => count,
        Err(error) => return sheet.enter("Rust: list", Err(error)),
    };
    let cell =
        |began: Instant| format!("{} in {}", HumanCount(count as u64), brief(began.elapsed()));
    let began = Instant::now();
    let listed = async {
        let listed = client.list("listed:").try_fold(0, async |n, _| Result::Ok(n + 1)).await?;
        ensure!(listed == count, "it listed {listed} of {count}");
        Ok(cell(began))
    };
    sheet.enter("Rust: list", listed.await);
    if let Some(url) = url {
        let began = Instant::now();
        sheet.enter(
            "CLI: list --json",
            tenure(url, "list listed: --json").await.map(|()| cell(began)),
        );
    }
    for guard in guards {
        _ = guard.release().await;
    }
}

struct Queue<'a> {
    client: &'a Client,
    key: String,
    waiters: VecDeque<JoinHandle<tenure::Result<Guard>>>,
}

impl Queue<'_> {
    /// Returns once `count` more wait.
    async fn grow(&mut self, count: usize) -> Result<()> {
        let (queued, mut news) = mpsc::unbounded_channel();
        for _ in 0..count {
            let mut queued = Some(queued.clone());
            let tell = move |_: &_| _ = queued.take().map(|queued| queued.send(()));
            let acquire = self.client.lock(&self.key).wait_forever().on_wait(tell);
            self.waiters.push_back(tokio::spawn(acquire.into_future()));
        }
        drop(queued);
        for _ in 0..count {
            news.recv().await.context("a waiter was refused")?;
        }
        Ok(())
    }

    /// The time from a release to the next grant, and of a cancel and a write behind it.
    async fn sample(&mut self, holder: Guard) -> Result<(Guard, [Duration; 2])> {
        let began = Instant::now();
        drop(holder);
        let holder = self.waiters.pop_front().context("nobody waits")?.await??;
        let passed = began.elapsed();
        self.grow(1).await?;

        let middle = self.waiters.remove(self.waiters.len() / 2).context("nobody waits")?;
        let began = Instant::now();
        middle.abort();
        _ = middle.await;
        // Nobody waits for a cancel. A session's requests apply in order, so this waits for it.
        self.client.try_lock("beside").await?.context("it is taken")?.release().await?;
        let cancelled = began.elapsed();
        self.grow(1).await?;
        Ok((holder, [passed, cancelled]))
    }
}

pub async fn queue(client: &Client, name: &str, wanted: usize, sheet: &mut Sheet) {
    let mut queue = Queue { client, key: name.into(), waiters: VecDeque::new() };
    let measured = async {
        let (began, mut holder) = (Instant::now(), client.lock(name).await?);
        while queue.waiters.len() < wanted {
            queue.grow(WAVE.min(wanted - queue.waiters.len())).await?;
        }
        let length = HumanCount(queue.waiters.len() as u64);
        let (joined, began) = (format!("{length} in {}", brief(began.elapsed())), Instant::now());
        let mut times = [Vec::new(), Vec::new()];
        while times[0].is_empty() || times[0].len() < SAMPLES && began.elapsed() < SAMPLING_MAX {
            let (next, sample) = queue.sample(holder).await?;
            holder = next;
            times.iter_mut().zip(sample).for_each(|(times, time)| times.push(time));
        }
        let [passed, cancelled] = times.map(|times| brief(median(times)));
        Ok([joined, passed, cancelled])
    };
    match measured.await {
        Result::Ok(cells) => {
            for (what, cell) in ["joining", "hand-over", "cancel, then a cycle"].iter().zip(cells) {
                sheet.enter(&format!("Rust, {name}: {what}"), Ok(cell));
            }
        }
        Err(error) => sheet.enter(&format!("Rust, {name}: joining"), Err(error)),
    }
    queue.waiters.iter().for_each(JoinHandle::abort);
}
