//! The client API, on any provider.
//!
//! Handles, builders and guards run on the caller's threads, and only read and send. One driver per
//! client owns renewal, deadlines, wait limits, cancellation and loss.

mod acquire;
mod attempt;
mod background;
mod builder;
mod call;
mod claim;
mod detached;
mod driver;
mod election;
mod fallback;
mod guard;
mod inspect;
mod ledger;
mod mailbox;
#[cfg(feature = "opentelemetry")]
mod meter;
mod metrics;
mod operations;
mod owner;
mod prefix;
mod run;
mod semaphore;
mod stock;
#[cfg(test)]
mod tests;
mod watchdog;

use std::fmt;
use std::sync::{Arc, mpsc};
use std::thread;

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use self::acquire::ClaimBuilder;
pub(crate) use self::acquire::LockOutcome;
pub use self::attempt::Acquiring;
use self::background::Background;
pub use self::builder::ClientBuilder;
pub use self::detached::Detached;
use self::driver::{LAST_FLUSH_MAX, Shared};
pub use self::election::{Election, Leader};
pub use self::fallback::Fallback;
use self::fallback::Standby;
pub use self::guard::Guard;
pub use self::inspect::{Inspect, Listing, Revoke};
use self::ledger::{Command, closed};
pub use self::owner::Owner;
pub use self::run::OnLost;
pub(crate) use self::run::{conclude, supervise};
pub use self::semaphore::Permit;
pub use self::stock::{Quantity, Reserve, Stock, StockCall};
use crate::clock::Moment;
use crate::model::{Error, ErrorKind, Result};
use crate::provider::Capabilities;

/// A handle on one session with a provider. Clones share it, and are cheap.
///
/// Its futures work on any executor. The session closes when the last clone and the last guard have
/// gone; that drop waits up to a second for releases that are still on their way.
///
/// ```
/// # #[tokio::main] async fn main() -> tenure::Result<()> {
/// let client = tenure::Client::connect("local://").await?;
/// let guard = client.lock("order:42").await?;
/// assert!(client.try_lock("order:42").await?.is_none());
/// guard.release().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    /// Unique in the process.
    number: u64,
    capabilities: Capabilities,
    standby: Option<Standby>,
    runtime: Handle,
    /// None if the runtime was injected.
    background: Option<Arc<Background>>,
    /// Disconnects when the driver has ended.
    ended: Mutex<mpsc::Receiver<()>>,
}

impl Client {
    /// Connects to the provider that `url` names: `tenure://HOST:PORT,HOST:PORT` or `local://`.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// As [`connect`](Self::connect), with options.
    pub fn builder(url: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::with_url(url.as_ref())
    }

    /// What the provider can do and what it promises.
    pub fn capabilities(&self) -> Capabilities {
        self.0.capabilities
    }

    /// Sends what is pending and ends the session, for every clone. Guards that are left become
    /// lost, and later calls fail. It waits no longer than the connect timeout.
    pub async fn close(&self) {
        self.send(Command::Close { last: false });
        self.shared().ended.cancelled().await;
    }

    /// Waits until its session is open. With a fallback, an unavailable provider is no error.
    pub(crate) async fn open(&self) -> Result<()> {
        match self.call(Command::Connect).await {
            Err(error) if self.0.standby.is_some() && error.kind() == ErrorKind::Unavailable => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    fn now(&self) -> Moment {
        self.shared().clock.now()
    }

    fn send(&self, command: Command) {
        if let Err(command) = self.shared().inbox.push(command)
            && let Some(waker) = command.refuse(closed())
        {
            waker.wake();
        }
    }

    fn require(&self, supported: bool, feature: &str) -> Result<()> {
        if supported {
            return Ok(());
        }
        let provider = self.0.capabilities.name;
        let message = format!("the {provider} provider does not support {feature}");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl AsRef<Self> for Client {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("provider", &self.0.capabilities.name).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        _ = self.shared.inbox.push(Command::Close { last: true });
        // The process may be about to exit. Waiting is safe only if the driver has another thread.
        if self.background.as_ref().is_some_and(|other| other.thread != thread::current().id()) {
            _ = self.ended.get_mut().recv_timeout(LAST_FLUSH_MAX);
        }
    }
}
