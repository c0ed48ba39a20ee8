//! `tenure init`: all that a secured cluster needs, in one folder for each node and each client.

mod authority;
mod files;
mod folders;
mod issue;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use serde_json::json;
use tenure::model::limits::{MEMBERS_MAX, check_count};
use tenure::{Error, Result};
use tokio_rustls::rustls::pki_types::DnsName;

use self::authority::{AUTHORITY_DAYS, Authority};
use self::files::Created;
use self::folders::{CA, Cluster, IDENTITIES, Node, SETTINGS};
pub use self::issue::{Issue, issue};
use super::failure::Outcome;
use super::output::{Output, table};
use crate::model::{check_reachable, port_of};
use crate::provider::cluster::DEFAULT_PORT;
use crate::server::access::{Identity, Role};
use crate::wire::tls::host_of;

const FOLDER_DEFAULT: &str = "tenure-cluster";
const CA_KEY: &str = "ca.key";
/// The nodes that new clients are told of.
const NODES: &str = "cluster.toml";
const CLIENTS: &str = "clients";

#[derive(clap::Args)]
pub struct Args {
    /// Where peers and clients reach each node. Their ids are 1, 2, ... in this order
    #[arg(required = true, value_name = "HOST[:PORT]")]
    hosts: Vec<String>,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR", default_value = FOLDER_DEFAULT)]
    out: PathBuf,
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    life: Life,
}

#[derive(clap::Args)]
pub struct Names {
    /// A further name or address that clients may use, such as a load balancer's. Repeatable
    #[arg(long, value_name = "NAME")]
    san: Vec<String>,
}

impl Names {
    fn checked(&self) -> Result<Vec<String>> {
        let check = |name: &String| {
            check_host(name.strip_prefix("*.").unwrap_or(name))?;
            Ok(name.to_ascii_lowercase())
        };
        self.san.iter().map(check).collect()
    }
}

#[derive(clap::Args)]
pub struct Life {
    /// How many days a certificate lasts
    #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=i64::from(AUTHORITY_DAYS)))]
    days: u32,
}

fn check_host(host: &str) -> Result<()> {
    if host.parse::<IpAddr>().is_ok() || DnsName::try_from(host).is_ok() {
        return Ok(());
    }
    Err(Error::invalid(format!("{host:?} is neither a host name nor an IP address")))
}

/// `HOST[:PORT]`, with its port.
fn address(text: &str) -> Result<String> {
    let text = text.trim().to_ascii_lowercase();
    let address = match text.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        Ok(ip) => format!("[{ip}]:{DEFAULT_PORT}"),
        Err(_) if text.contains(':') => text,
        Err(_) => format!("{text}:{DEFAULT_PORT}"),
    };
    port_of(&address)?;
    check_host(host_of(&address))?;
    check_reachable(&address).map(|()| address)
}

pub fn run(Args { hosts, out, names, life }: Args, output: Output) -> Outcome {
    let hosts: Vec<_> = hosts.iter().flat_map(|hosts| hosts.split(',')).collect();
    check_count("hosts", hosts.len(), 1..=MEMBERS_MAX)?;
    let mut peers = BTreeMap::new();
    for (id, host) in (1..).zip(hosts) {
        let address = address(host)?;
        if peers.values().any(|other| *other == address) {
            let message = format!("{address} is named twice; give each node its own host or port");
            return Err(Error::invalid(message).into());
        }
        peers.insert(id, address);
    }
    let (names, (authority, key)) = (names.checked()?, Authority::new()?);
    let cluster = Cluster { authority, peers, days: life.days };

    let mut created = Created::default();
    created.folder(&out)?;
    created.file(out.join(CA), &cluster.authority.bundle)?;
    created.file(out.join(CA_KEY), &key)?;
    let nodes = format!("# The nodes that new clients are told of.\n{}", cluster.peers_table());
    created.file(out.join(NODES), &nodes)?;
    created.folder(&out.join(CLIENTS))?;
    let mut identities = String::from(
        "# Who may call. Keep it the same on every node; each follows changes to it.\n",
    );
    let mut clients = BTreeMap::new();
    for role in [Role::Admin, Role::Client, Role::Viewer] {
        let identity = Identity::new(&role.to_string(), role, &[], None)?;
        let folder = out.join(CLIENTS).join(&identity.name);
        identities += &cluster.write_client(&mut created, &folder, &identity, false)?;
        clients.insert(identity.name, folder.display().to_string());
    }
    created.file(out.join(IDENTITIES), &identities)?;
    let mut nodes = Vec::new();
    for (&id, address) in &cluster.peers {
        let folder = out.join(format!("node-{id}"));
        let node = Node { id, address, names: &names, is_founder: true };
        cluster.write_node(&mut created, &folder, node, &identities)?;
        nodes.push((id, address, folder.display().to_string()));
    }
    created.keep();

    let expires =
        humantime::format_rfc3339_seconds(cluster.authority.expiry(life.days)).to_string();
    let rows =
        nodes.iter().map(|(id, address, to)| [id.to_string(), address.to_string(), to.clone()]);
    let text = format!(
        "{}

Copy each node's folder to its host, and start it there:

  tenure serve --config node-1/{SETTINGS}

Then, from here:

  export TENURE_CONFIG={}/{SETTINGS}   # or {CLIENTS}/client, {CLIENTS}/viewer
  tenure status

Keep {} off the nodes: `tenure issue` needs it, and whoever has it can join the cluster.
The nodes' certificates expire at {expires}.",
        table(["NODE", "ADDRESS", "FOLDER"], rows),
        clients["admin"],
        out.join(CA_KEY).display(),
    );
    let nodes: Vec<_> = nodes
        .iter()
        .map(|(id, address, folder)| json!({ "id": id, "address": address, "folder": folder }))
        .collect();
    output.result(json!({ "nodes": nodes, "clients": clients, "expires": expires }), text)?;
    Ok(0)
}
