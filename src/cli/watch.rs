//! `tenure watch`: a line for each change to a key, as it happens.

use std::time::SystemTime;

use futures_util::TryStreamExt;
use serde_json::json;
use tenure::Error;
use tenure::model::Change;

use super::context::Context;
use super::failure::Outcome;
use super::output::note;
use super::view::{counts, wants};

#[derive(clap::Args)]
pub struct Args {
    /// Only keys that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
}

pub async fn run(Args { prefix }: Args, context: &Context) -> Outcome {
    let mut changes = context.reader().await?.watch(&prefix).await?;
    // A script can wait for this line: nothing after it is missed.
    match prefix.as_str() {
        "" => note("watching every key"),
        prefix => note(format_args!("watching keys that start with {prefix:?}")),
    }
    while let Some(change) = changes.try_next().await? {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let json = json!({
            "time": time,
            "key": change.key,
            "kind": change.kind,
            "what": change.what,
            "claim": change.claim.as_ref().map(tenure::model::json::claim),
            "reservation": change.reservation,
            "level": change.level,
        });
        let Change { key, kind, what, .. } = &change;
        let line =
            format!("{time}  {kind:<9}  {:<10}  {key}  {}", what.to_string(), facts(&change));
        context.output.result(json, line.trim_end())?;
    }
    Err(Error::unavailable("the provider ended the watch").into())
}

fn facts(change: &Change) -> String {
    let claim = change.claim.iter().map(|claim| {
        let label = claim.label.as_ref().map(|label| format!("{label}@")).unwrap_or_default();
        format!("{}, token {}, {label}{}", wants(claim), claim.token, claim.origin)
    });
    let reservation = change.reservation.iter().map(|id| format!("reservation {id}"));
    claim.chain(reservation).chain(change.level.as_ref().map(counts)).collect::<Vec<_>>().join(", ")
}
