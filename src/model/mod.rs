//! The vocabulary that every layer shares: keys, claims, requests, events, errors and limits.
//!
//! Plain data and its validation. Nothing here does I/O or reads a clock.

mod claim;
mod command;
mod error;
mod event;
mod histogram;
mod inspect;
#[cfg(feature = "node")]
#[doc(hidden)]
pub mod json;
mod key;
pub mod limits;
mod operations;
mod request;
mod secret;
mod stock;

pub use claim::*;
pub use command::*;
pub use error::*;
pub use event::*;
pub(crate) use histogram::Histogram;
pub use inspect::*;
pub use key::*;
pub use operations::*;
pub use request::*;
pub use secret::*;
pub use stock::*;
