//! The one error type.

use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::{Blocker, Shortage};

/// The result of any Tenure call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. [`kind`](Self::kind) is for programs; the message is for people.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Parts>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    kind: ErrorKind,
    message: String,
    blocker: Option<Blocker>,
    shortage: Option<Shortage>,
}

macro_rules! error_kinds {
    ($($(#[$doc:meta])* $kind:ident = $label:literal,)*) => {
        /// What a program can tell errors apart by.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl ErrorKind {
            /// A stable name, fit for a metric's label.
            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$kind => $label,)*
                }
            }

            /// The kind that has this label.
            pub fn from_label(label: &str) -> Option<Self> {
                match label {
                    $($label => Some(Self::$kind),)*
                    _ => None,
                }
            }
        }
    };
}

// Checkpoints store a kind by its position: add new ones at the end.
error_kinds! {
    /// The lock was not free within the wait.
    TimedOut = "timed_out",
    /// The semaphore had no room within the wait, or can never have.
    CapacityFull = "capacity_full",
    /// The tenant was at its quota throughout the wait, or asked for more than its quota.
    TenantQuota = "tenant_quota",
    /// There is less of an item than was asked for.
    OutOfStock = "out_of_stock",
    /// The reservation ran out, and its stock went back.
    Expired = "expired",
    /// The reservation was cancelled, and its stock went back.
    Cancelled = "cancelled",
    /// The reservation was confirmed, so it cannot be cancelled or extended.
    AlreadyConfirmed = "already_confirmed",
    /// There is no such item or reservation.
    NotFound = "not_found",
    /// Waiting would have closed a cycle.
    Deadlock = "deadlock",
    /// The client can no longer be sure that it holds.
    Lost = "lost",
    /// The claim has ended.
    NotHeld = "not_held",
    /// The provider could not be reached, or has no quorum. Nothing took effect.
    Unavailable = "unavailable",
    /// The request may or may not have taken effect. Retry it under the same id.
    OutcomeUnknown = "outcome_unknown",
    /// The input is wrong. Nothing changed.
    Invalid = "invalid",
    /// This provider cannot do that.
    Unsupported = "unsupported",
    /// The caller may not do that.
    Denied = "denied",
    /// A limit on queues or load was reached. Nothing changed.
    Overloaded = "overloaded",
    /// A node's data directory cannot be used.
    Storage = "storage",
}

impl Error {
    /// An error of `kind`. The message says what failed, why, and the next step if there is one.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Parts { kind, message: message.into(), blocker: None, shortage: None }))
    }

    /// The refusal of a cluster that is short of time, as against one that has met a limit on a count.
    ///
    /// Its wording is part of the protocol: clients tell the two apart by it.
    pub(crate) fn shed() -> Self {
        const MESSAGE: &str = "the cluster has more requests than it can serve; try again later";
        static SHED: LazyLock<Error> = LazyLock::new(|| Error::new(ErrorKind::Overloaded, MESSAGE));
        SHED.clone()
    }

    /// An error of kind [`Invalid`](ErrorKind::Invalid).
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error of kind [`Unavailable`](ErrorKind::Unavailable).
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Attaches the claim that stood in the way.
    pub fn with_blocker(mut self, blocker: Blocker) -> Self {
        Arc::make_mut(&mut self.0).blocker = Some(blocker);
        self
    }

    /// Attaches the item that was short.
    pub fn with_shortage(mut self, shortage: Shortage) -> Self {
        Arc::make_mut(&mut self.0).shortage = Some(shortage);
        self
    }

    /// Puts what was being done in front of the message.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        let parts = Arc::make_mut(&mut self.0);
        parts.message = format!("{doing}: {}", parts.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The kind's stable name, fit for a metric's label.
    pub fn label(&self) -> &'static str {
        self.kind().label()
    }

    /// Whether the call took no effect and may succeed if made again, unchanged.
    ///
    /// False for [`OutcomeUnknown`](ErrorKind::OutcomeUnknown): that is safe to retry only under an id.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind(), TimedOut | CapacityFull | TenantQuota | Unavailable | Overloaded)
    }

    /// The holder or waiter in the way of a failed acquire.
    pub fn blocker(&self) -> Option<&Blocker> {
        self.0.blocker.as_ref()
    }

    /// The item that was short, and what is left of it.
    pub fn shortage(&self) -> Option<&Shortage> {
        self.0.shortage.as_ref()
    }
}

// `fn main() -> Result<()>` prints this form, so it reads like the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}
