//! The names of entries, as Curator spells them, and the order that they give.

use std::collections::HashSet;

use crate::model::{ClaimId, Mode};
use crate::provider::queue::store::Node;

pub(super) const READ: &str = "__READ__";
pub(super) const WRITE: &str = "__WRIT__";

/// Which of Curator's locks must recognise our entries. Each sorts names without its marker last.
#[derive(Clone, Copy)]
pub(super) enum Markers {
    Mutex,
    ReadWrite,
}

impl Markers {
    /// An entry's name, less the sequence number that the server appends. No other join has it.
    pub fn stem(self, session: i64, claim: ClaimId, attempt: u16, mode: Mode) -> String {
        let marker = match (self, mode) {
            (Self::Mutex, _) => "lock-",
            (Self::ReadWrite, Mode::Shared) => READ,
            (Self::ReadWrite, Mode::Exclusive) => WRITE,
        };
        let id = format!("{session:016x}{attempt:04x}{claim:012x}");
        format!(
            "_c_{}-{}-{}-{}-{}-{marker}",
            &id[..8],
            &id[8..12],
            &id[12..16],
            &id[16..20],
            &id[20..]
        )
    }
}

/// The sequence number at the end of a name, if that can be trusted to give its place.
///
/// The counter has 32 bits. At its end the server repeats numbers and hands out negative ones.
pub(super) fn sequence(name: &str) -> Option<u32> {
    const TRUSTED_BELOW: u32 = 2_000_000_000;
    let (stem, digits) = name.split_at_checked(name.len().checked_sub(10)?)?;
    let is_negative = stem.ends_with("--") || stem.ends_with("_-");
    digits.parse().ok().filter(|number| *number < TRUSTED_BELOW && !is_negative)
}

/// Puts a directory's nodes in queue order.
///
/// The order of creation is always right for our own entries. The numbers come first because
/// Curator, after 5.4, downgrades by making a later node under its write lock's number.
pub(super) fn sort(nodes: &mut [Node]) {
    if nodes.iter().all(|node| sequence(&node.path).is_some()) {
        nodes.sort_by_key(|node| (sequence(&node.path), node.born));
    } else {
        nodes.sort_by_key(|node| node.born);
    }
}

/// Whether one of the `writers`, which have gone, may have left a reader of Curator's among `names`.
pub(super) fn may_have_downgraded(writers: &[&str], names: &[String]) -> bool {
    let numbers: HashSet<_> = writers.iter().map(|name| sequence(name)).collect();
    let mut readers = names.iter().filter(|name| name.contains(READ)).map(|name| sequence(name));
    readers.any(|number| number.is_none() || numbers.contains(&None) || numbers.contains(&number))
}

/// Why `path`, less its first slash, cannot name a znode.
pub(super) fn path_fault(path: &str) -> Option<&'static str> {
    if path.split('/').any(|name| matches!(name, "" | "." | "..")) {
        return Some("no part of a ZooKeeper path may be empty, or be . or ..");
    }
    let is_refused =
        |c: char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    path.contains(is_refused).then_some("ZooKeeper refuses one of its characters")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted(entries: &[(&str, u64)]) -> Vec<u64> {
        let node = |(name, born): &(&str, u64)| Node {
            path: (*name).into(),
            born: *born,
            ..Node::default()
        };
        let mut nodes: Vec<_> = entries.iter().map(node).collect();
        sort(&mut nodes);
        nodes.iter().map(|node| node.born).collect()
    }

    #[test]
    fn order_is_still_right_when_the_sequence_wraps() {
        let wrapped = [
            ("d-lock--2147483647", 4),
            ("c-lock--2147483648", 3),
            ("b-lock-2147483647", 2),
            ("a-lock-2147483646", 1),
        ];
        assert_eq!(sorted(&wrapped), [1, 2, 3, 4]);
        assert_eq!(sorted(&[("b-__READ__-1000000000", 2), ("a-__READ__-1000000001", 1)]), [1, 2]);
        assert_eq!(sorted(&[("b-lock-0000000000", 2), ("a-lock--000000001", 1)]), [1, 2]);
    }

    #[test]
    fn a_downgrade_by_curator_keeps_its_place() {
        assert_eq!(sorted(&[("w-__WRIT__0000000006", 2), ("r-__READ__0000000005", 3)]), [3, 2]);
    }

    #[test]
    fn a_writer_that_has_gone_matters_only_if_a_reader_may_have_its_number() {
        let has_heir = |writer, name: &str| may_have_downgraded(&[writer], &[name.into()]);
        assert!(has_heir("w-__WRIT__0000000005", "r-__READ__0000000005"));
        assert!(has_heir("w-__WRIT__2147483647", "r-__READ__0000000006"));
        assert!(has_heir("w-__WRIT__0000000005", "r-__READ__-2147483648"));
        assert!(!has_heir("w-__WRIT__0000000005", "r-__READ__0000000006"));
        assert!(!has_heir("w-__WRIT__2147483647", "x-__WRIT__2147483647"));
    }
}
