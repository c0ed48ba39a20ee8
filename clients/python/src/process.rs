//! What happens at a fork, and at the exit.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, mem};

use futures_util::future::join_all;
use pyo3::prelude::*;
use tenure::{Error, ErrorKind};

use crate::call::{block_briefly, lock};
use crate::value::raise;

/// How long an exit waits for sessions to close.
const EXIT_FLUSH_MAX: Duration = Duration::from_secs(1);

static CLIENTS: Mutex<Vec<Weak<PerProcess<tenure::Client>>>> = Mutex::new(Vec::new());

static PID: AtomicU32 = AtomicU32::new(0);

/// This process's id. A lock cycle asks some twenty times, which is too many for a system call.
#[pyfunction]
pub fn pid() -> u32 {
    PID.load(Ordering::Relaxed)
}

/// Keeps [`pid`] right. Unlike Python's own hook, this also sees the forks of a server written in C.
pub fn follow_forks() -> io::Result<()> {
    extern "C" fn note() {
        PID.store(std::process::id(), Ordering::Relaxed);
    }
    note();
    // SAFETY: `note` is async-signal-safe, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(note)) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// A value that only the process that made it may use or drop.
///
/// A forked child has a copy of its memory without the thread that serves it, and that thread may
/// have been holding its mutexes.
pub struct PerProcess<T> {
    pid: u32,
    value: Option<T>,
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        Self { pid: pid(), value: Some(value) }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.pid == pid())
    }

    pub fn require(&self, py: Python<'_>) -> PyResult<&T> {
        self.get().ok_or_else(|| raise(py, inherited(ErrorKind::Invalid, "this call")))
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.value.take());
        }
    }
}

/// The error for using `what` on the wrong side of a fork.
pub fn inherited(kind: ErrorKind, what: &str) -> Error {
    Error::new(kind, format!("{what} belongs to the process that this one was forked from"))
}

/// Has `client` closed at the exit, if it is still there.
pub fn enrol(client: tenure::Client) -> Arc<PerProcess<tenure::Client>> {
    let (client, mut clients) = (Arc::new(PerProcess::new(client)), lock(&CLIENTS));
    clients.retain(|client| client.strong_count() > 0);
    clients.push(Arc::downgrade(&client));
    client
}

/// Frees the keys of clients that the interpreter never drops. Python's own `atexit` would be too
/// early: other handlers and daemon threads still run after it, and may count on their locks.
pub fn close_clients_at_exit() {
    extern "C" fn close() {
        let clients: Vec<_> = lock(&CLIENTS).iter().filter_map(Weak::upgrade).collect();
        let closing = clients.iter().filter_map(|client| client.get()).map(tenure::Client::close);
        block_briefly(join_all(closing), EXIT_FLUSH_MAX);
    }
    // SAFETY: the GIL is held while a module is imported, and `close` calls nothing of Python's.
    // If the table of exit functions is full, such keys free a ttl later, as after a crash.
    unsafe { pyo3::ffi::Py_AtExit(Some(close)) };
}
