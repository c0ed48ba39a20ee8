//! Identities: who may call, with which rights, and what proves it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use ring::digest::{SHA256, digest};

use crate::model::{Error, Key, Name, Result};

const NAME_BYTES_MAX: usize = 64;
const PREFIXES_MAX: usize = 64;

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// Reads.
    Viewer,
    /// Makes claims and changes stock.
    Client,
    /// Revokes, sets limits, changes members and takes backups.
    Admin,
}

impl Role {
    pub fn parse(text: &str) -> Result<Self> {
        [Self::Viewer, Self::Client, Self::Admin]
            .into_iter()
            .find(|role| role.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Error::invalid(format!("{text:?} is not viewer, client or admin")))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Viewer => "viewer",
            Self::Client => "client",
            Self::Admin => "admin",
        })
    }
}

/// A name, and its rights.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub name: String,
    pub role: Role,
    /// What its keys must start with. Empty for all keys.
    pub prefixes: Vec<Key>,
    /// The one tenant that its permits count against.
    pub tenant: Option<Name>,
}

impl Identity {
    /// Checks the parts. The name comes out in lower case.
    pub fn new(name: &str, role: Role, prefixes: &[String], tenant: Option<&str>) -> Result<Self> {
        let is_plain = |c: u8| c.is_ascii_alphanumeric() || b"_-".contains(&c);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(Error::invalid(format!(
                "an identity's name has 1 to {NAME_BYTES_MAX} letters, digits, _ and -"
            )));
        }
        if prefixes.len() > PREFIXES_MAX {
            return Err(Error::invalid(format!("an identity has at most {PREFIXES_MAX} prefixes")));
        }
        if role == Role::Admin && tenant.is_some() {
            return Err(Error::invalid(
                "an admin sets every tenant's quota, so it takes no tenant",
            ));
        }
        let prefix = |text: &String| Key::new(Name::new("prefix", text)?);
        Ok(Self {
            name: name.to_ascii_lowercase(),
            role,
            prefixes: prefixes.iter().map(prefix).collect::<Result<_>>()?,
            tenant: tenant.map(|tenant| Name::new("tenant", tenant)).transpose()?,
        })
    }

    /// One that may do anything.
    pub(super) fn unrestricted(name: String) -> Self {
        Self { name, role: Role::Admin, prefixes: Vec::new(), tenant: None }
    }
}

/// What proves an identity.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Credential {
    /// A secret's SHA-256. The time that a look-up takes can tell only of that, never of the secret.
    Secret([u8; 32]),
    /// A certificate's common name.
    Certificate(String),
}

impl Credential {
    pub fn hash(secret: &[u8]) -> [u8; 32] {
        digest(&SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }
}

/// What a node's file of identities says.
#[derive(Default)]
pub(crate) struct Identities {
    pub by_credential: HashMap<Credential, Arc<Identity>>,
    /// The common names of nodes' certificates that count no more.
    pub refused_nodes: BTreeSet<String>,
}
