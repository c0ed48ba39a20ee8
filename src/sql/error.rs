//! Why a call on a stock table failed.

use std::fmt;
use std::sync::Arc;

use sqlx::mysql::MySqlDatabaseError;

use crate::model::{self, ErrorKind, ReservationState};

/// The result of a call on a stock table.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on a stock table failed.
///
/// The call has changed nothing. Its transaction can go on, unless the error is
/// [`Database`](Self::Database) or [`Aborted`](Self::Aborted).
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is less of an item than was asked for.
    #[error("not enough of {key:?}: {wanted} wanted, {available} available")]
    OutOfStock {
        /// The item.
        key: String,
        /// How many were asked for.
        wanted: u64,
        /// How many there are.
        available: u64,
        /// How many the gate has admitted buyers to who have yet to commit. These may come back.
        pending: u64,
    },
    /// The gate admitted the buyer, but the table has too little. The gate has been reloaded.
    #[error(
        "not enough of {key:?}: {wanted} wanted, and the table has {available} though the gate had \
         enough"
    )]
    GateDisagreed {
        /// The item.
        key: String,
        /// How many were asked for.
        wanted: u64,
        /// How many the table has.
        available: u64,
    },
    /// Less of an item is reserved than was to be confirmed or cancelled.
    #[error("not enough of {key:?} is reserved: {wanted} wanted, {reserved} reserved")]
    NotReserved {
        /// The item.
        key: String,
        /// How many were asked for.
        wanted: u64,
        /// How many are reserved.
        reserved: u64,
    },
    /// No row has exactly this key.
    #[error("there is no item {key:?}{}", hint(.spelled.as_deref()))]
    UnknownItem {
        /// The key that was given.
        key: String,
        /// The key of a row that differs from it only in what the column's collation ignores.
        spelled: Option<String>,
    },
    /// No tracked reservation has this id.
    #[error("there is no reservation {id:?}")]
    UnknownReservation {
        /// The id.
        id: String,
    },
    /// The tracked reservation has already ended in another way, or is past its deadline.
    #[error("reservation {id:?} is already {state}")]
    TooLate {
        /// The id.
        id: String,
        /// How it ended.
        state: ReservationState,
    },
    /// A wait ran out: for a connection, for an item to be loaded, or for a turn.
    #[error("{0}")]
    TimedOut(String),
    /// The database's own error.
    #[error(transparent)]
    Database(Arc<sqlx::Error>),
    /// The transaction cannot commit, for this reason.
    #[error("the transaction cannot commit: {0}")]
    Aborted(String),
    /// The input is wrong, or the table is not fit for stock.
    #[error("{0}")]
    Invalid(String),
    /// The provider has no stock or denies access, or `evict` could not reach it.
    #[error("the gate failed: {0}")]
    Gate(model::Error),
}

fn hint(spelled: Option<&str>) -> String {
    spelled.map_or(String::new(), |key| format!("; keys match exactly, and the table has {key:?}"))
}

impl Error {
    /// Whether there was too little, be it the gate or the table that said so.
    pub fn is_out_of_stock(&self) -> bool {
        matches!(self, Self::OutOfStock { .. } | Self::GateDisagreed { .. })
    }

    /// Whether running the whole transaction again may succeed: after a wait that ran out, a
    /// deadlock or a serialization failure.
    pub fn is_retryable(&self) -> bool {
        const POSTGRES_DEADLOCK: &str = "40P01";
        const POSTGRES_LOCK_TIMEOUT: &str = "55P03";
        // MySQL reports its deadlocks under this code too.
        const SERIALIZATION_FAILURE: &str = "40001";
        const MYSQL_ROW_CHANGED: u16 = 1020;
        const MYSQL_LOCK_TIMEOUT: u16 = 1205;
        matches!(self, Self::TimedOut(_))
            || self.is_one_of(
                &[SERIALIZATION_FAILURE, POSTGRES_DEADLOCK, POSTGRES_LOCK_TIMEOUT],
                &[MYSQL_ROW_CHANGED, MYSQL_LOCK_TIMEOUT],
            )
    }

    /// A stable name, fit for a metric's label.
    pub fn label(&self) -> &'static str {
        match self {
            Self::OutOfStock { .. } => "out_of_stock",
            Self::GateDisagreed { .. } => "gate_disagreed",
            Self::NotReserved { .. } => "not_reserved",
            Self::UnknownItem { .. } => "unknown_item",
            Self::UnknownReservation { .. } => "unknown_reservation",
            Self::TooLate { .. } => "too_late",
            Self::TimedOut(_) => "timed_out",
            Self::Database(_) => "database",
            Self::Aborted(_) => "aborted",
            Self::Invalid(_) => "invalid",
            Self::Gate(_) => "gate",
        }
    }

    /// Whether the server sent one of these SQLSTATEs, or one of MySQL's finer error numbers.
    pub(super) fn is_one_of(&self, states: &[&str], mysql_numbers: &[u16]) -> bool {
        let Self::Database(error) = self else { return false };
        error.as_database_error().is_some_and(|error| {
            let mysql = error.try_downcast_ref::<MySqlDatabaseError>();
            error.code().is_some_and(|state| states.contains(&&*state))
                || mysql.is_some_and(|error| mysql_numbers.contains(&error.number()))
        })
    }

    pub(super) fn ends_transaction(&self) -> bool {
        matches!(self, Self::Database(_) | Self::Aborted(_))
    }

    /// Whether the gate cannot answer for now, so that the table has to.
    pub(super) fn is_outage(&self) -> bool {
        use ErrorKind::*;
        matches!(self.gate_kind(), Some(Unavailable | OutcomeUnknown | Overloaded | Lost))
    }

    pub(super) fn gate_kind(&self) -> Option<ErrorKind> {
        if let Self::Gate(error) = self { Some(error.kind()) } else { None }
    }

    /// The error for a stored value that is not what this module writes or asks for.
    pub(super) fn unreadable(what: String) -> Self {
        sqlx::Error::Decode(what.into()).into()
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::PoolTimedOut => {
                Self::TimedOut("no database connection came within the pool's timeout".into())
            }
            error => Self::Database(Arc::new(error)),
        }
    }
}

impl From<model::Error> for Error {
    fn from(error: model::Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => Self::Invalid(error.to_string()),
            ErrorKind::TimedOut => Self::TimedOut(error.to_string()),
            _ => Self::Gate(error),
        }
    }
}

// `fn main() -> Result<()>` prints this form, so it reads like the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.label())
    }
}
