//! What every command is given: the settings, the output and a client.

use tenure::model::Status;
use tenure::{Client, Config, Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::output::Output;

/// A command's surroundings.
pub struct Context {
    /// The settings from the file, the environment and the flags so far.
    pub config: Config,
    /// Where results go.
    pub output: Output,
    client: OnceCell<Client>,
}

impl Context {
    /// Connects to nothing yet.
    pub fn new(config: Config, output: Output) -> Self {
        Self { config, output, client: OnceCell::new() }
    }

    /// Overrides the setting `name` if its flag was given.
    pub fn flag(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        let flag = name.replace('_', "-");
        self.config.set(name, value).map_err(|error| error.context(format_args!("--{flag}")))
    }

    /// A new client with an open session.
    pub async fn connect(&self) -> Result<Client> {
        self.config.client().connect().await.map_err(|error| self.advise(error))
    }

    /// The client of a command that writes.
    pub async fn writer(&self) -> Result<&Client> {
        self.client.get_or_try_init(|| self.connect()).await
    }

    /// The client of a command that only asks. It opens no session, which would take a quorum.
    pub async fn reader(&self) -> Result<&Client> {
        // A question is retried for seconds, to sit out an election. With no server there is none.
        self.status().await?;
        self.sessionless().await
    }

    /// The provider's members. This fails at once if no server answers.
    pub async fn status(&self) -> Result<Status> {
        self.sessionless().await?.status().await.map_err(|error| self.advise(error))
    }

    async fn sessionless(&self) -> Result<&Client> {
        self.client.get_or_try_init(async || self.config.client().build()).await
    }

    fn advise(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Unavailable || self.config.url.is_some() {
            return error;
        }
        Error::unavailable(format!("{error}; start a cluster with `tenure dev`, or pass --url"))
    }

    /// Ends the session, so that nothing of this process waits out a ttl.
    pub async fn close(&self) {
        if let Some(client) = self.client.get() {
            client.close().await;
        }
    }
}
