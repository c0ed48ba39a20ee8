//! `tenure list`: the keys in use, printed page by page so that a million take no more memory.

use futures_util::TryStreamExt;
use tenure::client::Listing;
use tenure::model::limits::PAGE_KEYS_MAX;

use super::context::Context;
use super::failure::Outcome;
use super::output::{note, print, progress};
use super::parse::Stale;
use super::view::keys_table;

#[derive(clap::Args)]
pub struct Args {
    /// Only keys that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
    #[command(flatten)]
    stale: Stale,
}

pub async fn run(args: Args, context: &Context) -> Outcome {
    let client = context.reader().await?;
    let listing = args.stale.apply(client.list(&args.prefix), Listing::stale);
    let mut pages = listing.try_chunks(PAGE_KEYS_MAX);
    let bar = progress("keys listed:", None);
    let mut listed = 0;
    while let Some(keys) = pages.try_next().await.map_err(|partial| partial.1)? {
        let mut text = String::new();
        if context.output.json {
            for (index, info) in (listed..).zip(&keys) {
                text += if index == 0 { "[" } else { ",\n" };
                text += &tenure::model::json::key(info).to_string();
            }
        } else {
            text = keys_table(&keys) + "\n";
        }
        bar.suspend(|| print(text))?;
        listed += keys.len() as u64;
        bar.set_position(listed);
    }
    drop(bar);
    match (context.output.json, listed) {
        (true, 0) => print("[]\n")?,
        (true, _) => print("]\n")?,
        (false, 0) if args.prefix.is_empty() => note("no key is in use"),
        (false, 0) => note(format_args!("no key in use starts with {:?}", args.prefix)),
        (false, _) => {}
    }
    Ok(0)
}
