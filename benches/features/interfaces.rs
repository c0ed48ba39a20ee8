//! One caller's use of each feature. A claim's time includes its release.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Ok, Result, ensure};
use futures_util::TryStreamExt;
use tenure::Client;
use tenure::model::limits::{BATCH_KEYS_MAX, QUANTITY_MAX};
use tenure::provider::Capabilities;
use tenure::wire::pb::{self, tenure_client::TenureClient};

use crate::TENURE;
use crate::sheet::Sheet;

const LEASE: Duration = Duration::from_secs(60);

fn many_keys() -> Vec<String> {
    (0..BATCH_KEYS_MAX).map(|number| format!("order:{number}")).collect()
}

pub async fn rust(client: &Client, sheet: &mut Sheet) {
    let (keys, stock) = (&many_keys(), &client.stock());
    sheet.time("Rust: lock", async || Ok(client.lock("key").await?.release().await?)).await;
    let shared = async || Ok(client.lock("key").shared().await?.release().await?);
    sheet.time("Rust: shared lock", shared).await;
    let all = async || Ok(client.lock_all(keys).wait(LEASE).await?.release().await?);
    sheet.time("Rust: 1,000 keys", all).await;
    let permit =
        async || Ok(client.semaphore("pool", 9).tenant("acme", 3).await?.release().await?);
    sheet.time("Rust: permit", permit).await;
    let detached = async || {
        let handle = client.lock("key").lease(LEASE).detached().await?.handle();
        client.extend(handle, LEASE).await?;
        Ok(client.release(handle).await?)
    };
    sheet.time("Rust: detached, extended", detached).await;
    let campaign = async || Ok(client.election("office").campaign("me").await?.release().await?);
    sheet.time("Rust: election", campaign).await;
    let downgraded = async || {
        let guard = client.lock("key").await?;
        guard.downgrade().await?;
        Ok(guard.release().await?)
    };
    sheet.time("Rust: lock, downgraded", downgraded).await;
    let revoked = async || {
        let guard = client.lock("revoked").await?;
        client.revoke("revoked").force().await?;
        Ok(guard.lost().await)
    };
    sheet.time("Rust: lock, revoked, told", revoked).await;
    let watched = async || {
        let mut changes = client.watch("watched").await?;
        let guard = client.lock("watched").await?;
        changes.try_next().await?;
        Ok(guard.release().await?)
    };
    sheet.time("Rust: watch, lock, told", watched).await;
    let held = client.lock("held").await;
    let token = || held.as_ref().map(|guard| guard.token()).map_err(Clone::clone);
    sheet.time("Rust: refused try", async || Ok(client.try_lock("held").await?)).await;
    sheet.time("Rust: check", async || Ok(client.check("held", token()?).await?)).await;
    sheet.time("Rust: show", async || Ok(client.show("held").await?)).await;
    let fill = async || Ok(stock.set(keys.iter().map(|key| (key, QUANTITY_MAX / 2))).await?);
    sheet.time("Rust: set 1,000 items", fill).await;
    for (row, cart) in
        [("Rust: reserve, confirm", &keys[..1]), ("Rust: the same, 1,000 items", keys)]
    {
        let buy = async || {
            let reservation = stock.reserve(cart.iter().map(|key| (key, 1))).await?;
            Ok(stock.confirm(reservation.id).await?)
        };
        sheet.time(row, buy).await;
    }
}

#[tenure::lock(key = "order:{id}", client = client)]
async fn locked(client: &Client, id: u32) -> tenure::Result<u32> {
    tenure::Result::Ok(id)
}

#[tenure::permit(key = "pool", capacity = 9, tenant = "{tenant}", quota = 3, client = client)]
async fn limited(client: &Client, tenant: &str) -> tenure::Result<usize> {
    tenure::Result::Ok(tenant.len())
}

pub async fn attribute(client: &Client, sheet: &mut Sheet) {
    sheet.time("Attribute: lock", async || Ok(locked(client, 7).await?)).await;
    sheet.time("Attribute: permit", async || Ok(limited(client, "acme").await?)).await;
}

pub async fn unary(address: &str, sheet: &mut Sheet) -> Result<()> {
    let channel = tonic::transport::Endpoint::from_shared(format!("http://{address}"))?;
    let node = &mut TenureClient::new(channel.connect().await?);
    let on_keys = |keys| pb::AcquireRequest { keys, lease_ms: Some(60_000), ..Default::default() };
    let pool = pb::Permits { key: "pool".into(), capacity: 9, ..Default::default() };
    for (row, request) in [
        ("Unary: lock", on_keys(vec!["key".into()])),
        ("Unary: 1,000 keys", on_keys(many_keys())),
        ("Unary: permit", pb::AcquireRequest { semaphore: Some(pool.into()), ..on_keys(vec![]) }),
    ] {
        let cycle = async || {
            let handle = node.acquire(request.clone()).await?.into_inner().handle;
            Ok(node.release(pb::ReleaseRequest { handle, ..Default::default() }).await?)
        };
        sheet.time(row, cycle).await;
    }
    let pb::AcquireResponse { handle, token, .. } =
        node.acquire(on_keys(vec!["unary".into()])).await?.into_inner();
    let extend = pb::ExtendRequest { handle, lease_ms: 60_000, ..Default::default() };
    sheet.time("Unary: extend", async || Ok(node.extend(extend.clone()).await?)).await;
    let check = pb::CheckRequest { key: "unary".into(), token };
    sheet.time("Unary: check", async || Ok(node.check(check.clone()).await?)).await;
    let page = pb::ListRequest { prefix: "order:".into(), limit: 1000, ..Default::default() };
    sheet.time("Unary: list 1,000", async || Ok(node.list(page.clone()).await?)).await;
    let buy = async || {
        let items = vec![pb::Amount { key: "order:0".into(), quantity: 1 }];
        let made = node.reserve(pb::ReserveRequest { items, ..Default::default() }).await?;
        let ids = vec![made.into_inner().id];
        Ok(node.confirm(pb::SettleRequest { ids, ..Default::default() }).await?)
    };
    sheet.time("Unary: reserve, confirm", buy).await;
    Ok(())
}

/// Runs the program, from its start to its exit.
pub async fn tenure(url: &str, words: &str) -> Result<()> {
    let mut command = tokio::process::Command::new(TENURE);
    command.args(["--url", url]).args(words.split(' ')).stdout(Stdio::null());
    let output = command.stderr(Stdio::piped()).spawn()?.wait_with_output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub async fn command_line(url: &str, can: Capabilities, sheet: &mut Sheet) {
    let all = format!("run {} -- true", many_keys().join(" "));
    let reserve = can.stock.then_some(("CLI: stock reserve", "stock reserve order:0=1"));
    let acquire = can.detached.then_some(("CLI: acquire", "acquire read --shared --lease 1s"));
    let rows = [
        ("CLI: run", "run key -- true"),
        ("CLI: run, 1,000 keys", &all),
        ("CLI: run, permit", "run pool --capacity 9 -- true"),
        ("CLI: show", "show key"),
    ];
    for (row, words) in rows.into_iter().chain(acquire).chain(reserve) {
        sheet.time(row, async || tenure(url, words).await).await;
    }
}
