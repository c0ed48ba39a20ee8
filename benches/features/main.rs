//! How long each feature takes through each interface, on each provider, small and large.
//!
//! `cargo bench --bench features -- [--scale N] [PROVIDER…]` prints a table. `scripts/bench`
//! installs the servers.

mod crowds;
mod interfaces;
mod sheet;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use tenure::Client;
use test_servers::{Cluster, Fleet, PATIENCE};

use self::sheet::Sheet;

const TENURE: &str = env!("CARGO_BIN_EXE_tenure");

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Provider {
    Cluster,
    Local,
    Redis,
    Etcd,
    Zookeeper,
}

#[derive(Parser)]
struct Options {
    /// [default: all]
    providers: Vec<Provider>,
    /// Divide the queues and listings by this, to check that the rows work
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    scale: u32,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { providers, scale, bench } = Options::parse();
    // `cargo test --all-targets` runs this too.
    if !bench {
        return Ok(());
    }
    let mut sheet = Sheet::default();
    for &provider in Provider::value_variants() {
        if providers.is_empty() || providers.contains(&provider) {
            sheet.begin(format!("{provider:?}"));
            measure(provider, scale as usize, &mut sheet).await?;
        }
    }
    println!("{sheet}");
    Ok(())
}

async fn measure(provider: Provider, scale: usize, sheet: &mut Sheet) -> Result<()> {
    let cluster = (provider == Provider::Cluster).then(|| Cluster::start(TENURE, 3));
    let (scheme, fleet) = match provider {
        Provider::Cluster => ("tenure", Fleet::default()),
        Provider::Local => ("local", Fleet::default()),
        Provider::Redis => ("redis", test_servers::redis::start(&[])),
        Provider::Etcd => ("etcd", test_servers::etcd::start(3)),
        Provider::Zookeeper => ("zookeeper", test_servers::zookeeper::start(3)),
    };
    let url = &cluster.as_deref().unwrap_or(&fleet).url_with(scheme);
    let client = &Client::builder(url).connect_timeout(PATIENCE).connect().await?;
    let shared_url = (provider != Provider::Local).then_some(url.as_str());

    interfaces::rust(client, sheet).await;
    interfaces::attribute(client, sheet).await;
    if let Some(cluster) = &cluster {
        interfaces::unary(&cluster[cluster.leader()].address, sheet).await?;
    }
    if let Some(url) = shared_url {
        interfaces::command_line(url, client.capabilities(), sheet).await;
    }
    let is_store = matches!(provider, Provider::Etcd | Provider::Zookeeper);
    let longest =
        if is_store { tenure::model::limits::STORE_CLAIMS_PER_LOCK_MAX - 1 } else { 100_000 };
    crowds::listing(client, shared_url, if is_store { 100_000 } else { 1_000_000 } / scale, sheet)
        .await;
    crowds::queue(client, "10 waiters", 10, sheet).await;
    crowds::queue(client, "the longest queue", longest / scale, sheet).await;
    Ok(())
}
