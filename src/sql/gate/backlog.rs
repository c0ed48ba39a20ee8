//! The transactions that wait for a connection.
//!
//! While the database is the bottleneck, buyers leave it one by one, and each would cost the cluster a
//! log entry of its own. They have time to spare, so they gather, and call the gate together.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::Notify;
use tokio::time::timeout;

/// The longest that buyers gather. It is kept by the wall clock, so that processes call together too.
const BEAT: Duration = Duration::from_millis(100);

pub(in crate::sql) struct Backlog {
    length: AtomicU32,
    /// The size of the caller's pool.
    connections: u32,
    running_low: Arc<Notify>,
}

/// One transaction's place in the backlog.
pub(in crate::sql) struct Place<'a>(&'a Backlog);

impl Backlog {
    pub(super) fn new(connections: u32) -> Self {
        Self { length: 0.into(), connections, running_low: Arc::default() }
    }

    pub fn join(&self) -> Place<'_> {
        self.length.fetch_add(1, Relaxed);
        Place(self)
    }

    /// What to wait for before calling the gate, if a whole pool's worth is waiting.
    pub(super) fn gathering(&self) -> Option<impl Future<Output = ()> + use<>> {
        let running_low = self.running_low.clone().notified_owned();
        (self.length.load(Relaxed) >= self.connections).then(|| {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default();
            let left = BEAT - Duration::from_micros((now.as_micros() % BEAT.as_micros()) as u64);
            async move { _ = timeout(left, running_low).await }
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let Backlog { length, connections, running_low } = self.0;
        // The first mark leaves the gate time to answer before the database runs out of work.
        let before = length.fetch_sub(1, Relaxed);
        if before == connections.saturating_mul(2) || before == *connections {
            running_low.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn buyers_gather_until_the_backlog_runs_low_or_the_beat_comes() {
        let backlog = Backlog::new(2);
        let mut places = vec![backlog.join()];
        assert!(backlog.gathering().is_none());
        places.extend([(); 4].map(|()| backlog.join()));
        for (long, low) in [(4, 3), (2, 1)] {
            let began = tokio::time::Instant::now();
            backlog.gathering().unwrap().await;
            assert!(began.elapsed() <= BEAT + Duration::from_millis(1));

            let mut gathering = pin!(backlog.gathering().unwrap());
            places.truncate(long);
            assert!(gathering.as_mut().now_or_never().is_none());
            places.truncate(low);
            assert!(gathering.now_or_never().is_some());
        }
    }
}
