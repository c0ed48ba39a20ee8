//! Counts of durations, cheap enough to take for every claim.

/// How many durations were at most 1 µs, 2 µs, 4 µs and so on, each counted once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Histogram {
    /// The last also has all that are longer than about 19 hours.
    pub counts: [u64; 38],
    pub sum_us: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: [0; _], sum_us: 0 }
    }
}

impl Histogram {
    pub fn record(&mut self, span_us: u64) {
        let bucket = (u64::BITS - span_us.saturating_sub(1).leading_zeros()) as usize;
        self.counts[bucket.min(self.counts.len() - 1)] += 1;
        self.sum_us = self.sum_us.wrapping_add(span_us);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let mut histogram = Histogram::default();
        for span_us in [0, 1, 2, 3, 4, 5, 1 << 50] {
            histogram.record(span_us);
        }
        assert_eq!(histogram.counts[..4], [2, 1, 2, 1]);
        assert_eq!(histogram.counts.last(), Some(&1));
    }
}
