//! The names that a listing goes through. A store cannot give them in order from a given key on, so
//! they are read whole for the first page, and kept for the pages after it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::model::{Freshness, Key, Kind};

/// In order.
pub(super) type Names = Arc<[(Key, Kind)]>;

/// The names of the listing that began last. So no listing goes on with names from before it began.
#[derive(Default)]
pub(in crate::provider::queue) struct Listings {
    begun: AtomicU64,
    latest: Mutex<Latest>,
}

#[derive(Default)]
struct Latest {
    number: u64,
    kept: Option<(String, Freshness, Names)>,
}

impl Listings {
    pub(super) fn kept(&self, prefix: &str, freshness: Freshness) -> Option<Names> {
        let (of, read, names) = self.latest.lock().kept.clone()?;
        (of == prefix && read == freshness).then_some(names)
    }

    /// Numbers a reading of names that is about to begin.
    pub(super) fn begin(&self) -> u64 {
        self.begun.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(super) fn keep(&self, number: u64, prefix: &str, freshness: Freshness, names: &Names) {
        let mut latest = self.latest.lock();
        if number > latest.number {
            *latest = Latest { number, kept: Some((prefix.into(), freshness, names.clone())) };
        }
    }

    /// Frees the names of a listing that has ended.
    pub(super) fn end(&self, names: &Names) {
        self.latest.lock().kept.take_if(|(.., kept)| Arc::ptr_eq(kept, names));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reading_does_not_replace_a_later_one() {
        let names = |key| Names::from([(Key::new(key).unwrap(), Kind::Lock)]);
        let (listings, old, new) = (Listings::default(), names("old"), names("new"));
        let (slow, quick) = (listings.begin(), listings.begin());
        listings.keep(quick, "p", Freshness::Current, &new);
        listings.keep(slow, "p", Freshness::Current, &old);
        listings.end(&old);
        assert_eq!(listings.kept("p", Freshness::Current), Some(new.clone()));
        assert_eq!(listings.kept("p", Freshness::Stale), None);
        assert_eq!(listings.kept("q", Freshness::Current), None);
        listings.end(&new);
        assert_eq!(listings.kept("p", Freshness::Current), None);
    }
}
