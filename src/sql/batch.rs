//! Items and amounts as callers give them, and in the one order in which rows are locked.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::catalog::Holds;
use super::{Error, Result};
use crate::client::Quantity;
use crate::model::Key;
use crate::model::limits::{BATCH_KEYS_MAX, QUANTITY_MAX, check_count};

/// Leaves room in a key for the gate's name and the client's prefix.
const ITEM_BYTES_MAX: usize = 512;

/// A row's key. Integers sort by value and text by its bytes, whatever the column's collation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Item {
    pub number: Option<i128>,
    pub key: Key,
}

impl Item {
    /// Takes one spelling only. Two would be two items at the gate, and two places in the order.
    pub fn new(text: &str, column: &Holds) -> Result<Self> {
        if text.len() > ITEM_BYTES_MAX {
            let bytes = text.len();
            let message = format!("the key has {bytes} bytes; the limit is {ITEM_BYTES_MAX}");
            return Err(Error::Invalid(message));
        }
        let mut item = Self { number: None, key: Key::new(text)? };
        let fits = match column {
            Holds::Integers(range) => {
                item.number = text.parse().ok();
                item.number.is_some_and(|n| range.contains(&n) && n.to_string() == text)
            }
            Holds::Uuids => {
                text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                    && text.chars().all(|c| matches!(c, '-' | '0'..='9' | 'a'..='f'))
            }
            Holds::Text | Holds::Other => true,
        };
        if fits { Ok(item) } else { Err(item.unknown()) }
    }

    pub fn unknown(&self) -> Error {
        Error::UnknownItem { key: self.key.to_string(), spelled: None }
    }
}

/// Amounts in key order, each item once.
pub(super) type Batch = BTreeMap<Item, u64>;

/// Keys and quantities as they were given.
pub(super) type Amounts = Vec<(String, u64)>;

/// Collects `given`, which are called `what`, if they are as many as one call takes.
pub(super) fn counted<T>(what: &str, given: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let given = given.collect::<Result<Vec<T>>>()?;
    check_count(what, given.len(), 1..=BATCH_KEYS_MAX)?;
    Ok(given)
}

pub(super) fn amounts(
    items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
) -> Result<Amounts> {
    let checked = items.into_iter().map(|(key, quantity)| {
        let key = key.to_string();
        match quantity.try_into() {
            Ok(quantity @ 1..=QUANTITY_MAX) => Ok((key, quantity)),
            _ => Err(bad_quantity(&key, quantity)),
        }
    });
    counted("items", checked)
}

/// An item that is named twice counts with the sum, as in a shopping cart.
pub(super) fn batch(amounts: Amounts, column: &Holds) -> Result<Batch> {
    let mut batch = Batch::new();
    for (key, quantity) in amounts {
        let sum = batch.entry(Item::new(&key, column)?).or_default();
        *sum = sum.saturating_add(quantity);
        if *sum > QUANTITY_MAX {
            return Err(bad_quantity(&key, sum));
        }
    }
    Ok(batch)
}

fn bad_quantity(key: &str, quantity: impl Display) -> Error {
    Error::Invalid(format!(
        "the quantity of {key:?} is {quantity}; it must be between 1 and {QUANTITY_MAX}"
    ))
}

/// One of an item's two counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Count {
    Available,
    Reserved,
}

/// An item's counts as the gate holds them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub available: u64,
    pub reserved: u64,
}

impl Counts {
    pub fn of(self, count: Count) -> u64 {
        if count == Count::Available { self.available } else { self.reserved }
    }
}

/// Which count a quantity leaves, and which it joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub from: Option<Count>,
    pub to: Option<Count>,
}

impl Move {
    pub const SUBTRACT: Self = Self { from: Some(Count::Available), to: None };
    pub const ADD: Self = Self { from: None, to: Some(Count::Available) };
    pub const RESERVE: Self = Self { from: Some(Count::Available), to: Some(Count::Reserved) };
    pub const CONFIRM: Self = Self { from: Some(Count::Reserved), to: None };
    pub const CANCEL: Self = Self { from: Some(Count::Reserved), to: Some(Count::Available) };
    pub const ADD_RESERVED: Self = Self { from: None, to: Some(Count::Reserved) };

    /// What it does to a table that has no reserved column.
    pub fn without_reserved(self) -> Self {
        let keep = |count: Option<Count>| count.filter(|count| *count == Count::Available);
        Self { from: keep(self.from), to: keep(self.to) }
    }

    /// The counts that it changes, each with its sign.
    pub fn changes(self) -> impl Iterator<Item = (Count, i64)> {
        self.from.map(|count| (count, -1)).into_iter().chain(self.to.map(|count| (count, 1)))
    }
}
