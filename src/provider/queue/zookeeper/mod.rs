//! The ZooKeeper provider: its URL, its connections, and what its servers say of themselves.

mod names;
mod read;
mod write;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::timeout;
use zookeeper_client as zk;

use self::names::{Markers, path_fault};
use self::read::Tree;
use self::write::Ephemerals;
use super::Queues;
use super::layout::{Layout, Spelling};
use super::store::{Backend, Opened, Reader};
use crate::model::limits::TTL_DEFAULT;
use crate::model::{Error, ErrorKind, Freshness, Member, Result, Status};
use crate::provider::{Environment, Network, Password, Provider, ServerUrl};

const DEFAULT_PORT: u16 = 2181;
/// ZooKeeper's own default. Its sample configuration has two seconds.
const TICK_TIME_DEFAULT: Duration = Duration::from_secs(3);
/// The least silence after which a connection is given up, unless the URL says otherwise.
const CONNECTION_TIMEOUT_MIN: Duration = Duration::from_millis(750);
/// How long a server may take to give its status.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// The provider for a `zookeeper://` URL.
pub(in crate::provider) fn from_url(
    url: &str,
    environment: &Environment,
) -> Result<Arc<dyn Provider>> {
    let mut url = ServerUrl::parse(url, DEFAULT_PORT)?;
    let compat =
        url.choice("compat", &[("curator", Markers::Mutex), ("curator-rw", Markers::ReadWrite)])?;
    let base = url.option::<String>("base_path")?;
    let base = base.as_deref().unwrap_or("tenure").trim_matches('/');
    let chroot = Some(&*url.path).filter(|path| !path.is_empty());
    for (what, path) in [("path", chroot), ("option base_path", Some(base))] {
        if let Some(fault) = path.and_then(path_fault) {
            return Err(Error::invalid(format!("the URL's {what} cannot be used: {fault}")));
        }
    }
    let spelling = compat.map(|_| Spelling { drops_first_slash: true, fault: path_fault });
    let layout = Arc::new(Layout::new(&mut url, "/", base, spelling)?);
    let login = url.login()?;
    let is_private =
        url.choice("acl", &[("creator", true), ("open", false)])?.unwrap_or(login.is_some());
    if is_private && login.is_none() {
        return Err(Error::invalid(
            "the URL's option acl=creator needs USER:PASSWORD@ before the hosts",
        ));
    }
    let backend = ZooKeeper {
        addresses: url.addresses.clone(),
        network: environment.network.clone(),
        login,
        acls: if is_private { zk::Acls::creator_all() } else { zk::Acls::anyone_all() },
        markers: compat.unwrap_or(Markers::Mutex),
        session_timeout: url.duration("session_timeout")?,
        connection_timeout: url.duration("connection_timeout")?,
        tick_time: url.duration("tick_time")?.unwrap_or(TICK_TIME_DEFAULT),
        for_queries: Mutex::default(),
    };
    url.finish()?;
    Ok(Arc::new(Queues::new(backend, layout, environment.clock.clone())))
}

struct ZooKeeper {
    addresses: Vec<String>,
    network: Arc<dyn Network>,
    login: Option<(String, Password)>,
    acls: zk::Acls<'static>,
    markers: Markers,
    /// Asked for in place of the client's ttl.
    session_timeout: Option<Duration>,
    connection_timeout: Option<Duration>,
    tick_time: Duration,
    for_queries: Mutex<Option<Arc<Tree>>>,
}

impl ZooKeeper {
    async fn connect(&self, ttl: Duration) -> Result<zk::Client> {
        // The library sends it as 32 bits of milliseconds. Servers grant far less anyway.
        let ttl = self.session_timeout.unwrap_or(ttl).min(Duration::from_secs(86_400));
        let silence = self.connection_timeout.unwrap_or((ttl / 6).max(CONNECTION_TIMEOUT_MIN));
        let mut connector = zk::Client::connector()
            .with_session_timeout(ttl)
            .with_connection_timeout(silence)
            .with_fail_eagerly();
        if let Some((user, password)) = &self.login {
            connector =
                connector.with_auth("digest", format!("{user}:{}", password.expose()).as_bytes());
        }
        let servers = self.addresses.join(",");
        connector.connect(&servers).await.map_err(|cause| match cause {
            zk::Error::AuthFailed | zk::Error::BadArguments(_) => failure(cause),
            _ => Error::unavailable(format!(
                "no ZooKeeper server at {servers} took the connection; are they running, with a quorum?"
            )),
        })
    }

