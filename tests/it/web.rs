//! What a node serves over HTTP. `cluster-tests` puts the page in a browser.

mod api;
mod probes;
mod prometheus;

use serde_json::Value;
use tenure::{Client, ClientBuilder};
use test_servers::Server;
use tokio::task::JoinHandle;
use ureq::http::Response;

use crate::support::{Cluster, PATIENCE, wait_for};

/// The answer to a GET, unless the node is down.
fn try_get(node: &Server, path: &str) -> Option<Response<String>> {
    let request = ureq::get(format!("http://{}{path}", node.address)).config().proxy(None);
    let request = request.http_status_as_error(false).timeout_global(Some(PATIENCE)).build();
    let (head, mut body) = request.call().ok()?.into_parts();
    Some(Response::from_parts(head, body.read_to_string().ok()?))
}

fn get(node: &Server, path: &str) -> Response<String> {
    wait_for("the node to answer", || try_get(node, path))
}

fn json(node: &Server, path: &str) -> Value {
    let response = get(node, path);
    assert_eq!(response.status(), 200, "{path}: {}", response.body());
    serde_json::from_str(response.body()).unwrap()
}

fn builder(cluster: &Cluster) -> ClientBuilder {
    Client::builder(cluster.url()).ttl(PATIENCE).connect_timeout(PATIENCE)
}

/// Queues for `key`, and releases it once it is granted.
fn wait_in_line(client: &Client, key: &str, label: &str) -> JoinHandle<()> {
    let claim = client.lock(key).label(label).wait_forever();
    tokio::spawn(async move { claim.await.unwrap().release().await.unwrap() })
}

/// Stocks the items `sku-000000` and up.
async fn stock_up(client: &Client, thousands: usize) {
    for thousand in 0..thousands {
        let items = (0..1000).map(|unit| (format!("sku-{thousand:03}{unit:03}"), 1));
        client.stock().add(items).await.unwrap();
    }
}
