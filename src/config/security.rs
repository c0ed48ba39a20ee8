//! A secured node's files: reading them at its start, and again whenever they change.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use super::read_identities;
use crate::model::Result;
use crate::server::access::{Security, Trust};
use crate::wire::tls::Contents;

/// Polling, unlike notification, also sees a swapped link and a change on a network file system.
const POLL: Duration = Duration::from_millis(500);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// From this long before its certificate expires, a node warns once a day.
const EXPIRY_NOTICE: Duration = DAY.saturating_mul(30);

pub(crate) struct SecurityFiles {
    /// The CA, the certificate and the key.
    pub tls: [PathBuf; 3],
    pub identities: PathBuf,
    /// The name that peers dial, if it is known.
    pub host: Option<String>,
}

impl SecurityFiles {
    pub fn load(self) -> Result<(Security, Reload)> {
        let Self { tls, identities, host } = self;
        if std::fs::metadata(&tls[2]).is_ok_and(|key| key.permissions().mode() & 0o004 != 0) {
            tracing::warn!("every user of this machine may read {:?}; chmod it to 600", tls[2]);
        }
        let (tls, identities) = (Watched::new(tls.into())?, Watched::new(vec![identities])?);
        let security = Security::new(
            trust(&tls.in_force, host.as_deref())?,
            read_identities(&identities.in_force[0])?,
        );
        Ok((security.clone(), Reload { security, tls, identities, host, warned_at: None }))
    }
}

fn trust(files: &[Contents], host: Option<&str>) -> Result<Trust> {
    Trust::new(&files[0], &files[1], &files[2], host)
}

/// Keeps a node's [`Security`] in step with its files.
pub(crate) struct Reload {
    security: Security,
    tls: Watched,
    identities: Watched,
    host: Option<String>,
    warned_at: Option<Instant>,
}

impl Reload {
    pub async fn run(mut self) {
        loop {
            let look = move || {
                self.look();
                self
            };
            // It fails only if the runtime is shutting down.
            let Ok(this) = tokio::task::spawn_blocking(look).await else { return };
            self = this;
            tokio::time::sleep(POLL).await;
        }
    }

    fn look(&mut self) {
        let Self { security, tls, identities, host, warned_at } = self;
        tls.look("certificates", |files| {
            trust(files, host.as_deref()).map(|trust| security.set_trust(trust))
        });
        identities.look("identities", |files| {
            read_identities(&files[0]).map(|identities| security.set_identities(identities))
        });
        let expires = security.trust().expiry.0;
        if expires < SystemTime::now() + EXPIRY_NOTICE
            && warned_at.is_none_or(|at| at.elapsed() > DAY)
        {
            *warned_at = Some(Instant::now());
            let at = humantime::format_rfc3339_seconds(expires);
            tracing::warn!("this node's certificate expires at {at}; run `tenure issue renewal`");
        }
    }
}

/// Files that take effect together.
struct Watched {
    paths: Vec<PathBuf>,
    in_force: Vec<Contents>,
    /// What the last look found, and whether that has been reported as bad.
    seen: (Result<Vec<Contents>>, bool),
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<Contents>> {
    paths.iter().map(|path| Contents::read(path)).collect()
}

impl Watched {
    fn new(paths: Vec<PathBuf>) -> Result<Self> {
        let in_force = read_all(&paths)?;
        Ok(Self { paths, seen: (Ok(in_force.clone()), false), in_force })
    }

    fn look(&mut self, what: &str, apply: impl FnOnce(&[Contents]) -> Result<()>) {
        let now = read_all(&self.paths);
        // A file must read the same twice: half of one may be valid, and say something else.
        if now != self.seen.0 {
            self.seen = (now, false);
            return;
        }
        if now.as_ref() == Ok(&self.in_force) {
            return;
        }
        match now.and_then(|files| apply(&files).map(|()| files)) {
            Ok(files) => {
                self.in_force = files;
                tracing::info!("reloaded the {what}");
            }
            Err(error) if !std::mem::replace(&mut self.seen.1, true) => {
                tracing::error!(%error, "keeping the earlier {what}");
            }
            Err(_) => {}
        }
    }
}