    /// A server's reply to `srvr`, the one command that it answers by default.
    async fn srvr(&self, address: &str) -> Result<String> {
        let ask = async {
            let (mut connection, mut reply) = (self.network.dial(address).await?, String::new());
            connection.write_all(b"srvr").await?;
            connection.take(4096).read_to_string(&mut reply).await.map(|_| reply)
        };
        let reply = timeout(STATUS_TIMEOUT, ask).await.unwrap_or_else(|late| Err(late.into()));
        reply.map_err(|cause| {
            Error::unavailable(format!("cannot reach ZooKeeper at {address}: {cause}"))
        })
    }
}

/// What a failed call in a session means.
fn failure(cause: zk::Error) -> Error {
    let (kind, advice) = match cause {
        zk::Error::SessionExpired | zk::Error::ClientClosed => (ErrorKind::Lost, ""),
        zk::Error::NoAuth | zk::Error::AuthFailed | zk::Error::InvalidAcl => {
            (ErrorKind::Denied, "; check the user and password in the URL, and the path's ACL")
        }
        zk::Error::QuotaExceeded => (ErrorKind::Overloaded, ""),
        zk::Error::BadArguments(_) | zk::Error::NoChildrenForEphemerals => (ErrorKind::Invalid, ""),
        zk::Error::Unimplemented => {
            (ErrorKind::Unsupported, "; Tenure needs ZooKeeper 3.6 or later")
        }
        _ => (ErrorKind::Unavailable, ""),
    };
    Error::new(kind, format!("ZooKeeper: {cause}{advice}"))
}

#[async_trait]
impl Backend for ZooKeeper {
    const NAME: &'static str = "zookeeper";
    // Its nodes with a ttl are off by default, and go by the wall clock, which may step.
    const HAS_TIMERS: bool = false;

    async fn open(&self, ttl: Duration, layout: &Layout) -> Result<Opened> {
        let client = self.connect(ttl).await?;
        let (id, ttl) = (client.session_id().0, client.session_timeout());
        let reader = Arc::new(Tree::new(client, ErrorKind::Lost));
        let opening =
            Ephemerals::open(reader.clone(), layout, self.acls, self.markers, self.tick_time);
        let writer = opening.await.map_err(|error| match error.kind() {
            ErrorKind::Lost => Error::unavailable(error.to_string()),
            _ => error,
        })?;
        Ok(Opened { id, ttl, reader, writer: Arc::new(writer) })
    }

    async fn reader(&self, freshness: Freshness) -> Result<Arc<dyn Reader>> {
        let mut kept = self.for_queries.lock().await;
        let tree = match kept.clone().filter(|tree| tree.is_live()) {
            Some(tree) => tree,
            None => Arc::new(Tree::new(self.connect(TTL_DEFAULT).await?, ErrorKind::Unavailable)),
        };
        *kept = Some(tree.clone());
        drop(kept);
        if freshness == Freshness::Current {
            tree.write_nothing().await?;
        }
        Ok(tree)
    }

    async fn status(&self) -> Result<Status> {
        let replies = join_all(self.addresses.iter().map(|address| self.srvr(address))).await;
        if let (false, Some(Err(error))) = (replies.iter().any(Result::is_ok), replies.first()) {
            return Err(error.clone());
        }
        let field = |index: usize, name: &str| {
            replies[index].as_ref().ok()?.lines().find_map(|line| line.strip_prefix(name))
        };
        let zxid = |index| u64::from_str_radix(field(index, "Zxid: 0x")?, 16).ok();
        let leads =
            |index: &usize| matches!(field(*index, "Mode: "), Some("leader" | "standalone"));
        let leader = (0..replies.len()).filter(leads).max_by_key(|index| zxid(*index));
        let node = leader.or_else(|| replies.iter().position(Result::is_ok)).unwrap_or(0);
        // A zxid is an epoch and a count, of 32 bits each.
        let lag = |index| zxid(node).zip(zxid(index)).filter(|(a, b)| a >> 32 == b >> 32);
        let member = |(index, address): (usize, &String)| Member {
            id: index as u64 + 1,
            address: address.clone(),
            voter: field(index, "Mode: ") != Some("observer"),
            reachable: replies[index].is_ok(),
            lag: lag(index).map(|(ahead, own)| ahead.saturating_sub(own)),
        };
        Ok(Status {
            cluster: Self::NAME.into(),
            node: node as u64 + 1,
            leader: leader.map(|index| index as u64 + 1),
            term: zxid(node).unwrap_or(0) >> 32,
            quorum: (0..replies.len()).any(|index| zxid(index).is_some()),
            members: self.addresses.iter().enumerate().map(member).collect(),
            ..Status::default()
        })
    }
}
