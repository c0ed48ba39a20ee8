//! Wakes an event loop through a socket, since `call_soon_threadsafe` would need the GIL.

use std::io::{self, Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::call::lock;

/// A socket that is readable while any ticket has rung. A burst makes one write.
#[pyclass(frozen, module = "tenure._native")]
pub struct Bell(Arc<Wires>);

struct Wires {
    rung: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

struct Ringer(Arc<Wires>, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let Self(wires, ticket) = &*self;
        let mut rung = lock(&wires.rung);
        rung.push(*ticket);
        let is_first = rung.len() == 1;
        drop(rung);
        if is_first {
            // It fails only if the socket is full, and so readable already.
            _ = (&wires.writer).write(&[0]);
        }
    }
}

impl Bell {
    pub fn waker(&self, ticket: u64) -> Waker {
        Arc::new(Ringer(self.0.clone(), ticket)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self(Arc::new(Wires { rung: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The tickets that have rung since the last time.
    fn take(&self) -> Vec<u64> {
        // Read first: the other way round could swallow the byte of a ticket that came in between.
        _ = (&self.0.reader).read(&mut [0; 64]);
        mem::take(&mut *lock(&self.0.rung))
    }
}
