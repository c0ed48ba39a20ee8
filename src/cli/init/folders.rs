//! The folder of one node, and that of one client. Each is complete, and works wherever it is copied.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;
use std::path::Path;

use serde_json::json;
use tenure::model::random_bytes;

use super::authority::{Authority, Subject};
use super::files::Created;
use crate::cli::failure::Outcome;
use crate::model::port_of;
use crate::server::access::{Credential, Identity};
use crate::wire::tls::host_of;

pub const CA: &str = "ca.crt";
pub const IDENTITIES: &str = "identities.toml";
pub const SETTINGS: &str = "tenure.toml";

/// What every folder of a cluster is made from.
pub struct Cluster {
    pub authority: Authority,
    /// The nodes' addresses, by id.
    pub peers: BTreeMap<u64, String>,
    /// The life of new certificates.
    pub days: u32,
}

/// One node, as its folder is to describe it.
pub struct Node<'a> {
    pub id: u64,
    pub address: &'a str,
    /// Further names for its certificate.
    pub names: &'a [String],
    pub is_founder: bool,
}

impl Cluster {
    pub fn peers_table(&self) -> String {
        let lines = self.peers.iter().map(|(id, address)| peer_line(*id, address));
        format!("[peers]\n{}", lines.collect::<String>())
    }

    pub fn write_node(
        &self,
        created: &mut Created,
        folder: &Path,
        Node { id, address, names, is_founder }: Node<'_>,
        identities: &str,
    ) -> Outcome<()> {
        let (host, port) = (host_of(address), port_of(address)?);
        let mut hosts = names.to_vec();
        // For health checks, tunnels and forwarded ports.
        hosts.extend([host, "localhost", "127.0.0.1", "::1"].map(String::from));
        hosts.sort_unstable();
        hosts.dedup();
        let issued =
            self.authority.issue(&Subject::new(&format!("node-{id}"), hosts), self.days)?;
        // Behind NAT, or in a container, a node's address is not one that it could listen on.
        let listen = match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => address.into(),
            Err(_) if host == "localhost" => address.into(),
            Ok(IpAddr::V6(_)) => format!("[::]:{port}"),
            _ => format!("0.0.0.0:{port}"),
        };
        let membership = match is_founder {
            true => self.peers_table(),
            false => format!("advertise = \"{address}\"\njoin = true\n"),
        };
        let settings = format!(
            r#"# Node {id}. Relative paths start at this file's folder.
id = {id}
listen = "{listen}"
dir = "data"

tls_ca = "{CA}"
tls_cert = "node.crt"
tls_key = "node.key"
identities = "{IDENTITIES}"

# With this file, other commands call the node as an admin.
url = "tenures://{address}"

{membership}"#
        );
        created.folder(folder)?;
        created.file(folder.join(SETTINGS), &settings)?;
        created.file(folder.join(CA), &self.authority.bundle)?;
        created.file(folder.join("node.crt"), &issued.certificate)?;
        created.file(folder.join("node.key"), &issued.key)?;
        created.file(folder.join(IDENTITIES), identities)
    }

    /// Gives `identity` a new credential, and returns its entry for the file of identities.
    pub fn write_client(
        &self,
        created: &mut Created,
        folder: &Path,
        identity: &Identity,
        by_certificate: bool,
    ) -> Outcome<String> {
        created.folder(folder)?;
        created.file(folder.join(CA), &self.authority.bundle)?;
        let Identity { name, role, prefixes, tenant } = identity;
        let (proof, credential) = if by_certificate {
            let subject = Subject::new(name, Vec::new());
            let issued = self.authority.issue(&subject, self.days)?;
            created.file(folder.join("client.crt"), &issued.certificate)?;
            created.file(folder.join("client.key"), &issued.key)?;
            let credential = format!("certificate = \"{}\"", subject.common_name);
            ("tls_cert = \"client.crt\"\ntls_key = \"client.key\"", credential)
        } else {
            // Its start lets a scanner recognise a leaked one.
            let secret = format!("tenure_{}", hex(&[random_bytes(), random_bytes()].concat()));
            created.file(folder.join("secret"), &format!("{secret}\n"))?;
            let hash = hex(&Credential::hash(secret.as_bytes()));
            ("secret_file = \"secret\"", format!("secret_sha256 = \"{hash}\""))
        };
        let addresses = self.peers.values().cloned().collect::<Vec<_>>().join(",");
        let settings = format!(
            "# The identity \"{name}\". Relative paths start at this file's folder.\n\
             url = \"tenures://{addresses}\"\ntls_ca = \"{CA}\"\n{proof}\n"
        );
        created.file(folder.join(SETTINGS), &settings)?;

        // JSON quotes text as TOML does. Writing to a string cannot fail.
        let mut entry = format!("\n[identities.{name}]\nrole = \"{role}\"\n");
        if !prefixes.is_empty() {
            let _ = writeln!(entry, "prefixes = {}", json!(prefixes));
        }
        if let Some(tenant) = tenant {
            let _ = writeln!(entry, "tenant = {}", json!(tenant));
        }
        // Last, so that an entry that is cut short lets nobody in.
        Ok(format!("{entry}{credential}\n"))
    }
}

pub fn peer_line(id: u64, address: &str) -> String {
    format!("{id} = \"{address}\"\n")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
