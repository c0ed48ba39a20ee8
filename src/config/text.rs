//! Reading settings' text: files, variables, and each kind of value.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use config::{FileFormat, Format, Value, ValueKind};

use crate::model::{Error, Result, limits, port_of};

/// Reads a duration with its unit, such as `500ms`, `1.5s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0) {
        return Err(Error::invalid(format!("{text} has no unit; write {text}s or {text}ms")));
    }
    limits::read_duration(text).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a duration; write it like 500ms, 30s or 5m"))
    })
}

/// Reads `bytes` in the format that `path` is named for.
pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<BTreeMap<String, Value>> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let format = match extension.to_str() {
        Some("toml") => FileFormat::Toml,
        Some("yaml" | "yml") => FileFormat::Yaml,
        _ => return Err(Error::invalid("its name must end in .toml, .yaml or .yml")),
    };
    let text = str::from_utf8(bytes)
        .map_err(|_| Error::invalid("it is not UTF-8 text; save it as UTF-8"))?;
    let table = format.parse(None, text).map_err(|error| {
        // TOML's errors quote the line, behind its number and a bar. It may hold a secret.
        let is_quote = |line: &str| {
            line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
        };
        let message = error.to_string();
        Error::invalid(message.lines().filter(|it| !is_quote(it)).collect::<Vec<_>>().join(": "))
    })?;
    Ok(table.into_iter().collect())
}

/// Gives `set` the variable `spelling`, unless that is unset or empty.
pub(super) fn variable(spelling: &str, set: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let Some(value) = std::env::var_os(spelling).filter(|value| !value.is_empty()) else {
        return Ok(());
    };
    let text = value.to_str().ok_or_else(|| Error::invalid("it is not UTF-8"));
    text.and_then(set).map_err(|error| error.context(spelling))
}

pub(super) fn unknown(name: &str, names: &[&str]) -> Error {
    Error::invalid(format!("unknown key {name:?}; the keys are {}", names.join(", ")))
}

pub(super) fn no_value() -> Error {
    Error::invalid("it has no value; give it one or leave it out")
}

pub(super) fn scalar_text(value: Value) -> Result<String> {
    match value.kind {
        ValueKind::Nil => Err(no_value()),
        ValueKind::Table(_) | ValueKind::Array(_) => {
            Err(Error::invalid("it takes one value, not a list or a table"))
        }
        scalar => Ok(scalar.to_string()),
    }
}

/// A table or a list of peers, as `--peers` would spell it.
pub(super) fn peers_text(value: Value) -> Result<String> {
    let entries: Result<Vec<_>> = match value.kind {
        ValueKind::Table(table) => table
            .into_iter()
            .map(|(id, address)| Ok(format!("{id}={}", scalar_text(address)?)))
            .collect(),
        ValueKind::Array(list) => list.into_iter().map(scalar_text).collect(),
        _ => return scalar_text(value),
    };
    Ok(entries?.join(","))
}

pub(super) fn parse_peers(text: &str) -> Result<BTreeMap<u64, String>> {
    let mut peers = BTreeMap::new();
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (id, address) = entry.split_once('=').ok_or_else(|| {
            Error::invalid(format!("{entry:?} has no id; write each peer as ID=HOST:PORT"))
        })?;
        let (id, address) = (parse_whole(id.trim())?, parse_address(address.trim())?);
        if peers.insert(id, address).is_some() {
            return Err(Error::invalid(format!("two peers have the id {id}")));
        }
    }
    if peers.is_empty() { Err(no_value()) } else { Ok(peers) }
}

pub(super) fn parse_whole(text: &str) -> Result<u64> {
    text.parse().map_err(|_| Error::invalid(format!("{text:?} is not a whole number")))
}

pub(super) fn parse_address(text: &str) -> Result<String> {
    port_of(text).map(|_| text.into())
}

pub(super) fn parse_log_format(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "json" => Ok(true),
        "text" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither text nor json"))),
    }
}

pub(super) fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither true nor false"))),
    }
}
