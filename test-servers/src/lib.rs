//! Real servers on loopback, for tests and benchmarks. Whatever is started here stops when it is
//! dropped. Anything that goes wrong is a panic, so no test can pass for lack of a server.

mod cluster;
pub mod etcd;
mod fleet;
mod port;
mod proxy;
pub mod redis;
pub mod sql;
pub mod zookeeper;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use fleet::{Fleet, Server};
pub use port::{free_address, free_ports};
pub use proxy::Proxy;

/// How long anything that should happen is waited for. Generous, as machines get busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls `probe` until it yields. Panics, naming `what`, if that takes longer than [`PATIENCE`].
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
