//! The file that says who may call a secured node.

use std::collections::BTreeSet;
use std::sync::Arc;

use config::{Value, ValueKind};

use super::text::{parse, scalar_text, unknown};
use crate::model::{Error, Result};
use crate::server::access::{Credential, Identities, Identity, Role};
use crate::wire::tls::Contents;

const KEYS: &[&str] = &["role", "prefixes", "tenant", "secret_sha256", "certificate"];

pub(crate) fn read_identities(file: &Contents) -> Result<Identities> {
    let read = || {
        let mut all = Identities::default();
        for (key, value) in entries(parse(&file.path, &file.bytes)?)? {
            match key.as_str() {
                "identities" => {
                    for (name, value) in table(value).map_err(|error| error.context(&key))? {
                        let in_context = |error: Error| error.context(format_args!("{name:?}"));
                        add(&mut all, &name, value).map_err(in_context)?;
                    }
                }
                "refused_nodes" => {
                    all.refused_nodes.extend(list(value).map_err(|error| error.context(&key))?);
                }
                _ => return Err(unknown(&key, &["identities", "refused_nodes"])),
            }
        }
        // More likely a file that was emptied by mistake than a wish to shut everybody out.
        if all.by_credential.is_empty() {
            return Err(Error::invalid("it names no identity"));
        }
        Ok(all)
    };
    read().map_err(|error| error.context(format_args!("identities file {:?}", file.path)))
}

fn add(all: &mut Identities, name: &str, value: Value) -> Result<()> {
    let (mut role, mut prefixes, mut tenant, mut credentials) = (None, vec![], None, vec![]);
    for (key, value) in table(value)? {
        if !KEYS.contains(&key.as_str()) {
            return Err(unknown(&key, KEYS));
        }
        let read = || {
            match key.as_str() {
                "role" => role = Some(Role::parse(&scalar_text(value)?)?),
                "tenant" => tenant = Some(scalar_text(value)?),
                "prefixes" => {
                    prefixes = list(value)?;
                    if prefixes.is_empty() {
                        return Err(Error::invalid("it is empty; leave it out to allow every key"));
                    }
                }
                "certificate" => {
                    credentials.extend(list(value)?.into_iter().map(Credential::Certificate));
                }
                _ => {
                    for text in list(value)? {
                        credentials.push(Credential::Secret(parse_hash(text.trim())?));
                    }
                }
            }
            Ok(())
        };
        read().map_err(|error| error.context(&key))?;
    }
    let role = role.ok_or_else(|| Error::invalid("it has no role"))?;
    let identity = Arc::new(Identity::new(name, role, &prefixes, tenant.as_deref())?);
    if credentials.is_empty() {
        return Err(Error::invalid("it has neither a secret_sha256 nor a certificate"));
    }
    for credential in credentials {
        let other = all.by_credential.insert(credential, identity.clone());
        if let Some(other) = other.filter(|other| *other != identity) {
            return Err(Error::invalid(format!("it shares a credential with {:?}", other.name)));
        }
    }
    Ok(())
}

fn parse_hash(text: &str) -> Result<[u8; 32]> {
    // Not quoted: it may be the secret itself.
    if text.len() != 64 || !text.bytes().all(|c| c.is_ascii_hexdigit()) {
        return Err(Error::invalid("it takes the secret's SHA-256, as 64 hexadecimal digits"));
    }
    let byte = |at| u8::from_str_radix(&text[2 * at..][..2], 16).expect("these are hex digits");
    let hash = std::array::from_fn(byte);
    if hash == Credential::hash(b"") {
        return Err(Error::invalid("it is the SHA-256 of an empty secret"));
    }
    Ok(hash)
}

fn table(value: Value) -> Result<Vec<(String, Value)>> {
    match value.kind {
        ValueKind::Table(table) => entries(table),
        _ => Err(Error::invalid("it takes a table")),
    }
}

/// In order, with the keys in lower case.
fn entries(table: impl IntoIterator<Item = (String, Value)>) -> Result<Vec<(String, Value)>> {
    let mut entries: Vec<_> =
        table.into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let mut seen = BTreeSet::new();
    match entries.iter().find(|(key, _)| !seen.insert(key.clone())) {
        Some((key, _)) => Err(Error::invalid(format!("{key:?} is set twice"))),
        None => Ok(entries),
    }
}

/// A list, or its one element.
fn list(value: Value) -> Result<Vec<String>> {
    match value.kind {
        ValueKind::Array(values) => values.into_iter().map(scalar_text).collect(),
        _ => Ok(vec![scalar_text(value)?]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<Identities> {
        read_identities(&Contents { path: std::path::Path::new(name).into(), bytes: text.into() })
    }

    #[test]
    fn an_identity_may_have_several_credentials_in_either_format() {
        // The SHA-256 of "abc".
        let hash = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";
        let toml = format!(
            "[identities.Ann]\r\nROLE = 'Client'\r\nprefixes = 'a:'\r\ntenant = 't'\r\n\
             certificate = ['x', 'y']\r\nsecret_sha256 = '{hash}'\r\n"
        );
        let yaml = format!(
            "identities:\n  ann:\n    role: client\n    prefixes: ['a:']\n    tenant: t\n    \
             certificate: [x, y]\n    secret_sha256: [{hash}]\n"
        );
        let ann = Identity::new("ann", Role::Client, &["a:".into()], Some("t")).unwrap();
        for all in [read("i.toml", &toml), read("i.yaml", &yaml)] {
            let all = all.unwrap().by_credential;
            assert_eq!(all.len(), 3);
            assert_eq!(*all[&Credential::Secret(Credential::hash(b"abc"))], ann);
            assert_eq!(*all[&Credential::Certificate("y".into())], ann);
        }
    }

    #[test]
    fn a_slip_never_widens_rights_and_never_shows_a_secret() {
        let ann = "[identities.ann]\ncertificate = 'x'\n";
        for (text, cause) in [
            (String::new(), "names no identity"),
            (ann.into(), "\"ann\": it has no role"),
            (format!("{ann}role = 'root'"), "role: \"root\" is not viewer"),
            (format!("{ann}role = 'client'\nprefix = 'a'"), "unknown key \"prefix\""),
            (format!("{ann}role = 'client'\nprefixes = []"), "prefixes: it is empty"),
            (format!("{ann}role = 'client'\nprefixes = ['']"), "the prefix is empty"),
            (format!("{ann}role = 'admin'\ntenant = 't'"), "takes no tenant"),
            (format!("{ann}role = 'viewer'\nRole = 'admin'"), "\"role\" is set twice"),
            (format!("{ann}secret_sha256 = 'hunter2'"), "64 hexadecimal digits"),
            (format!("{ann}secret_sha256 = hunter2"), "line 3"),
            ("[identities.ann]\nrole = 'admin'".into(), "neither a secret_sha256"),
            ("[identities.'a b']\nrole = 'admin'".into(), "letters, digits"),
            ("[ann]\nrole = 'admin'".into(), "unknown key \"ann\""),
            (
                format!("{ann}role = 'viewer'\n[identities.bo]\nrole = 'admin'\ncertificate = 'x'"),
                "shares a credential with \"ann\"",
            ),
        ] {
            let message = read("i.toml", &text).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
