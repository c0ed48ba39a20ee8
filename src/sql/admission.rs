//! A buyer's passage through the gate, ahead of its transaction.

use std::fmt::{self, Display};
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::Result;
use super::batch::{Amounts, Batch, amounts};
use super::gate::{Gate, Ticket};
use crate::client::Quantity;

/// Leave to try for some items, from [`SqlStock::admit`](super::SqlStock::admit). Give it to a
/// transaction's `subtract`, `reserve` or `reserve_tracked`. Dropping it gives the amounts back.
///
/// It is no sale: the table still decides.
#[must_use = "dropping an admission gives it up"]
pub struct Admission {
    pub(super) gate: Arc<Gate>,
    pub(super) batch: Batch,
    pub(super) ticket: Option<Ticket>,
    pub(super) turn: Option<OwnedSemaphorePermit>,
}

impl Admission {
    /// Whether the gate has set the amounts aside. If it was unavailable or overloaded, this is only
    /// a turn at the table, and others wait for it until its transaction ends.
    pub fn is_gated(&self) -> bool {
        self.ticket.is_some()
    }

    /// Gives the amounts back, and unlike a drop waits for that.
    pub async fn cancel(self) {
        if let Some(ticket) = self.ticket {
            ticket.cancel().await;
        }
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.batch.iter().map(|(item, amount)| (&item.key, amount)).collect();
        f.debug_struct("Admission").field("items", &items).field("gated", &self.is_gated()).finish()
    }
}

/// What a buyer wants: an [`Admission`], or pairs of key and quantity that have yet to pass the gate.
pub trait Wanted {
    #[doc(hidden)]
    fn into_order(self) -> Result<Order>;
}

/// A [`Wanted`] that borrows nothing.
pub enum Order {
    Admitted(Admission),
    Amounts(Amounts),
}

impl Wanted for Admission {
    fn into_order(self) -> Result<Order> {
        Ok(Order::Admitted(self))
    }
}

impl<I: IntoIterator<Item = (K, Q)>, K: Display, Q: Quantity> Wanted for I {
    fn into_order(self) -> Result<Order> {
        amounts(self).map(Order::Amounts)
    }
}
