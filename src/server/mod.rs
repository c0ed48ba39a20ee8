//! What a node's port serves: the public gRPC API, health and reflection.

pub(crate) mod access;
mod session;
mod unary;
mod web;

use std::time::Duration;

use futures_util::stream::BoxStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

pub(crate) use self::access::{Caller, CertificateExpiry};
use self::unary::Api;
use crate::client::Client;
use crate::model::limits::MESSAGE_BYTES_MAX;
use crate::model::{Error, Result};
use crate::service::{Leader, Service};
use crate::wire::net::{CONNECTION_WINDOW_BYTES, Connection, KEEP_ALIVE, STREAM_WINDOW_BYTES};
use crate::wire::pb::DESCRIPTORS;
use crate::wire::pb::tenure_server::{SERVICE_NAME, TenureServer};

/// The most calls that one connection may have open.
const CALLS_PER_CONNECTION_MAX: u32 = 16_384;
/// The pause after a failed accept, which would fail again at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The public services. Unary writes go through `client`, a client of this node, so they get a
/// session's retries and cancellation. Call this on the node's runtime.
pub(crate) fn routes(service: &Service, client: Client) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(report_health(service.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::from(Routes::default().into_axum_router().merge(web::routes(service)))
        .add_service(
            TenureServer::new(Api::new(service, client))
                .max_decoding_message_size(MESSAGE_BYTES_MAX),
        )
        .add_service(health)
        .add_service(reflection().build_v1().expect("the build wrote valid descriptors"))
        .add_service(reflection().build_v1alpha().expect("the build wrote valid descriptors"))
}

/// Serves `routes` until this is dropped. Connections are tasks that last as long as the runtime.
pub(crate) async fn serve<P: Clone + Send + Sync + Unpin + 'static>(
    routes: Routes,
    incoming: BoxStream<'static, std::io::Result<Connection<P>>>,
) -> Result<()> {
    let incoming = futures_util::StreamExt::filter_map(incoming, |accepted| async {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "could not accept a connection");
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
        accepted.ok().map(std::io::Result::Ok)
    });
    Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(CALLS_PER_CONNECTION_MAX)
        .http2_keepalive_interval(Some(KEEP_ALIVE))
        .http2_keepalive_timeout(Some(KEEP_ALIVE))
        .add_routes(routes)
        .serve_with_incoming(incoming)
        .await
        .map_err(|error| Error::unavailable(format!("the server failed: {error}")))
}

/// A node is healthy while it knows a leader.
async fn report_health(service: Service, reporter: HealthReporter) {
    let mut leaders = service.leader();
    loop {
        let is_led = !matches!(*leaders.borrow_and_update(), Leader::Unknown);
        for name in ["", SERVICE_NAME] {
            reporter
                .set_service_status(
                    name,
                    if is_led { ServingStatus::Serving } else { ServingStatus::NotServing },
                )
                .await;
        }
        if leaders.changed().await.is_err() {
            return;
        }
    }
}
