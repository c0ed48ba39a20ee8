//! What a reload may change while buyers go on passing the gate.
//!
//! An open admission may have committed already or not, and nobody can tell which. Copying the table
//! would therefore spoil a gate that was right. So the gate is read before and after the table, and
//! only what is certainly wrong is changed. With no admission open, that is all that is wrong.
//!
//! The reload holds the item's lock, so only admissions change it meanwhile.

use crate::sql::batch::{Count, Counts};

/// An item at the gate. A count that is not loaded is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reading {
    pub available: Option<u64>,
    /// In open admissions, read along with `available`.
    pub admitted: u64,
    /// Read last. A commit raises it before it confirms its admission.
    pub reserved: Option<u64>,
}

impl Reading {
    pub fn has(self, count: Count) -> bool {
        (if count == Count::Available { self.available } else { self.reserved }).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Correction {
    Set(u64),
    Add(u64),
}

pub(super) fn correction(
    count: Count,
    before: Reading,
    table: Counts,
    after: Reading,
) -> Option<Correction> {
    // The least and the most that the table can have said, if the gate is right.
    let bounds = || match count {
        Count::Available => Some((after.available?, before.available? + before.admitted)),
        Count::Reserved => Some((before.reserved?, after.reserved? + after.admitted)),
    };
    let truth = table.of(count);
    match bounds() {
        Some((least, most)) if truth >= least => {
            (truth > most).then(|| Correction::Add(truth - most))
        }
        _ => Some(Correction::Set(truth)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A gate that is right, and buyers at each step of reserving one.
    #[derive(Default)]
    struct Shop {
        table: Counts,
        gate: Counts,
        /// Admitted; committed; added to the gate's reserved count.
        buyers: [u64; 3],
    }

    impl Shop {
        fn run(&mut self, random: &mut fastrand::Rng) {
            for _ in 0..random.u32(0..12) {
                let Self { table, gate, buyers } = self;
                let (from, to) = match random.u32(0..6) {
                    0 | 1 if gate.available > 0 => (&mut gate.available, Some(0)),
                    2 if buyers[0] > 0 => {
                        gate.available += 1;
                        (&mut buyers[0], None)
                    }
                    3 if buyers[0] > 0 => {
                        (table.available, table.reserved) =
                            (table.available - 1, table.reserved + 1);
                        (&mut buyers[0], Some(1))
                    }
                    4 if buyers[1] > 0 => {
                        gate.reserved += 1;
                        (&mut buyers[1], Some(2))
                    }
                    5 if buyers[2] > 0 => (&mut buyers[2], None),
                    _ => continue,
                };
                *from -= 1;
                to.into_iter().for_each(|step: usize| buyers[step] += 1);
            }
        }

        fn read(&mut self, random: &mut fastrand::Rng) -> Reading {
            self.run(random);
            let (available, admitted) = (Some(self.gate.available), self.buyers.iter().sum());
            self.run(random);
            let reading = Reading { available, admitted, reserved: Some(self.gate.reserved) };
            self.run(random);
            reading
        }
    }

    #[test]
    fn a_gate_that_is_right_is_left_alone_however_commits_interleave() {
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let start = Counts { available: random.u64(0..20), reserved: random.u64(0..3) };
            let mut shop = Shop { table: start, gate: start, ..Shop::default() };
            let (before, table, after) =
                (shop.read(&mut random), shop.table, shop.read(&mut random));
            for count in [Count::Available, Count::Reserved] {
                assert_eq!(correction(count, before, table, after), None, "seed {seed}");
            }
        }
    }

    #[test]
    fn only_what_is_certainly_wrong_is_corrected() {
        let fix = |available, admitted, truth| {
            let gate = Reading { available, admitted, reserved: None };
            correction(Count::Available, gate, Counts { available: truth, reserved: 0 }, gate)
        };
        assert_eq!(fix(None, 0, 7), Some(Correction::Set(7)));
        assert_eq!(fix(Some(9), 0, 7), Some(Correction::Set(7)));
        assert_eq!(fix(Some(2), 0, 7), Some(Correction::Add(5)));
        assert_eq!(fix(Some(2), 3, 7), Some(Correction::Add(2)));
        assert_eq!(fix(Some(2), 5, 7), None);
    }
}
