//! Who may do what.
//!
//! A connection shakes hands in [`handshake`]. The [`gate`] names each request's [`Caller`], whose
//! rights [`checked`] applies to all that it asks and is told. That happens once, on the node that
//! takes the call: what a follower passes on is already checked and tied to its caller, so the
//! state knows nothing of identities.

mod audit;
mod browser;
mod caller;
mod checked;
mod gate;
mod handshake;
mod identity;
mod security;
mod trust;
mod view;

pub(crate) use self::caller::Caller;
pub(crate) use self::gate::Gate;
pub(crate) use self::identity::{Credential, Identities, Identity, Role};
pub(crate) use self::security::Security;
#[cfg(feature = "cli")]
pub(crate) use self::trust::NODE_UNIT;
pub(crate) use self::trust::{CertificateExpiry, Trust};
use crate::model::{Error, ErrorKind};

fn denied(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Denied, message)
}
