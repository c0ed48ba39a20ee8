//! From accepted connections to ones whose other end is known.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, SystemTime};

use futures_util::future::{AbortHandle, FutureExt, abortable};
use futures_util::stream::{self, BoxStream, FuturesUnordered, StreamExt};
use tokio::io::AsyncBufReadExt;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Security;
use super::trust::Subject;
use crate::model::Result;
use crate::wire::net::{Connection, Incoming};
use crate::wire::tls::buffered;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many at once the oldest gives way, so that stalled ones keep nobody out.
const HANDSHAKES_MAX: usize = 2048;
/// The first byte of a TLS client.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a connection whose certificate was refused stays open, for the refusal to arrive.
const REFUSAL_GRACE: Duration = Duration::from_secs(1);
/// Timers do not follow the wall clock, by which certificates expire.
const EXPIRY_RECHECK: Duration = Duration::from_secs(3600);

/// A connection's other end.
pub(crate) struct Remote {
    pub(super) address: SocketAddr,
    pub(super) is_encrypted: bool,
    /// The verdict on its certificate, if it showed one.
    pub(super) certificate: Option<Result<Subject>>,
    /// Closes the connection, so that the caller's next one can bring a better certificate.
    pub(super) refused: Notify,
}

type Known = Connection<Arc<Remote>>;

pub(super) fn in_clear(Connection { io, peer: address }: Connection) -> Known {
    let remote = Remote { address, is_encrypted: false, certificate: None, refused: Notify::new() };
    Connection { io, peer: remote.into() }
}

/// Shakes hands with many at once, and yields each that succeeds.
pub(super) fn accept(
    mut incoming: Incoming,
    security: Security,
) -> BoxStream<'static, io::Result<Known>> {
    let mut shaking = FuturesUnordered::new();
    let mut aborts = BTreeMap::<u64, AbortHandle>::new();
    let mut accepted = 0;
    Box::pin(stream::poll_fn(move |cx| {
        loop {
            while let Poll::Ready(Some((number, outcome))) = shaking.poll_next_unpin(cx) {
                aborts.remove(&number);
                if let Ok(Some(known)) = outcome {
                    return Poll::Ready(Some(Ok(known)));
                }
            }
            let connection = match ready!(incoming.poll_next_unpin(cx)) {
                Some(Ok(connection)) => connection,
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            };
            let (handshake, abort) = abortable(shake_in_time(connection, security.clone()));
            accepted += 1;
            let number = accepted;
            shaking.push(handshake.map(move |outcome| (number, outcome)));
            aborts.insert(number, abort);
            if aborts.len() > HANDSHAKES_MAX
                && let Some((_, oldest)) = aborts.pop_first()
            {
                oldest.abort();
            }
        }
    }))
}

async fn shake_in_time(connection: Connection, security: Security) -> Option<Known> {
    let from = connection.peer;
    let outcome = timeout(HANDSHAKE_TIMEOUT, shake(connection, security)).await;
    let outcome = outcome.unwrap_or_else(|elapsed| Err(elapsed.into()));
    outcome.inspect_err(|error| tracing::debug!(%from, %error, "a handshake failed")).ok()
}

async fn shake(Connection { io, peer }: Connection, security: Security) -> io::Result<Known> {
    let mut io = buffered(io);
    // Probes need no TLS, and anyone else is owed the reason why nothing works.
    if io.fill_buf().await?.first() != Some(&TLS_HANDSHAKE) {
        return Ok(in_clear(Connection { io: Box::new(io), peer }));
    }
    let io = security.trust().acceptor.accept(io).await?;
    let chain = io.get_ref().1.peer_certificates().map(<[_]>::to_vec);
    let changes = security.changes();
    let certificate = chain.as_ref().map(|chain| security.judge(chain));
    let remote = Remote { address: peer, is_encrypted: true, certificate, refused: Notify::new() };
    let remote = Arc::new(remote);
    let connection = Connection { io: Box::new(io), peer: remote.clone() };
    let Some(chain) = chain else { return Ok(connection) };

    // A connection does not outlive its certificate's life, or the trust in it.
    Ok(connection.until(async move {
        let mut changes = pin!(changes);
        let subject = remote.certificate.as_ref().and_then(|verdict| verdict.as_ref().ok());
        loop {
            let left = subject.map_or(EXPIRY_RECHECK, |subject| {
                subject.expires.duration_since(SystemTime::now()).unwrap_or_default()
            });
            tokio::select! {
                biased;
                () = remote.refused.notified() => return sleep(REFUSAL_GRACE).await,
                _ = changes.next() => {}
                () = sleep(left.min(EXPIRY_RECHECK) + Duration::from_secs(1)) => {}
            }
            if security.judge(&chain).is_err() {
                return;
            }
        }
    }))
}
