//! Tests through the public interfaces, against real nodes. They need no other server.

mod blocking;
mod cli;
mod cli_dev;
mod cli_load;
mod cli_run;
mod cli_shell;
mod client;
mod failover;
mod grpc;
mod guarded;
mod guarded_events;
mod guarded_registry;
mod layers;
mod members;
#[cfg(feature = "opentelemetry")]
mod metrics;
mod node;
mod providers;
mod recovery;
mod security;
mod support;
mod testing;
mod web;
