//! Stock and its reservations.

use futures_util::StreamExt;
use futures_util::future::join_all;
use tenure::model::limits::QUANTITY_MAX;
use tenure::model::{Happened, ReservationState, Settled};
use tenure::{ErrorKind, Stock};

use crate::world::*;

crate::cases! {
    a_crowd_buys_exactly_what_there_is: stock,
    a_short_batch_changes_nothing_and_names_the_item: stock,
    a_late_confirm_is_refused_and_nothing_is_oversold: stock,
    a_reservation_is_settled_once: stock,
    an_extended_reservation_outlasts_its_first_deadline: stock,
    a_write_repeated_under_its_id_takes_effect_once: stock,
    a_write_whose_reply_is_lost_takes_effect_once: stock & wires,
    bad_quantities_and_unknown_items_change_nothing: stock,
    an_item_is_set_and_removed: stock,
}

async fn level(stock: &Stock, key: &str) -> (u64, u64) {
    let level = stock.get(key).await.unwrap();
    (level.available, level.reserved)
}

async fn stocked(world: &World, quantity: u64) -> Stock {
    let stock = world.client().await.stock();
    stock.add([("sku", quantity)]).await.unwrap();
    stock
}

async fn a_crowd_buys_exactly_what_there_is(world: World) {
    let stock = stocked(&world, 50).await;
    let buy = async |_| stock.confirm(stock.reserve([("sku", 1)]).await?.id).await;
    let outcomes = join_all((0..200).map(buy)).await;
    assert_eq!(outcomes.iter().flatten().count(), 50);
    assert!(
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .all(|error| error.kind() == ErrorKind::OutOfStock)
    );
    assert_eq!(level(&stock, "sku").await, (0, 0));
}

async fn a_short_batch_changes_nothing_and_names_the_item(world: World) {
    let stock = stocked(&world, 2).await;
    stock.add([("plenty", 9)]).await.unwrap();
    let cart = [("plenty", 1), ("sku", 2), ("sku", 1)];
    for error in [stock.reserve(cart).await.unwrap_err(), stock.subtract(cart).await.unwrap_err()] {
        let shortage = error.shortage().unwrap();
        assert_eq!(
            (shortage.level.key.as_str(), shortage.wanted, shortage.level.available),
            ("sku", 3, 2)
        );
    }
    assert_eq!((level(&stock, "plenty").await, level(&stock, "sku").await), ((9, 0), (2, 0)));
}

async fn a_late_confirm_is_refused_and_nothing_is_oversold(world: World) {
    let stock = stocked(&world, 1).await;
    let changes = world.client().await.watch("sku").await.unwrap().map(Result::unwrap);
    stock.reserve([("sku", 1)]).id("slow").expires_in(BRIEF).await.unwrap();
    let expiry = changes
        .filter(|change| std::future::ready(change.what == Happened::Expired))
        .next()
        .await
        .unwrap();
    assert_eq!(expiry.reservation.as_deref(), Some("slow"));
    stock.reserve([("sku", 1)]).id("quick").await.unwrap();
    stock.confirm("quick").await.unwrap();
    assert_eq!(refusal(stock.confirm("slow").await), ErrorKind::Expired);
    assert_eq!(stock.reservation("slow").await.unwrap().state, ReservationState::Expired);
    assert_eq!(level(&stock, "sku").await, (0, 0));
}

async fn a_reservation_is_settled_once(world: World) {
    let (stock, elsewhere) = (stocked(&world, 5).await, world.client().await.stock());
    for id in ["paid", "dropped", "open"] {
        stock.reserve([("sku", 1)]).id(id).await.unwrap();
    }
    assert_eq!(elsewhere.confirm("paid").await.unwrap(), Settled::Now);
    assert_eq!(stock.confirm("paid").await.unwrap(), Settled::Already);
    assert_eq!(refusal(stock.cancel("paid").await), ErrorKind::AlreadyConfirmed);
    assert_eq!(stock.cancel("dropped").await.unwrap(), Settled::Now);
    assert_eq!(stock.cancel("dropped").await.unwrap(), Settled::Already);
    assert_eq!(refusal(stock.confirm_all(["open", "dropped"]).await), ErrorKind::Cancelled);
    assert_eq!(refusal(stock.confirm("never made").await), ErrorKind::NotFound);
    assert_eq!(level(&stock, "sku").await, (3, 1));
}

async fn an_extended_reservation_outlasts_its_first_deadline(world: World) {
    let stock = stocked(&world, 2).await;
    for id in ["extended", "witness"] {
        stock.reserve([("sku", 1)]).id(id).expires_in(world.ttl).await.unwrap();
    }
    stock.extend("extended", 10 * MINUTE).await.unwrap();
    eventually("the witness expires", async || level(&stock, "sku").await == (1, 1)).await;
    assert_eq!(refusal(stock.extend("witness", MINUTE).await), ErrorKind::Expired);
    assert_eq!(stock.confirm("extended").await.unwrap(), Settled::Now);
}

async fn a_write_repeated_under_its_id_takes_effect_once(world: World) {
    let (stock, elsewhere) = (stocked(&world, 5).await, world.client().await.stock());
    for stock in [&stock, &elsewhere] {
        stock.add([("sku", 10)]).id("delivery").await.unwrap();
        stock.reserve([("sku", 2)]).id("order").await.unwrap();
    }
    assert_eq!(refusal(stock.add([("sku", 11)]).id("delivery").await), ErrorKind::Invalid);
    assert_eq!(refusal(stock.reserve([("sku", 3)]).id("order").await), ErrorKind::Invalid);
    assert_eq!(level(&stock, "sku").await, (13, 2));
}

async fn a_write_whose_reply_is_lost_takes_effect_once(world: World) {
    let (stock, (ann, wires)) = (stocked(&world, 5).await, world.wired(30 * SECOND).await);
    wires.all(test_servers::Proxy::hold_replies);
    let subtract = tokio::spawn(ann.stock().subtract([("sku", 2)]).into_future());
    wires.pass_held_until(async || level(&stock, "sku").await == (3, 0)).await;
    wires.all(test_servers::Proxy::reset);
    wires.all(test_servers::Proxy::heal);
    assert_eq!(granted(subtract).await[0].available, 3);
    assert_eq!(level(&stock, "sku").await, (3, 0));
}

async fn bad_quantities_and_unknown_items_change_nothing(world: World) {
    let stock = stocked(&world, 5).await;
    for quantity in [0, -1, i64::MAX, QUANTITY_MAX as i64] {
        assert_eq!(
            refusal(stock.add([("new", 1), ("sku", quantity)]).await),
            ErrorKind::Invalid,
            "{quantity}"
        );
    }
    assert_eq!(refusal(stock.reserve([("sku", 0)]).await), ErrorKind::Invalid);
    assert_eq!(refusal(stock.subtract([("sku", 1), ("unknown", 1)]).await), ErrorKind::NotFound);
    assert_eq!(refusal(stock.get("new").await), ErrorKind::NotFound);
    assert_eq!(level(&stock, "sku").await, (5, 0));
}

async fn an_item_is_set_and_removed(world: World) {
    let stock = stocked(&world, 5).await;
    stock.reserve([("sku", 1)]).id("order").await.unwrap();
    stock.set([("sku", 0)]).await.unwrap();
    assert_eq!(refusal(stock.remove(["sku"]).await), ErrorKind::Invalid);
    stock.cancel("order").await.unwrap();
    assert_eq!(level(&stock, "sku").await, (1, 0));
    stock.remove(["sku"]).await.unwrap();
    assert_eq!(refusal(stock.get("sku").await), ErrorKind::NotFound);
}
