//! Workers on Tenure's public client with its default settings, and on its unary calls.

use anyhow::{Context, Result};
use async_trait::async_trait;
use tenure::model::limits::QUANTITY_MAX;
use tenure::model::{Key, Reservation};
use tenure::wire::pb::tenure_client::TenureClient;
use tenure::wire::pb::{AcquireRequest, ReleaseRequest};
use tenure::{Client, Guard, Permit, Stock};
use tonic::transport::Channel;

use super::{DIALS_AT_ONCE, Lock, Plan, Recipe, channel, in_bulk};

const NOT_HELD: &str = "a release came before its acquire";
const AMPLE_CAPACITY: u32 = 100_000;

/// `count` clients, each with its own session and connection.
pub async fn clients(url: &str, count: usize) -> Result<Vec<Client>> {
    in_bulk(count, DIALS_AT_ONCE, async |_| Ok(Client::connect(url).await?)).await
}

/// Ends the sessions together. Dropping them would wait for one after another.
pub async fn close(clients: &[Client]) {
    futures_util::future::join_all(clients.iter().map(Client::close)).await;
}

pub(super) async fn crew(
    plan: &Plan,
    url: impl Fn(&[String]) -> String,
    recipe: Recipe,
) -> Result<(Vec<Box<dyn Lock>>, Vec<Client>)> {
    // An adapter gets the one server that the recipe it is compared with talks to.
    let known = if recipe == Recipe::Adapter { &plan.addresses[..1] } else { &plan.addresses };
    let url = url(known);
    let clients = plan.connect(async || Ok(Client::connect(&url).await?)).await?;
    let hot = Key::new(&plan.space)?;
    let locks = match recipe {
        Recipe::Permit => {
            plan.locks(&clients, |_, client| Permits { client, key: hot.clone(), held: None })
        }
        Recipe::Stock => {
            clients[0].stock().set([(&hot, QUANTITY_MAX)]).await?;
            plan.locks(&clients, |_, client| Buyer {
                stock: client.stock(),
                key: hot.clone(),
                held: None,
            })
        }
        _ => plan.locks(&clients, |worker, client| Locker {
            client,
            key: plan.key(worker),
            held: None,
        }),
    };
    Ok((locks, clients))
}

pub(super) async fn unary(plan: &Plan) -> Result<Vec<Box<dyn Lock>>> {
    let channels = plan.connect(async || channel(&plan.addresses[0]).await).await?;
    Ok(plan.locks(&channels, |worker, channel| Unary {
        client: TenureClient::new(channel),
        key: plan.key(worker),
        handle: None,
    }))
}

struct Locker {
    client: Client,
    key: String,
    held: Option<Guard>,
}

#[async_trait(?Send)]
impl Lock for Locker {
    async fn acquire(&mut self) -> Result<Option<u64>> {
        let guard = self.client.lock(&self.key).wait_forever().await?;
        Ok(Some(self.held.insert(guard).token()))
    }

    async fn release(&mut self) -> Result<()> {
        Ok(self.held.take().context(NOT_HELD)?.release().await?)
    }
}

struct Permits {
    client: Client,
    key: Key,
    held: Option<Permit>,
}

#[async_trait(?Send)]
impl Lock for Permits {
    async fn acquire(&mut self) -> Result<Option<u64>> {
        let permit = self.client.semaphore(&self.key, AMPLE_CAPACITY).wait_forever().await?;
        Ok(self.held.insert(permit).token())
    }

    async fn release(&mut self) -> Result<()> {
        Ok(self.held.take().context(NOT_HELD)?.release().await?)
    }
}

struct Buyer {
    stock: Stock,
    key: Key,
    held: Option<Reservation>,
}

#[async_trait(?Send)]
impl Lock for Buyer {
    async fn acquire(&mut self) -> Result<Option<u64>> {
        self.held = Some(self.stock.reserve([(&self.key, 1)]).await?);
        Ok(None)
    }

    async fn release(&mut self) -> Result<()> {
        self.stock.confirm(self.held.take().context(NOT_HELD)?.id).await?;
        Ok(())
    }
}

struct Unary {
    client: TenureClient<Channel>,
    key: String,
    handle: Option<String>,
}

#[async_trait(?Send)]
impl Lock for Unary {
    async fn acquire(&mut self) -> Result<Option<u64>> {
        let keys = vec![self.key.clone()];
        let request = AcquireRequest { keys, lease_ms: Some(30_000), ..Default::default() };
        let granted = self.client.acquire(request).await?.into_inner();
        self.handle = Some(granted.handle);
        Ok(Some(granted.token))
    }

    async fn release(&mut self) -> Result<()> {
        let handle = self.handle.take().context(NOT_HELD)?;
        self.client.release(ReleaseRequest { handle, ..Default::default() }).await?;
        Ok(())
    }
}
