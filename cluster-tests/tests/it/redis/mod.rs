//! What is special to Redis. The conformance suite has all that it shares with other providers.

mod connecting;
mod failover;
mod redisson;
mod same_rules;
mod server;

use std::time::Duration;

use tenure::{Client, ClientBuilder, Error, Guard, Result};
use test_servers::{Fleet, PATIENCE};
use tokio::task::JoinHandle;

use crate::stores::eventually;

const SECOND: Duration = Duration::from_secs(1);

fn url_of(fleet: &Fleet, rest: &str) -> String {
    format!("redis://{}{rest}", fleet[0].address)
}

/// Its first renewal is so far off that it explains nothing that a test sees.
fn builder(url: &str) -> ClientBuilder {
    Client::builder(url).ttl(300 * SECOND).connect_timeout(PATIENCE)
}

async fn connect(url: &str) -> Client {
    builder(url).connect().await.unwrap()
}

async fn refusal(url: &str) -> Error {
    builder(url).connect().await.expect_err(url)
}

/// Starts an acquire that must wait, and returns once it has its place in the queue.
async fn queued(client: &Client, key: &str) -> JoinHandle<Result<Guard>> {
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let claim = client.lock(key).wait(PATIENCE).on_wait(move |_| _ = tell.send(()));
    let waiter = tokio::spawn(claim.into_future());
    told.recv().await.expect("the claim did not have to wait");
    waiter
}

async fn is_free(client: &Client, key: &str) -> bool {
    let Some(guard) = client.try_lock(key).await.unwrap() else { return false };
    guard.release().await.unwrap();
    true
}
