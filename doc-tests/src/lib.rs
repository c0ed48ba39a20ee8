//! The manual's Rust examples, which must compile, and the application that they take for granted.
//!
//! Each is the body of an async function, such as `rust_2` for the second in `docs/rust.md`. In it, `…`
//! is `todo!()`. None is run. One that needs another variable gets it in `variables.rs`.

#![cfg(test)]
// Examples are fragments.
#![allow(unused, unnameable_test_items, redundant_semicolons, clippy::all)]

use std::fs::File;
use std::time::Duration;

use tenure::guarded::{Event, Guarded};
use tenure::sql::{SqlStock, Table, sqlx};
use tenure::testing::Sandbox;
use tenure::*;

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn given<T>() -> T {
    unreachable!("examples are not run")
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Default)]
struct User {
    id: u64,
}

#[derive(Default)]
struct Order {
    id: u64,
    user: User,
}

struct Line {
    sku: String,
}

struct Cart {
    lines: Vec<Line>,
}

struct Receipt;

struct Page;

impl Page {
    fn try_later(order: Option<u64>) -> Self {
        Self
    }
}

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error("busy")]
    Busy,
    #[error(transparent)]
    Lock(#[from] Error),
}

async fn ship<A, B>(order: A, with: B) -> Result<Receipt, ShopError> {
    given()
}

async fn save<A, B>(what: A, token: B) -> Result<Receipt, ShopError> {
    given()
}

async fn cancel_order(id: u64) -> Result<(), ShopError> {
    given()
}

async fn export() {}

async fn work(client: Client) {}

fn write_report(token: Token) {}

fn ship_to_log(event: &Event) {}
