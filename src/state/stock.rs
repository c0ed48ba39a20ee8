//! Stock and its reservations. Every write checks its whole batch before it changes anything.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::slab::{SharedSlab, Slot};
use super::time::{Due, Timer, micros};
use super::{Output, State, is_sparse, overloaded};
use crate::model::limits::{QUANTITY_MAX, REMEMBERED_MAX, RETENTION, STOCK_ITEMS_MAX};
use crate::model::{
    Amount, Change, Error, ErrorKind, Happened, Key, Kind, Name, Reply, Reservation,
    ReservationState, Result, Settled, Shortage, StockLevel, StockWrite,
};

/// Amounts in key order, each key once.
type Cart = SmallVec<[Amount; 1]>;

/// A reservation's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Booking {
    pub id: Name,
    pub items: Cart,
    pub state: ReservationState,
    /// When it expires or, once it is settled, when it is forgotten.
    pub deadline_us: u64,
    pub serial: u64,
}

impl Booking {
    pub fn is_open(&self) -> bool {
        self.state == ReservationState::Reserved
    }

    pub fn timer(&self) -> Timer {
        Timer { at_us: self.deadline_us, due: Due::Reservation, serial: self.serial }
    }

    /// Refuses one that is settled, saying how.
    fn check_open(&self) -> Result<()> {
        let (kind, fate) = match self.state {
            ReservationState::Reserved => return Ok(()),
            ReservationState::Confirmed => (ErrorKind::AlreadyConfirmed, "is already confirmed"),
            ReservationState::Cancelled => {
                (ErrorKind::Cancelled, "was cancelled, and its stock went back")
            }
            ReservationState::Expired => (ErrorKind::Expired, "expired, and its stock went back"),
        };
        Err(Error::new(kind, format!("reservation {:?} {fate}", self.id)))
    }
}

#[derive(Clone, Default)]
pub(super) struct Stock {
    pub items: SharedSlab<StockLevel>,
    pub bookings: SharedSlab<Booking>,
    pub by_key: BTreeMap<Key, Slot>,
    pub by_id: BTreeMap<Name, Slot>,
    /// Settled reservations, oldest first. All are kept equally long, so they need no timers.
    pub settled: VecDeque<Slot>,
}

