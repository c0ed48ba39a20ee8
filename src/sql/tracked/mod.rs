//! Tracked reservations: stock that is set aside under an id, until a deadline.
//!
//! Every call locks the items' rows before the reservation's. The other order would deadlock with a
//! transaction that has changed an item and then settles a reservation of it. So a reservation is
//! read twice: without a lock to learn its items, and with one to learn its state.

mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::table::{Record, record};
pub(super) use self::table::{Tracked, record_in, untracked};
use super::admission::Order;
use super::batch::{Batch, Counts, Item, Move};
use super::database::Statement;
use super::work::Work;
use super::{Error, Result};
use crate::model::limits::{self, check_count, check_duration};
use crate::model::{Name, Reservation, ReservationState, Settled};

pub(super) fn reservation_id(id: impl AsRef<str>) -> Result<Name> {
    Ok(Name::new("reservation id", id)?)
}

pub(super) fn unknown(id: &Name) -> Error {
    Error::UnknownReservation { id: id.to_string() }
}

/// The counts of rows that are locked. An item whose row has been deleted is missing.
type Locked = BTreeMap<Item, Counts>;

impl Work<'_> {
    pub async fn reserve_tracked(
        &mut self,
        tracked: &Tracked,
        id: Name,
        order: Order,
        expires_in: Duration,
    ) -> Result<Reservation> {
        check_duration("expiry", expires_in, &limits::LEASE)?;
        let (batch, passage) = self.unpack(order)?;
        let (ticket, outcome) = match self.pass(&batch, passage).await {
            Ok(ticket) => (ticket, self.insert(tracked, &id, &batch, expires_in).await),
            Err(error) => (None, Err(error)),
        };
        // A repeat finds its id taken, or the stock that it took the first time gone.
        if let Err(Error::Invalid(_) | Error::OutOfStock { .. }) = outcome
            && let Some(first) = self.find(tracked, &id).await?
        {
            if let Some(ticket) = ticket {
                ticket.cancel().await;
            }
            return self.repeat(tracked, first, &batch).await;
        }
        self.conclude(outcome, batch.clone(), self.fitted(Move::RESERVE), ticket).await?;
        let state = ReservationState::Reserved;
        Ok(Record { id, batch, state, time_left: Some(expires_in) }.into_reservation())
    }

    /// The answer to reserving `batch` under the id of `first`.
    async fn repeat(
        &mut self,
        tracked: &Tracked,
        first: Record,
        batch: &Batch,
    ) -> Result<Reservation> {
        if first.batch != *batch {
            return Err(Error::Invalid(format!(
                "reservation {:?} exists, with other items; give each its own id",
                first.id
            )));
        }
        let first = self.lock_one(tracked, first).await?;
        match first.standing() {
            ReservationState::Reserved | ReservationState::Confirmed => {
                Ok(first.into_reservation())
            }
            ReservationState::Cancelled | ReservationState::Expired => Err(first.too_late()),
        }
    }

    async fn insert(
        &mut self,
        tracked: &Tracked,
        id: &Name,
        batch: &Batch,
        expires_in: Duration,
    ) -> Result<()> {
        self.open_savepoint().await?;
        let mut outcome = self.shift_each(batch, self.fitted(Move::RESERVE)).await;
        if outcome.is_ok() && !tracked.insert(self.link, id, batch, expires_in).await? {
            outcome = Err(Error::Invalid(format!("reservation {id:?} could not be stored")));
        }
        self.close_savepoint(outcome).await
    }

    /// Confirms or cancels all of `ids`, or none.
    pub async fn settle(
        &mut self,
        tracked: &Tracked,
        ids: &[Name],
        to: ReservationState,
    ) -> Result<Vec<Settled>> {
        let mut found = Vec::new();
        for id in ids.iter().collect::<BTreeSet<_>>() {
            found.push(self.find(tracked, id).await?.ok_or_else(|| unknown(id))?);
        }
        let (records, locked) = self.lock(tracked, found).await?;
        let sells = to == ReservationState::Confirmed;
        let is_too_late = |record: &&Record| match record.standing() {
            ReservationState::Reserved => false,
            ended => (ended == ReservationState::Confirmed) != sells,
        };
        if let Some(record) = records.iter().find(is_too_late) {
            return Err(record.too_late());
        }
        let open: Vec<_> = records.into_iter().filter(Record::holds_stock).collect();
        self.end(tracked, &open, &locked, to).await?;
        let mut ended: BTreeSet<_> = open.iter().map(|record| &record.id).collect();
        let settled = |id| if ended.remove(id) { Settled::Now } else { Settled::Already };
        Ok(ids.iter().map(settled).collect())
    }

    pub async fn expire_due(&mut self, tracked: &Tracked, most: usize) -> Result<Vec<String>> {
        check_count("reservations", most, 1..=limits::BATCH_KEYS_MAX)?;
        let mut due = Vec::new();
        for row in self.link.read(tracked.due(most)).await? {
            match record(&self.gate.rows, &row) {
                Ok(record) => due.push(record),
                // It would stand first in every later answer.
                Err(error) => {
                    tracing::error!(%error, "a reservation is set aside, and its stock stays reserved");
                    self.link.write(tracked.set_aside(&row)).await?;
                }
            }
        }
        let (mut due, locked) = self.lock(tracked, due).await?;
        // Another transaction may have confirmed, extended or expired one meanwhile.
        due.retain(|record| record.holds_stock() && record.time_left.is_none());
        self.end(tracked, &due, &locked, ReservationState::Expired).await?;
        Ok(due.iter().map(|record| record.id.to_string()).collect())
    }

    pub async fn extend(&mut self, tracked: &Tracked, id: &Name, by: Duration) -> Result<()> {
        check_duration("expiry", by, &limits::LEASE)?;
        let found = self.find(tracked, id).await?.ok_or_else(|| unknown(id))?;
        let record = self.lock_one(tracked, found).await?;
        if record.standing() != ReservationState::Reserved {
            return Err(record.too_late());
        }
        self.link.write(tracked.extend(id, by)).await.map(drop)
    }

    async fn read(&mut self, statement: Statement) -> Result<Option<Record>> {
        record_in(&self.gate.rows, self.link.read(statement).await?)
    }

    /// Reads a reservation without a lock. MySQL would lock the gap where a missing one belongs, and
    /// so hold up, or deadlock with, those who insert its neighbours.
    async fn find(&mut self, tracked: &Tracked, id: &Name) -> Result<Option<Record>> {
        if let Some(record) = self.read(tracked.by_id(id)).await? {
            return Ok(Some(record));
        }
        // It may be newer than this transaction's snapshot.
        record_in(&self.gate.rows, self.gate.side.read(tracked.by_id(id)).await?)
    }

    /// Locks the open ones among `found` and their items, and gives them all as they now stand.
    async fn lock(
        &mut self,
        tracked: &Tracked,
        mut found: Vec<Record>,
    ) -> Result<(Vec<Record>, Locked)> {
        let mut locked = Locked::new();
        for item in total(&found).into_keys() {
            match self.gate.rows.lock(self.link, &item).await {
                Err(Error::UnknownItem { .. }) => {}
                counts => _ = locked.insert(item, counts?),
            }
        }
        found.sort_by(|a, b| a.id.cmp(&b.id));
        for record in &mut found {
            if record.holds_stock() {
                let current = tracked.by_id(&record.id).push(self.gate.rows.dialect.locking());
                *record = self.read(current).await?.ok_or_else(|| unknown(&record.id))?;
            }
        }
        Ok((found, locked))
    }

    async fn lock_one(&mut self, tracked: &Tracked, found: Record) -> Result<Record> {
        Ok(self.lock(tracked, vec![found]).await?.0.remove(0))
    }

    /// Ends reservations that are open and locked.
    async fn end(
        &mut self,
        tracked: &Tracked,
        open: &[Record],
        locked: &Locked,
        to: ReservationState,
    ) -> Result<()> {
        let sells = to == ReservationState::Confirmed;
        let how = self.fitted(if sells { Move::CONFIRM } else { Move::CANCEL });
        let mut batch = total(open);
        if !sells {
            // A row that was deleted or edited by hand must not block every later `expire_due`.
            batch.retain(|item, quantity| {
                let held = |counts: &Counts| how.from.map_or(*quantity, |from| counts.of(from));
                let there = locked.get(item).map_or(0, |it| held(it).min(self.gate.rows.room(it)));
                if there < *quantity {
                    let item = &item.key;
                    tracing::warn!(%item, quantity, there, "not all of a reservation can come back");
                    *quantity = there;
                }
                *quantity > 0
            });
        }
        if !batch.is_empty() && how.changes().count() > 0 {
            self.apply(batch, how).await?;
        }
        for record in open {
            self.link.write(tracked.settle(&record.id, to)).await?;
        }
        Ok(())
    }

    /// Without a reserved column, the reservations themselves are the only record of what is held.
    fn fitted(&self, how: Move) -> Move {
        if self.gate.rows.has_reserved() { how } else { how.without_reserved() }
    }
}

/// What the open ones among `records` hold.
fn total(records: &[Record]) -> Batch {
    let mut total = Batch::new();
    for record in records.iter().filter(|record| record.holds_stock()) {
        for (item, quantity) in &record.batch {
            // A batch's worth of the largest quantities is still below `i64::MAX`.
            *total.entry(item.clone()).or_default() += quantity;
        }
    }
    total
}
