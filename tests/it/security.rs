//! TLS, identities and what each role may do.

mod confinement;
mod edges;
mod init;
mod roles;
mod rotation;
mod secured;