impl Stock {
    pub fn item(&self, key: &Key) -> Result<Slot> {
        self.by_key.get(key).copied().ok_or_else(|| {
            let message = format!("there is no stock item {key:?}; adding stock creates one");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub fn booking(&self, id: &Name) -> Result<Slot> {
        self.by_id.get(id).copied().ok_or_else(|| {
            let retention = humantime::format_duration(RETENTION);
            let message = format!(
                "there is no reservation {id:?}; a settled one is forgotten after {retention}"
            );
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub fn next_forgetting_us(&self) -> Option<u64> {
        Some(self.bookings[*self.settled.front()?].deadline_us)
    }

    /// Forgets up to `most` reservations whose retention is over.
    pub fn forget(&mut self, now_us: u64, most: usize) {
        for _ in 0..most {
            let is_due = |slot: &mut Slot| self.bookings[*slot].deadline_us <= now_us;
            let Some(slot) = self.settled.pop_front_if(is_due) else { break };
            self.by_id.remove(&self.bookings.remove(slot).id);
        }
        if is_sparse(self.settled.len(), self.settled.capacity()) {
            self.settled.shrink_to(2 * self.settled.len());
        }
    }

    /// The items of `cart`, if there is enough of each.
    fn in_stock(&self, cart: &Cart) -> Result<SmallVec<[Slot; 4]>> {
        let check = |Amount { key, quantity }: &Amount| {
            let slot = self.item(key)?;
            let level @ StockLevel { available, reserved, .. } = &self.items[slot];
            if quantity <= available {
                return Ok(slot);
            }
            let message = format!(
                "not enough of {key:?}: {quantity} wanted, {available} available, {reserved} reserved"
            );
            let shortage = Shortage { wanted: *quantity, level: level.clone() };
            Err(Error::new(ErrorKind::OutOfStock, message).with_shortage(shortage))
        };
        cart.iter().map(check).collect()
    }

    /// Sets each item's `available` to what `new` makes of the old count and the cart's quantity.
    fn restock(&mut self, cart: Cart, new: fn(u64, u64) -> u64, out: &mut Output) -> Result<Reply> {
        let mut levels = Vec::with_capacity(cart.len());
        let mut item_count = self.items.len();
        for Amount { key, quantity } in cart {
            let old = self.by_key.get(&key).map(|slot| &self.items[*slot]);
            item_count += usize::from(old.is_none());
            let (available, reserved) = old.map_or((0, 0), |old| (old.available, old.reserved));
            let available = new(available, quantity);
            // What is reserved may come back, and must fit then.
            if available.saturating_add(reserved) > QUANTITY_MAX {
                return Err(Error::invalid(format!(
                    "the stock of {key:?} would be above the limit of {QUANTITY_MAX}"
                )));
            }
            levels.push(StockLevel { key, available, reserved });
        }
        if item_count > STOCK_ITEMS_MAX {
            return Err(overloaded(STOCK_ITEMS_MAX, "stock items"));
        }
        for level in &levels {
            match self.by_key.get(&level.key) {
                Some(slot) => self.items[*slot].available = level.available,
                None => self.insert_item(level.clone()),
            }
            out.report(|| change(level, Happened::Updated, None));
        }
        Ok(Reply::Levels(levels))
    }

    pub fn insert_item(&mut self, level: StockLevel) {
        self.by_key.insert(level.key.clone(), self.items.insert(level));
    }

    fn remove_items(&mut self, keys: &[Key], out: &mut Output) -> Result<Reply> {
        for key in keys {
            let reserved = self.items[self.item(key)?].reserved;
            if reserved > 0 {
                return Err(Error::invalid(format!(
                    "{key:?} has {reserved} reserved; confirm or cancel that before removing it"
                )));
            }
        }
        for slot in keys.iter().filter_map(|key| self.by_key.remove(key)) {
            let level = self.items.remove(slot);
            out.report(|| Change { level: None, ..change(&level, Happened::Removed, None) });
        }
        Ok(Reply::Done)
    }
}

fn cart(items: Vec<Amount>) -> Cart {
    let mut cart: Cart = items.into_iter().collect();
    cart.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    cart.dedup_by(|later, earlier| {
        let is_same = later.key == earlier.key;
        if is_same {
            earlier.quantity = earlier.quantity.saturating_add(later.quantity);
        }
        is_same
    });
    cart
}

fn change(level: &StockLevel, what: Happened, reservation: Option<&Name>) -> Change {
    Change {
        key: level.key.clone(),
        kind: Kind::Stock,
        what,
        claim: None,
        reservation: reservation.cloned(),
        level: Some(level.clone()),
    }
}

impl State {
    pub(super) fn write_stock(&mut self, write: StockWrite, out: &mut Output) -> Result<Reply> {
        if matches!(write, StockWrite::Subtract(_) | StockWrite::Reserve { .. }) {
            self.check_open()?;
        }
        match write {
            StockWrite::Add(items) => self.stock.restock(cart(items), u64::saturating_add, out),
            StockWrite::Set(items) => self.stock.restock(cart(items), |_, quantity| quantity, out),
            StockWrite::Subtract(items) => {
                let cart = cart(items);
                self.stock.in_stock(&cart)?;
                self.stock.restock(cart, u64::saturating_sub, out)
            }
            StockWrite::Remove(keys) => self.stock.remove_items(&keys, out),
            StockWrite::Reserve { id, items, expires_in } => {
                let slot = self.reserve(id, cart(items), micros(expires_in), out)?;
                Ok(Reply::Reservation(Box::new(self.reservation(slot))))
            }
            StockWrite::Confirm(ids) => self.settle_all(&ids, ReservationState::Confirmed, out),
            StockWrite::Cancel(ids) => self.settle_all(&ids, ReservationState::Cancelled, out),
            StockWrite::Extend { ids, expires_in } => {
                let at_us = self.clock.after(micros(expires_in));
                for slot in self.bookings(&ids, Booking::check_open)? {
                    let booking = &mut self.stock.bookings[slot];
                    self.timers.remove(&booking.timer());
                    booking.deadline_us = booking.deadline_us.max(at_us);
                    self.timers.insert(booking.timer(), slot);
                }
                Ok(Reply::Done)
            }
        }
    }

    pub(super) fn reservation(&self, slot: Slot) -> Reservation {
        let booking = &self.stock.bookings[slot];
        Reservation {
            id: booking.id.clone(),
            items: booking.items.to_vec(),
            state: booking.state,
            expires_in: booking.is_open().then(|| self.clock.until(booking.deadline_us)),
        }
    }

    fn reserve(&mut self, id: Name, items: Cart, span_us: u64, out: &mut Output) -> Result<Slot> {
        let stock = &mut self.stock;
        if let Some(&slot) = stock.by_id.get(&id) {
            if stock.bookings[slot].items != items {
                return Err(Error::invalid(format!(
                    "reservation {id:?} exists, with other items; give each its own id"
                )));
            }
            return Ok(slot);
        }
        if stock.bookings.len() >= REMEMBERED_MAX {
            return Err(overloaded(REMEMBERED_MAX, "remembered reservations"));
        }
        for (slot, amount) in stock.in_stock(&items)?.into_iter().zip(&items) {
            let level = &mut stock.items[slot];
            level.available -= amount.quantity;
            level.reserved += amount.quantity;
            out.report(|| change(level, Happened::Reserved, Some(&id)));
        }
        let (deadline_us, serial) = (self.clock.after(span_us), self.clock.serial());
        let state = ReservationState::Reserved;
        Ok(self.insert_booking(Booking { id, items, state, deadline_us, serial }))
    }

    pub(super) fn insert_booking(&mut self, booking: Booking) -> Slot {
        let (id, timer, is_open) = (booking.id.clone(), booking.timer(), booking.is_open());
        let slot = self.stock.bookings.insert(booking);
        self.stock.by_id.insert(id, slot);
        if is_open {
            self.timers.insert(timer, slot);
        } else {
            self.stock.settled.push_back(slot);
        }
        slot
    }

    /// The reservations with these ids, if all exist and pass `check`.
    fn bookings(
        &self,
        ids: &[Name],
        check: impl Fn(&Booking) -> Result<()>,
    ) -> Result<SmallVec<[Slot; 4]>> {
        let find = |id| {
            let slot = self.stock.booking(id)?;
            check(&self.stock.bookings[slot]).map(|()| slot)
        };
        ids.iter().map(find).collect()
    }

    fn settle_all(
        &mut self,
        ids: &[Name],
        to: ReservationState,
        out: &mut Output,
    ) -> Result<Reply> {
        let sells = |state| state == ReservationState::Confirmed;
        let slots = self.bookings(ids, |booking| {
            if sells(booking.state) == sells(to) { Ok(()) } else { booking.check_open() }
        })?;
        Ok(Reply::Settled(slots.into_iter().map(|slot| self.settle(slot, to, out)).collect()))
    }

    pub(super) fn expire_reservation(&mut self, slot: Slot, budget: &mut usize, out: &mut Output) {
        *budget = budget.saturating_sub(self.stock.bookings[slot].items.len() - 1);
        self.settle(slot, ReservationState::Expired, out);
    }

    fn settle(&mut self, slot: Slot, to: ReservationState, out: &mut Output) -> Settled {
        let stock = &mut self.stock;
        let booking = &mut stock.bookings[slot];
        if !booking.is_open() {
            return Settled::Already;
        }
        self.timers.remove(&booking.timer());
        booking.state = to;
        booking.deadline_us = self.clock.after(micros(RETENTION));
        booking.serial = self.clock.serial();
        stock.settled.push_back(slot);
        let what = match to {
            ReservationState::Confirmed => Happened::Confirmed,
            ReservationState::Expired => Happened::Expired,
            _ => Happened::Cancelled,
        };
        for Amount { key, quantity } in &booking.items {
            let level = &mut stock.items[stock.by_key[key]];
            level.reserved -= quantity;
            if to != ReservationState::Confirmed {
                level.available += quantity;
            }
            out.report(|| change(level, what, Some(&booking.id)));
        }
        Settled::Now
    }
}
