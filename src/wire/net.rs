//! Byte streams between processes, behind a trait, so that a simulation can supply its own.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{StdError, http};
use tonic::transport::Endpoint;
use tower::Service;

use super::version;
use crate::model::{Error, Result};

/// A byte stream.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// An open connection.
pub struct Connection<P = SocketAddr> {
    /// Its bytes.
    pub io: Box<dyn Io>,
    /// Its other end.
    pub peer: P,
}

#[cfg(feature = "node")]
impl<P> Connection<P> {
    /// Makes its reads fail once `end` has resolved.
    pub(crate) fn until(self, end: impl Future<Output = ()> + Send + 'static) -> Self {
        struct Reader<R>(R, Option<BoxFuture<'static, ()>>);

        impl<R: AsyncRead + Unpin> AsyncRead for Reader<R> {
            fn poll_read(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buffer: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                self.1.take_if(|end| end.as_mut().poll(cx).is_ready());
                match self.1 {
                    Some(_) => Pin::new(&mut self.0).poll_read(cx, buffer),
                    None => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
                }
            }
        }

        let (reader, writer) = tokio::io::split(self.io);
        let io = tokio::io::join(Reader(reader, Some(Box::pin(end))), writer);
        Self { io: Box::new(io), peer: self.peer }
    }
}

/// The connections that reach a listener. Dropping it frees the port.
pub type Incoming = BoxStream<'static, io::Result<Connection>>;

/// Dials and listens. Addresses are `HOST:PORT`.
#[async_trait]
pub trait Network: Send + Sync + 'static {
    /// Connects to `address`, resolving its name afresh.
    async fn dial(&self, address: &str) -> io::Result<Connection>;

    /// Listens on `address`, and says which address that came to.
    async fn listen(&self, address: &str) -> io::Result<(SocketAddr, Incoming)>;
}

/// The machine's network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Tcp {
    fn connection(stream: TcpStream) -> io::Result<Connection> {
        stream.set_nodelay(true)?;
        Ok(Connection { peer: stream.peer_addr()?, io: Box::new(stream) })
    }
}

#[async_trait]
impl Network for Tcp {
    async fn dial(&self, address: &str) -> io::Result<Connection> {
        Self::connection(TcpStream::connect(address).await?)
    }

    async fn listen(&self, address: &str) -> io::Result<(SocketAddr, Incoming)> {
        let listener = Listener(TcpListener::bind(address).await?);
        let bound = listener.0.local_addr()?;
        let accept = stream::poll_fn(move |cx| {
            listener
                .poll_accept(cx)
                .map(|accepted| Some(accepted.and_then(|(stream, _)| Self::connection(stream))))
        });
        Ok((bound, Box::pin(accept)))
    }
}

/// Frees its port when it is dropped. Closing alone would not, while a child that the application is
/// spawning has a copy of the socket.
struct Listener(TcpListener);

impl Listener {
    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.0.poll_accept(cx)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// How long a dial may take before the address counts as unreachable.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// HTTP/2 flow control. It bounds what a peer can make this side buffer for one stream.
pub(crate) const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// The same for a whole connection.
pub(crate) const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// A connection that is silent this long is pinged, and closed if as long again brings no answer.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// The HTTP/2 settings of a connection to `address`.
pub(crate) fn endpoint(address: &str) -> Result<Endpoint> {
    Ok(Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| {
            Error::invalid(format!("{address:?} is not an address; write it as HOST:PORT"))
        })?
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE))
}

/// A gRPC channel to `address` that dials on first use, and again whenever it has broken.
///
/// Its tasks run on the runtime that this is called in.
pub(crate) fn channel(network: &Arc<dyn Network>, address: &str) -> Result<Channel> {
    let endpoint = endpoint(address)?;
    let (network, address) = (network.clone(), Arc::<str>::from(address));
    Ok(Channel(endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
        let (network, address) = (network.clone(), address.clone());
        async move {
            tokio::time::timeout(DIAL_TIMEOUT, network.dial(&address)).await?.map(TokioIo::new)
        }
    }))))
}

/// The way to a Tenure node. Its calls exchange protocol versions.
#[derive(Clone)]
pub(crate) struct Channel(tonic::transport::Channel);

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<'static, Result<Self::Response, StdError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        self.0.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        version::announce(request.headers_mut());
        let response = self.0.call(request);
        Box::pin(async move {
            let response = response.await.map_err(with_own_cause)?;
            version::check(response.headers(), "the node", "the caller").map_err(Status::from)?;
            Ok(response)
        })
    }
}

/// The [`Error`] that a dial failed with, if it has one. tonic would call it unavailable.
fn with_own_cause(error: tonic::transport::Error) -> StdError {
    let own = std::iter::successors(std::error::Error::source(&error), |cause| cause.source())
        .find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref::<Error>());
    match own {
        Some(own) => Status::from(own.clone()).into(),
        None => error.into(),
    }
}

impl<P: Unpin> AsyncRead for Connection<P> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<P: Unpin> AsyncWrite for Connection<P> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(feature = "node")]
impl<P: Clone + Send + Sync + 'static> tonic::transport::server::Connected for Connection<P> {
    type ConnectInfo = P;

    fn connect_info(&self) -> P {
        self.peer.clone()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[tokio::test]
    async fn a_dropped_listener_frees_its_port_though_a_copy_of_it_is_open() {
        let listener = Listener(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.0.local_addr().unwrap();
        let _copy = listener.0.as_fd().try_clone_to_owned().unwrap();
        drop(listener);
        TcpListener::bind(address).await.unwrap();
    }
}
