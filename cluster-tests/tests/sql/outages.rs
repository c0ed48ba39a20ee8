//! A gate that is down or overloaded.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tenure::model::{Answer, Change, Freshness, Origin, Query, Request, Status, StockWrite};
use tenure::provider::{self, Capabilities, Environment, Order, Provider, Session};
use tenure::sql::Error;
use tenure::{Client, ClientBuilder};
use test_servers::{Cluster, free_address};
use tokio::sync::mpsc;

use crate::assert_fails;
use crate::world::{Engine, TENURE, World, at_gate, buy, patient, rush, table, until};

crate::cases! {
    the_table_sells_while_the_gate_is_down_and_the_gate_catches_up,
    only_so_many_go_to_the_table_at_once,
    a_gate_with_no_room_for_reservations_still_turns_losers_away,
}

async fn the_table_sells_while_the_gate_is_down_and_the_gate_catches_up<DB: Engine>(
    world: World<DB>,
) {
    world.fill(&[("a", 30), ("b", 5)]).await;
    let cluster = Cluster::start(TENURE, 1);
    let client = Client::connect(cluster.url()).await.unwrap();
    let builder = || patient(&client, &world.pool, table(world.number)).auto_adjust_rate(0);
    let onlooker = builder().open().await.unwrap();
    assert_eq!(onlooker.available_all(["a", "b"]).await.unwrap(), [30, 5]);
    let stock = builder().gate_timeout(Duration::from_secs(1)).open().await.unwrap();
    let mut straddling = stock.begin().await.unwrap();
    straddling.reserve([("b", 2)]).await.unwrap();

    cluster[0].pause();
    assert_eq!(rush(&stock, "a", 100).await, 30);
    assert!(stock.is_gate_down());
    straddling.commit().await.unwrap();
    let mut tx = stock.begin().await.unwrap();
    tx.add([("a", 4)]).await.unwrap();
    tx.subtract([("b", 1)]).await.unwrap();
    tx.commit().await.unwrap();
    world.assert_both(&stock, "a", [4, 0]).await;
    assert_fails!(stock.available("z").await, Error::UnknownItem { .. });

    cluster[0].resume();
    until([4, 0], async || at_gate(&onlooker, "a").await).await;
    until([2, 2], async || at_gate(&onlooker, "b").await).await;
    until(true, async || stock.admit([("a", 1)]).await.is_ok_and(|it| it.is_gated())).await;
}

async fn only_so_many_go_to_the_table_at_once<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 30)]).await;
    let nobody = format!("tenure://{}", free_address());
    let client = Client::builder(nobody).lazy(true).connect().await.unwrap();
    let builder = patient(&client, &world.pool, table(world.number)).direct_max(2);
    let short = Duration::from_millis(100);
    let stock = builder.gate_timeout(short).wait(short).open().await.unwrap();

    let admit = || stock.admit([("a", 1)]);
    let (first, second) = (admit().await.unwrap(), admit().await.unwrap());
    assert!(!first.is_gated());
    let mut tx = stock.begin().await.unwrap();
    tx.subtract(first).await.unwrap();
    assert_fails!(admit().await, Error::TimedOut(why) if why.contains("a turn at the table"));
    tx.commit().await.unwrap();
    buy(&stock, "a", 1).await.unwrap();
    drop(second);
    assert_eq!(world.row("a").await, [28, 0]);
}

async fn a_gate_with_no_room_for_reservations_still_turns_losers_away<DB: Engine>(
    world: World<DB>,
) {
    world.fill(&[("a", 20)]).await;
    let local = provider::from_url("local://", &Environment::default()).unwrap();
    let client = ClientBuilder::with_provider(Arc::new(Full(local))).connect().await.unwrap();
    let builder = patient(&client, &world.pool, table(world.number)).direct_max(4);
    let stock = builder.auto_adjust_rate(0).open().await.unwrap();
    assert!(!stock.admit([("a", 1)]).await.unwrap().is_gated());

    assert_eq!(rush(&stock, "a", 1000).await, 20);
    // Some try in vain between the last commit and the gate's hearing of it, and none after that.
    let updates = world.updates();
    assert!((20..500).contains(&updates), "{updates} updates");
    world.assert_both(&stock, "a", [0, 0]).await;
    assert_eq!((rush(&stock, "a", 1000).await, world.updates()), (0, updates));
    assert!(!stock.is_gate_down());
}

/// A provider that remembers as many reservations as it can.
struct Full(Arc<dyn Provider>);

#[async_trait]
impl Provider for Full {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn open(&self, ttl: Duration, origin: Arc<Origin>) -> tenure::Result<Session> {
        let Session { ttl, orders: onward, events } = self.0.open(ttl, origin).await?;
        let (orders, mut ordered) = mpsc::unbounded_channel::<Vec<Order>>();
        tokio::spawn(async move {
            while let Some(mut orders) = ordered.recv().await {
                for order in &mut orders {
                    if let Order::Request(_, request) = order
                        && let Request::Stock(write) = request
                        && let StockWrite::Reserve { .. } = **write
                    {
                        *request = Request::Shed;
                    }
                }
                _ = onward.send(orders);
            }
        });
        Ok(Session { ttl, orders, events })
    }

    async fn query(&self, query: Query, freshness: Freshness) -> tenure::Result<Answer> {
        self.0.query(query, freshness).await
    }

    async fn watch(
        &self,
        prefix: String,
    ) -> tenure::Result<BoxStream<'static, tenure::Result<Change>>> {
        self.0.watch(prefix).await
    }

    async fn status(&self) -> tenure::Result<Status> {
        self.0.status().await
    }
}
