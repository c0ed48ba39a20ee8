//! `tenure issue`: further nodes, identities and certificates, from the folder that `init` wrote.

use std::path::{Path, PathBuf};

use serde_json::json;
use tenure::{Config, Error, Result};

use super::authority::Authority;
use super::files::{Created, append};
use super::folders::{CA, Cluster, IDENTITIES, Node, SETTINGS, peer_line};
use super::{CA_KEY, CLIENTS, FOLDER_DEFAULT, Life, NODES, Names, address};
use crate::cli::failure::Outcome;
use crate::cli::output::Output;
use crate::config::read_identities;
use crate::server::access::{Identity, Role};
use crate::wire::tls::Contents;

#[derive(clap::Subcommand)]
pub enum Issue {
    /// Write the folder of a node that is to join the cluster
    Node {
        /// Its id
        id: u64,
        /// Where peers and clients reach it
        #[arg(value_name = "HOST[:PORT]")]
        address: String,
        /// The folder to write [default: node-ID in --from]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        names: Names,
        #[command(flatten)]
        source: Source,
    },
    /// Add an identity, and write its client's folder
    Identity {
        /// What logs and errors call it
        name: String,
        /// What it may do
        #[arg(long, value_name = "viewer|client|admin")]
        role: String,
        /// What its keys must start with. Repeatable [default: any key]
        #[arg(long)]
        prefix: Vec<String>,
        /// The one tenant that its permits count against
        #[arg(long)]
        tenant: Option<String>,
        /// Give it a certificate in place of a secret
        #[arg(long)]
        certificate: bool,
        /// The folder to write [default: clients/NAME in --from]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        source: Source,
    },
    /// Write a node's or client's certificate anew, for the same key and names
    Renewal {
        /// The certificate as it is now, expired or not
        #[arg(value_name = "FILE")]
        certificate: PathBuf,
        /// The file to write [default: FILE.new]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(clap::Args)]
pub struct Source {
    /// The folder that `tenure init` wrote
    #[arg(long, value_name = "DIR", default_value = FOLDER_DEFAULT)]
    from: PathBuf,
    #[command(flatten)]
    life: Life,
}

impl Source {
    fn open(&self) -> Result<Cluster> {
        let from = &self.from;
        if matches!(from.join(CA_KEY).try_exists(), Ok(false)) {
            return Err(Error::invalid(format!(
                "{from:?} has no {CA_KEY}; pass --from with the folder that `tenure init` wrote"
            )));
        }
        Ok(Cluster {
            authority: Authority::open(&from.join(CA), &from.join(CA_KEY))?,
            peers: Config::from_file(from.join(NODES))?.peers,
            days: self.life.days,
        })
    }
}

pub fn issue(command: Issue, output: Output) -> Outcome {
    let mut created = Created::default();
    let (out, next) = match command {
        Issue::Node { id, address: given, out, names, source } => {
            let (cluster, address, names) = (source.open()?, address(&given)?, names.checked()?);
            let mut others = cluster.peers.iter().filter(|(other, _)| **other != id);
            let is_listed = others.any(|(_, other)| *other == address);
            let identities = Contents::read(&source.from.join(IDENTITIES))?;
            read_identities(&identities)?;
            let out = out.unwrap_or_else(|| source.from.join(format!("node-{id}")));
            let node = Node { id, address: &address, names: &names, is_founder: false };
            let identities = String::from_utf8_lossy(&identities.bytes);
            cluster.write_node(&mut created, &out, node, &identities)?;
            if !is_listed && !cluster.peers.contains_key(&id) {
                append(&source.from.join(NODES), &format!("\n{}", peer_line(id, &address)))?;
            }
            let next = format!(
                "Copy it to its host, run `tenure serve --config {SETTINGS}` in it there, and \
                 then, as an admin:\n\n  tenure member add {id} {address}"
            );
            (out, next)
        }
        Issue::Identity { name, role, prefix, tenant, certificate, out, source } => {
            let role = Role::parse(&role).map_err(|error| error.context("--role"))?;
            let identity = Identity::new(&name, role, &prefix, tenant.as_deref())?;
            let out = out.unwrap_or_else(|| source.from.join(CLIENTS).join(&identity.name));
            let (cluster, list) = (source.open()?, source.from.join(IDENTITIES));
            let before = Contents::read(&list)?;
            if read_identities(&before)?.by_credential.values().any(|it| it.name == identity.name) {
                let message = format!("{list:?} already has the identity {:?}", identity.name);
                return Err(Error::invalid(message).into());
            }
            let entry = cluster.write_client(&mut created, &out, &identity, certificate)?;
            let bytes = [&before.bytes, entry.as_bytes()].concat();
            read_identities(&Contents { bytes, ..before.clone() })?;
            append(&list, &entry)?;
            for copy in copies(&source.from, &before) {
                append(&copy, &entry)?;
            }
            let list = list.display();
            (out, format!("It works once {list} is copied to every node; none needs a restart."))
        }
        Issue::Renewal { certificate, out, source } => {
            let Cluster { authority, days, .. } = source.open()?;
            let out = out.unwrap_or_else(|| certificate.with_added_extension("new"));
            created.file(out.clone(), &authority.renew(&certificate, days)?)?;
            let expires = humantime::format_rfc3339_seconds(authority.expiry(days));
            let next = format!(
                "It expires at {expires}. Put it in the old one's place; nothing needs a restart."
            );
            (out, next)
        }
    };
    created.keep();
    let out = out.display().to_string();
    output.result(json!({ "path": out }), format!("Wrote {out}.\n{next}"))?;
    Ok(0)
}

/// The nodes' copies of `list` that are still in the folder `from`, and were not edited or linked.
fn copies(from: &Path, list: &Contents) -> Vec<PathBuf> {
    let folders = from.read_dir().into_iter().flatten().flatten();
    let files = folders.map(|folder| folder.path().join(IDENTITIES));
    files.filter(|file| Contents::read(file).is_ok_and(|copy| copy.bytes == list.bytes)).collect()
}
