//! The process's one background thread, on which drivers run whatever the application is doing.

use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::model::{Error, Result};

/// A share in the thread. It ends with the last one.
pub(super) struct Background {
    pub runtime: Handle,
    pub thread: ThreadId,
    _running: oneshot::Sender<()>,
}

impl Background {
    /// Starts the thread, unless it is running in this process.
    pub fn share() -> Result<Arc<Self>> {
        // A forked child inherits this, but not the thread. So it names the process that has it.
        static CURRENT: Mutex<(u32, Weak<Background>)> = Mutex::new((0, Weak::new()));
        let (mut current, pid) = (CURRENT.lock(), std::process::id());
        if current.0 == pid
            && let Some(background) = current.1.upgrade()
        {
            return Ok(background);
        }
        let background = Arc::new(Self::start().map_err(|error| {
            Error::unavailable(format!("cannot start the client's thread: {error}"))
        })?);
        *current = (pid, Arc::downgrade(&background));
        Ok(background)
    }

    fn start() -> std::io::Result<Self> {
        let (running, stopped) = oneshot::channel();
        let (started, handle) = std::sync::mpsc::channel();
        // The runtime is built on its own thread, since dropping one inside another panics.
        let thread = thread::Builder::new().name("tenure-client".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    _ = started.send(Ok(runtime.handle().clone()));
                    _ = runtime.block_on(stopped);
                }
                Err(error) => _ = started.send(Err(error)),
            }
        })?;
        let runtime = handle.recv().map_err(std::io::Error::other)??;
        Ok(Self { runtime, thread: thread.thread().id(), _running: running })
    }
}
