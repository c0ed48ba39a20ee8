//! The task that keeps one session attached to the leader, through breaks, silences and elections.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Fuse, FusedFuture, FutureExt};
use futures_util::stream::StreamExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::nodes::{Nodes, Path};
use super::window::Window;
use crate::model::{Error, ErrorKind, Event, Origin, Result, SessionId};
use crate::provider::{Order, Session};
use crate::wire::{Attached, Frame, Hello};

/// After this long without a word, the other nodes are asked whether the leader has been replaced.
const QUIET: Duration = Duration::from_millis(100);
/// A dead leader is replaced within milliseconds, so the first attempts come quickly.
const BACKOFF_FIRST: Duration = Duration::from_millis(2);
const BACKOFF_MAX: Duration = Duration::from_millis(100);

/// An attached stream, and the way that it goes.
struct Stream {
    path: Path,
    frames: mpsc::UnboundedSender<Frame>,
    attached: Attached,
}

/// Why a stream was left.
enum Left {
    /// The session has ended, or its driver is gone.
    ForGood,
    /// For a later leader, or a shorter way.
    For(Path),
    Broken(Error),
}

struct Task {
    nodes: Arc<Nodes>,
    /// How long an answer may take before its node is given up on: well inside the ttl.
    patience: Duration,
    window: Window,
    backoff: Duration,
    orders: mpsc::UnboundedReceiver<Vec<Order>>,
    events: mpsc::UnboundedSender<Vec<Event>>,
}

pub(super) async fn open(nodes: Arc<Nodes>, ttl: Duration, origin: Arc<Origin>) -> Result<Session> {
    let (send_orders, orders) = mpsc::unbounded_channel();
    let (events, receive_events) = mpsc::unbounded_channel();
    let patience = (ttl / 5).clamp(Duration::from_millis(250), Duration::from_secs(2));
    let task =
        Task { nodes, patience, window: Window::default(), backoff: BACKOFF_FIRST, orders, events };
    let stream = task.attach(task.nodes.find().await?, Hello::Open { ttl, origin }).await?;
    tokio::spawn(task.run(stream));
    Ok(Session { ttl, orders: send_orders, events: receive_events })
}

impl Task {
    async fn run(mut self, mut stream: Stream) {
        let session = stream.attached.session;
        let events = self.events.clone();
        loop {
            let path = match self.carry(stream).await {
                Left::ForGood => return,
                Left::For(path) => Some(path),
                Left::Broken(error) => {
                    tracing::debug!(%error, "the session's stream broke");
                    None
                }
            };
            stream = tokio::select! {
                biased;
                () = events.closed() => return,
                stream = self.resume(session, path) => match stream {
                    Ok(stream) => stream,
                    Err(error) => return tracing::warn!(%error, "cannot resume the session"),
                },
            };
            self.window.rewind();
        }
    }

    /// Keeps trying, unless most nodes refuse the client's credentials.
    async fn resume(&mut self, session: SessionId, mut path: Option<Path>) -> Result<Stream> {
        loop {
            let found = match path.take() {
                Some(path) => Ok(path),
                None => {
                    sleep(self.backoff).await;
                    self.backoff = self.backoff.mul_f32(1.25).min(BACKOFF_MAX);
                    match self.nodes.find().await {
                        Err(error) if error.kind() == ErrorKind::Denied => return Err(error),
                        found => found,
                    }
                }
            };
            match async { self.attach(found?, Hello::Resume(session)).await }.await {
                Ok(stream) => return Ok(stream),
                Err(error) => tracing::debug!(%error, "could not resume the session yet"),
            }
        }
    }

    async fn attach(&self, mut path: Path, hello: Hello) -> Result<Stream> {
        loop {
            let (frames, outgoing) = mpsc::unbounded_channel();
            let link = path.node.link();
            let attach = link.attach(hello.clone(), UnboundedReceiverStream::new(outgoing).boxed());
            let successor = async {
                sleep(QUIET).await;
                self.nodes.successor(&path).await
            };
            path = tokio::select! {
                biased;
                attached = self.nodes.within(self.patience, &path.node, attach) => {
                    return Ok(Stream { path: path.clone(), frames, attached: attached? });
                }
                successor = successor => successor,
            };
        }
    }

    async fn carry(&mut self, Stream { path, frames, mut attached }: Stream) -> Left {
        let nodes = self.nodes.clone();
        let mut shortcut = pin!(nodes.shortcut(&path));
        let mut successor = pin!(Fuse::terminated());
        // Setting a timer for every frame would cost more than looking now and then.
        let mut alarm = pin!(sleep(QUIET));
        let mut quiet_since = Instant::now();
        loop {
            while let Some(frame) = self.window.next_frame() {
                // If the stream has gone, its events say why.
                let _ = frames.send(frame);
            }
            let is_owed = self.window.is_owed();
            let is_listening = is_owed || (self.window.has_waiters() && successor.is_terminated());
            tokio::select! {
                biased;
                events = attached.events.next() => match events {
                    Some(Ok(events)) => {
                        if !self.hear(events) {
                            return Left::ForGood;
                        }
                        quiet_since = Instant::now();
                        successor.set(Fuse::terminated());
                    }
                    Some(Err(error)) => return Left::Broken(error),
                    None => return Left::Broken(Error::unavailable("the node ended the stream")),
                },
                orders = self.orders.recv() => {
                    let Some(orders) = orders else { return Left::ForGood };
                    orders.into_iter().for_each(|order| self.window.order(order));
                    while let Ok(orders) = self.orders.try_recv() {
                        orders.into_iter().for_each(|order| self.window.order(order));
                    }
                    if !is_owed {
                        quiet_since = Instant::now();
                    }
                }
                () = &mut alarm, if is_listening => {
                    let quiet = quiet_since.elapsed();
                    if is_owed && quiet >= self.patience {
                        return Left::Broken(nodes.gone_silent(&path.node, self.patience));
                    }
                    if quiet >= QUIET && successor.is_terminated() {
                        successor.set(nodes.successor(&path).fuse());
                    }
                    alarm.as_mut().reset(Instant::now() + QUIET / 2);
                }
                path = &mut successor, if !successor.is_terminated() => return Left::For(path),
                path = &mut shortcut => return Left::For(path),
            }
        }
    }

    /// Passes on what is news, and says whether the session goes on.
    fn hear(&mut self, mut events: Vec<Event>) -> bool {
        self.backoff = BACKOFF_FIRST;
        events.retain(|event| self.window.hear(event));
        let has_ended = events.contains(&Event::SessionEnded);
        self.events.send(events).is_ok() && !has_ended
    }
}
