//! Stock: counts that never go negative, and reservations against them.

use std::fmt::Display;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::ledger::misfit;
use super::{Client, Inspect};
use crate::model::limits::{self, check_count};
use crate::model::{
    Amount, Answer, Error, ErrorKind, Key, Name, Query, Reply, Request, RequestId, Reservation,
    ReservationState, Result, Settled, StockLevel, StockWrite, random_bytes,
};

/// Any integer. A negative one is refused.
pub trait Quantity: TryInto<u64> + Display + Copy {}

impl<T: TryInto<u64> + Display + Copy> Quantity for T {}

/// A client's stock calls. Every write takes a batch, and applies to all of it or to none.
#[derive(Clone, Debug)]
pub struct Stock(Client);

impl Client {
    /// The calls on stock.
    pub fn stock(&self) -> Stock {
        Stock(self.clone())
    }
}

fn amounts(
    items: impl IntoIterator<Item = (impl AsRef<str>, impl Quantity)>,
) -> Result<Vec<Amount>> {
    let items = items.into_iter().map(|(key, quantity)| {
        let key = Key::new(key)?;
        let Ok(quantity) = quantity.try_into() else {
            let most = limits::QUANTITY_MAX;
            return Err(Error::invalid(format!(
                "the quantity of {key:?} is {quantity}; it cannot be negative or above {most}"
            )));
        };
        Ok(Amount { key, quantity })
    });
    items.collect()
}

fn reservation_id(id: impl AsRef<str>) -> Result<Name> {
    Name::new("reservation id", id)
}

fn reservation_ids(ids: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Name>> {
    ids.into_iter().map(reservation_id).collect()
}

fn levels(reply: Reply) -> Option<Vec<StockLevel>> {
    if let Reply::Levels(levels) = reply { Some(levels) } else { None }
}

fn all_settled(reply: Reply) -> Option<Vec<Settled>> {
    if let Reply::Settled(settled) = reply { Some(settled) } else { None }
}

fn one_settled(reply: Reply) -> Option<Settled> {
    all_settled(reply)?.pop()
}

fn levels_asked(answer: Answer) -> Option<Vec<StockLevel>> {
    if let Answer::Levels(levels) = answer { Some(levels) } else { None }
}

impl Stock {
    fn call<T>(&self, write: Result<StockWrite>, read: fn(Reply) -> Option<T>) -> StockCall<T> {
        StockCall { client: self.0.clone(), write, id: None, read }
    }

    /// Raises what is available, creating items as needed. Gives the new counts, in key order.
    pub fn add(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<str>, impl Quantity)>,
    ) -> StockCall<Vec<StockLevel>> {
        self.call(amounts(items).map(StockWrite::Add), levels)
    }

    /// Lowers what is available, or fails as `OutOfStock`. Gives the new counts, in key order.
    pub fn subtract(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<str>, impl Quantity)>,
    ) -> StockCall<Vec<StockLevel>> {
        self.call(amounts(items).map(StockWrite::Subtract), levels)
    }

    /// Replaces what is available, creating items as needed. What is reserved stays.
    pub fn set(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<str>, impl Quantity)>,
    ) -> StockCall<Vec<StockLevel>> {
        self.call(amounts(items).map(StockWrite::Set), levels)
    }

    /// Deletes items that have nothing reserved.
    pub fn remove(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> StockCall<()> {
        let keys: Result<_> = keys.into_iter().map(Key::new).collect();
        self.call(keys.map(StockWrite::Remove), |_| Some(()))
    }

    /// Sets stock aside for 15 minutes, or fails as `OutOfStock`.
    pub fn reserve(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<str>, impl Quantity)>,
    ) -> Reserve {
        let expires_in = limits::RESERVATION_DEFAULT;
        Reserve { stock: self.clone(), items: amounts(items), id: None, expires_in }
    }

    /// Makes a reservation a sale. Fails as `Expired`, `Cancelled` or `NotFound` if it is too late.
    pub fn confirm(&self, id: impl AsRef<str>) -> StockCall<Settled> {
        self.call(reservation_ids([id]).map(StockWrite::Confirm), one_settled)
    }

    /// Confirms all of `ids`, or none.
    pub fn confirm_all(&self, ids: impl IntoIterator<Item: AsRef<str>>) -> StockCall<Vec<Settled>> {
        self.call(reservation_ids(ids).map(StockWrite::Confirm), all_settled)
    }

    /// Gives a reservation's stock back. Fails as `AlreadyConfirmed` if it was sold.
    pub fn cancel(&self, id: impl AsRef<str>) -> StockCall<Settled> {
        self.call(reservation_ids([id]).map(StockWrite::Cancel), one_settled)
    }

    /// Cancels all of `ids`, or none.
    pub fn cancel_all(&self, ids: impl IntoIterator<Item: AsRef<str>>) -> StockCall<Vec<Settled>> {
        self.call(reservation_ids(ids).map(StockWrite::Cancel), all_settled)
    }

    /// Makes a reservation expire no sooner than `expires_in` from now.
    pub fn extend(&self, id: impl AsRef<str>, expires_in: Duration) -> StockCall<()> {
        self.extend_all([id], expires_in)
    }

    /// Extends all of `ids`, or none.
    pub fn extend_all(
        &self,
        ids: impl IntoIterator<Item: AsRef<str>>,
        expires_in: Duration,
    ) -> StockCall<()> {
        let write = reservation_ids(ids).map(|ids| StockWrite::Extend { ids, expires_in });
        self.call(write, |_| Some(()))
    }

    /// An item's counts. Fails as `NotFound` if there is no such item.
    pub fn get(&self, key: impl AsRef<str>) -> Inspect<StockLevel> {
        let query = Key::new(key).map(|key| Query::Stock(vec![key]));
        Inspect::new(&self.0, query, |answer| levels_asked(answer)?.pop())
    }

    /// Several items' counts at one moment, in the order asked.
    pub fn get_all(&self, keys: impl IntoIterator<Item: AsRef<str>>) -> Inspect<Vec<StockLevel>> {
        let keys: Result<Vec<Key>> = keys.into_iter().map(Key::new).collect();
        let query = keys.and_then(|keys| {
            check_count("items", keys.len(), 1..=limits::BATCH_KEYS_MAX)?;
            Ok(Query::Stock(keys))
        });
        Inspect::new(&self.0, query, levels_asked)
    }

    /// A reservation that is open, or was settled within the last hour.
    pub fn reservation(&self, id: impl AsRef<str>) -> Inspect<Reservation> {
        Inspect::new(&self.0, reservation_id(id).map(Query::Reservation), |answer| match answer {
            Answer::Reservation(reservation) => Some(reservation),
            _ => None,
        })
    }
}

