//! Numbers that tell apart a session's claims on one key, and are used again once they are free.
//!
//! etcd keeps every name that a directory has had in its index until it is compacted, and each read
//! of the directory walks over them all. With a new name for each claim, a busy key would grow slow.

use std::collections::HashMap;

use crate::model::Key;

#[derive(Default)]
pub(super) struct Seats(HashMap<Key, Row>);

#[derive(Default)]
struct Row {
    length: usize,
    free: Vec<usize>,
}

impl Seats {
    pub fn take(&mut self, key: &Key) -> usize {
        let row = self.0.entry(key.clone()).or_default();
        row.free.pop().unwrap_or_else(|| {
            row.length += 1;
            row.length - 1
        })
    }

    /// Call this only once the store has confirmed that the seat's entry is gone.
    pub fn give_back(&mut self, key: &Key, seat: usize) {
        let Some(row) = self.0.get_mut(key) else { return };
        row.free.push(seat);
        if row.free.len() == row.length {
            self.0.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_free_seats_are_used_again_and_an_idle_key_is_forgotten() {
        let (mut seats, a, b) = (Seats::default(), Key::new("a").unwrap(), Key::new("b").unwrap());
        assert_eq!([&a, &a, &b].map(|key| seats.take(key)), [0, 1, 0]);
        seats.give_back(&a, 0);
        assert_eq!([&a, &a].map(|key| seats.take(key)), [0, 2]);
        for (key, seat) in [(&a, 1), (&a, 0), (&b, 0), (&a, 2)] {
            seats.give_back(key, seat);
        }
        assert!(seats.0.is_empty());
    }
}
