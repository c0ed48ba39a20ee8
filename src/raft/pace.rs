//! Spreading a pass over the whole state out in time, so that requests do not wait for a core.

use std::thread;
use std::time::{Duration, Instant};

/// How many items are dealt with between two rests: under a millisecond's work.
const STRIDE: usize = 2048;
/// A rest lasts this many times as long as the work before it.
const REST_FACTOR: u32 = 4;
/// Time spent waiting for the disk or for a core counts as work, and must not be multiplied freely.
const REST_MAX: Duration = Duration::from_millis(8);

/// The same items, with rests in between. Only for a thread that nothing waits for.
pub(super) fn paced<T>(items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    let mut rested_at = Instant::now();
    items.zip(1..).map(move |(item, count): (T, usize)| {
        if count.is_multiple_of(STRIDE) {
            thread::sleep(REST_MAX.min(REST_FACTOR * rested_at.elapsed()));
            rested_at = Instant::now();
        }
        item
    })
}