/// A write to stock that is made when it is awaited.
#[must_use = "nothing is written until this is awaited"]
pub struct StockCall<T> {
    client: Client,
    write: Result<StockWrite>,
    id: Option<Result<Name>>,
    read: fn(Reply) -> Option<T>,
}

impl<T> StockCall<T> {
    /// Makes a retry safe, from any process: for an hour, the same id takes effect once.
    pub fn id(mut self, id: impl AsRef<str>) -> Self {
        self.id = Some(Name::new("request id", id));
        self
    }

    async fn send(self) -> Result<T> {
        let mut request = Request::Stock(Box::new(self.write?));
        if let Some(id) = self.id {
            request = Request::Once(RequestId(id?), Box::new(request));
        }
        (self.read)(self.client.submit(request).await?).ok_or_else(misfit)
    }
}

impl<T: 'static> IntoFuture for StockCall<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

/// A reservation that is made when it is awaited.
#[must_use = "nothing is reserved until this is awaited"]
pub struct Reserve {
    stock: Stock,
    items: Result<Vec<Amount>>,
    id: Option<Result<Name>>,
    expires_in: Duration,
}

impl Reserve {
    /// Names the reservation, in place of a random id, and so makes a retry safe.
    ///
    /// A repeat gives the first reservation if that is open or confirmed, and otherwise fails as
    /// `Expired` or `Cancelled`.
    pub fn id(mut self, id: impl AsRef<str>) -> Self {
        self.id = Some(reservation_id(id));
        self
    }

    /// Gives the stock back after `limit`, unless it is confirmed or cancelled first.
    pub fn expires_in(mut self, limit: Duration) -> Self {
        self.expires_in = limit;
        self
    }

    async fn send(self) -> Result<Reservation> {
        let random = || fresh_id(self.stock.0.shared().clock.wall_us());
        let (id, items) = (self.id.unwrap_or_else(random)?, self.items?);
        let write = StockWrite::Reserve { id, items, expires_in: self.expires_in };
        let read = |reply| if let Reply::Reservation(made) = reply { Some(*made) } else { None };
        let made = self.stock.call(Ok(write), read).send().await?;
        let (kind, fate) = match made.state {
            ReservationState::Reserved | ReservationState::Confirmed => return Ok(made),
            ReservationState::Expired => (ErrorKind::Expired, "has expired"),
            ReservationState::Cancelled => (ErrorKind::Cancelled, "was cancelled"),
        };
        let message = format!("reservation {:?} {fate}; reserve again under a new id", made.id);
        Err(Error::new(kind, message))
    }
}

/// The time in 8 digits and 75 random bits in 15. Ids that rise with time land side by side in a
/// node's index, and 23 bytes are kept without an allocation.
fn fresh_id(wall_us: u64) -> Result<Name> {
    const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    let bits = u128::from(wall_us >> 10) << 75 | u128::from_le_bytes(random_bytes()) >> 53;
    let digit = |place: usize| DIGITS[(bits >> (5 * (22 - place))) as usize % DIGITS.len()];
    reservation_id(str::from_utf8(&std::array::from_fn::<_, 23, _>(digit)).expect("it is ASCII"))
}

impl IntoFuture for Reserve {
    type Output = Result<Reservation>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}
