//! Bytes on the network and in the log: the generated types, their only conversions, and links.
//!
//! Decoding checks every key and name, so nothing past this module meets a malformed one.

mod batch;
mod error;
mod event;
mod field;
mod frame;
mod grpc;
mod inspect;
mod link;
pub mod net;
mod request;
mod response;
mod stock;
pub(crate) mod tls;
pub(crate) mod version;

pub use batch::{decode_batch, encode_batch};
pub(crate) use field::millis_down;
#[cfg(feature = "node")]
pub(crate) use grpc::FORWARDED;
pub(crate) use grpc::{Authorization, GrpcLink};
pub(crate) use link::{Attached, Changes, Link, Located};
pub use link::{Frame, Hello};

/// The types generated from `proto/`.
#[allow(missing_docs, clippy::all)]
pub mod pb {
    pub use self::v1::*;

    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/tenure.v1.rs"));
    }

    pub mod log {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/tenure.log.v1.rs"));
        }
    }

    #[cfg(feature = "node")]
    pub mod peer {
        include!(concat!(env!("OUT_DIR"), "/tenure.peer.v1.rs"));
    }

    /// The public API's descriptors, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tenure.v1.bin"));
}
