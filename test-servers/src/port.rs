//! Loopback ports that stay free while a server restarts, whatever other tests are running.

use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Range;
use std::sync::Mutex;

use rustix::net::{Shutdown, shutdown};

/// Below the kernel's range for outgoing connections, so none of those takes one.
const PORTS: Range<u16> = 10_000..30_000;

/// A locked file for each port that this process has taken keeps other test processes off it.
static TAKEN: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// The first of `count` consecutive ports, which are this process's until it exits.
pub fn free_ports(count: u16) -> u16 {
    let folder = std::env::temp_dir()
        .join(format!("tenure-test-ports-{}", rustix::process::getuid().as_raw()));
    fs::create_dir_all(&folder).unwrap();
    let take = |port: u16| {
        let file = File::create(folder.join(port.to_string())).unwrap();
        (file.try_lock().is_ok() && is_free(port)).then_some(file)
    };
    let mut taken = TAKEN.lock().unwrap();
    for first in PORTS.skip(taken.len()) {
        if let Some(files) = (first..first + count).map(take).collect::<Option<Vec<_>>>() {
            taken.extend(files);
            return first;
        }
    }
    panic!("no {count} consecutive ports are free");
}

fn is_free(port: u16) -> bool {
    // A child that another test is spawning may have a copy of the socket, and would keep it listening.
    TcpListener::bind(("127.0.0.1", port))
        .is_ok_and(|probe| shutdown(probe, Shutdown::Both).is_ok())
}

/// A free port, as `127.0.0.1:PORT`.
pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_ports(1))
}
