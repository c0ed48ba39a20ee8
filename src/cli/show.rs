//! `tenure show`: one key's holders and queue, in each kind that it is in use as.

use serde_json::Value;
use tenure::client::Inspect;
use tenure::model::Key;

use super::context::Context;
use super::failure::Outcome;
use super::parse::Stale;
use super::view::keys_table;

#[derive(clap::Args)]
pub struct Args {
    /// A lock, semaphore or stock item
    key: Key,
    #[command(flatten)]
    stale: Stale,
}

pub async fn run(Args { key, stale }: Args, context: &Context) -> Outcome {
    let kinds = stale.apply(context.reader().await?.show(&key), Inspect::stale).await?;
    let text = if kinds.is_empty() { format!("{key:?} is not in use") } else { keys_table(&kinds) };
    context.output.result(kinds.iter().map(tenure::model::json::key).collect::<Value>(), text)?;
    Ok(0)
}
