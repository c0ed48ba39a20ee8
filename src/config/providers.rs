//! Named providers, and the registry that is built of them.

use std::collections::BTreeMap;

use config::{Value, ValueKind};

use super::Config;
use super::text::{parse_whole, variable};
use crate::client::{Client, ClientBuilder, Fallback};
use crate::guarded::Registry;
use crate::model::limits::WAIT_DEFAULT;
use crate::model::{Error, Result};

/// The settings that a named provider takes. It inherits those from `ttl` to `fallback`.
const NAMES: &[&str] = &[
    "url",
    "enabled",
    "ttl",
    "prefix",
    "connect_timeout",
    "fallback",
    "secret",
    "secret_file",
    "tls_ca",
    "tls_cert",
    "tls_key",
];
/// The name of the provider that the top-level `url` gives.
const DEFAULT: &str = "default";
const VARIABLE_START: &str = "TENURE_PROVIDERS__";

impl Config {
    /// A registry of the named providers, and of the top-level `url` under the name `default`.
    ///
    /// Its clients connect on first use, or at [`Registry::connect`].
    pub fn registry(&self) -> Result<Registry> {
        self.registry_with(|client| client)
    }

    /// As [`registry`](Self::registry), with each client passed through `amend`: to give it a meter,
    /// for one.
    pub fn registry_with(
        &self,
        amend: impl Fn(ClientBuilder) -> ClientBuilder,
    ) -> Result<Registry> {
        let mut registry = Registry::builder()
            .enabled(self.enabled != Some(false))
            .wait(self.wait.unwrap_or(WAIT_DEFAULT))
            .lease(self.lease);
        let has_default = self.url.is_some() || self.providers.is_empty();
        let default = has_default.then(|| Self { url: Some(self.url().into()), ..self.clone() });
        let named = self.providers.iter().map(|(name, provider)| (name.as_str(), provider));
        for (name, provider) in default.iter().map(|provider| (DEFAULT, provider)).chain(named) {
            let in_context = |error: Error| error.context(format_args!("provider {name:?}"));
            let url = provider.url.as_deref().ok_or_else(|| Error::invalid("it has no url"));
            registry = if [self, provider].iter().any(|config| config.enabled == Some(false)) {
                registry.disabled_provider(name, url.unwrap_or_default())
            } else {
                let client = url.and_then(|url| amend(self.client_of(url, provider)).build());
                registry.provider(name, client.map_err(in_context)?)
            };
        }
        let primary = self.primary.as_deref().or(has_default.then_some(DEFAULT));
        primary.into_iter().fold(registry, |registry, name| registry.primary(name)).build()
    }

    /// The named provider that stands in for a missing top-level `url`.
    pub(super) fn stand_in(&self) -> Option<&Self> {
        let provider = match &self.primary {
            Some(name) => self.providers.get(name),
            None => self.providers.values().next().filter(|_| self.providers.len() == 1),
        };
        provider.filter(|_| self.url.is_none())
    }

    /// The credentials for `provider`. A secret is meant for one cluster, so only the provider that
    /// stands in for the top-level `url` has the top-level ones, where it lacks its own.
    pub(super) fn credentials_of(&self, provider: &Self) -> Self {
        let inherits = self.stand_in().is_some_and(|stand_in| std::ptr::eq(stand_in, provider));
        let outer = if inherits { self } else { provider };
        let Self { secret, secret_file, tls_cert, tls_key, .. } = provider;
        let has_own = secret.is_some() || [secret_file, tls_cert, tls_key] != [&None; 3];
        let tls_ca = provider.tls_ca.clone().or(outer.tls_ca.clone());
        Self { tls_ca, ..if has_own { provider } else { outer }.clone() }
    }

    /// A client of `url` with `provider`'s settings, and these where it has none.
    pub(super) fn client_of(&self, url: &str, provider: &Self) -> ClientBuilder {
        let Self { secret, secret_file, tls_ca, tls_cert, tls_key, .. } =
            self.credentials_of(provider);
        let builder = match (tls_cert, tls_key) {
            (None, None) => Client::builder(url),
            (Some(cert), Some(key)) => Client::builder(url).tls_certificate(cert, key),
            _ => ClientBuilder::refusing(Error::invalid("tls_cert and tls_key go together")),
        };
        let builder = tls_ca.into_iter().fold(builder, ClientBuilder::tls_ca);
        let builder = secret_file.into_iter().fold(builder, ClientBuilder::secret_file);
        let builder = secret.iter().fold(builder, |it, secret| it.secret(secret.expose()));
        [self, provider].into_iter().fold(builder, |builder, config| {
            let builder = config.ttl.into_iter().fold(builder, |it, ttl| it.ttl(ttl));
            let builder = config.prefix.iter().fold(builder, |it, prefix| it.prefix(prefix));
            let builder = config.fallback.into_iter().fold(builder, |it, how| it.fallback(how));
            config.connect_timeout.into_iter().fold(builder, |it, time| it.connect_timeout(time))
        })
    }

    /// Applies each `TENURE_PROVIDERS__NAME__SETTING`.
    pub(super) fn read_provider_variables(&mut self) -> Result<()> {
        for (spelling, _) in std::env::vars_os() {
            let spelling = spelling.to_string_lossy();
            let Some(rest) = spelling.strip_prefix(VARIABLE_START) else { continue };
            let rest = rest.to_ascii_lowercase();
            let known = rest.rsplit_once("__").filter(|(_, setting)| NAMES.contains(setting));
            let Some((name, setting)) = known else { continue };
            variable(&spelling, |text| {
                // Most shells cannot put a hyphen in a variable's name.
                let spelt_alike = self.providers.keys().find(|it| it.replace('-', "_") == name);
                let name = parse_name(spelt_alike.map_or(name, String::as_str))?;
                self.providers.entry(name).or_default().set_of_provider(setting, text)
            })?;
        }
        Ok(())
    }

    /// As [`set`](Self::set), but an empty prefix is kept: it replaces the top-level one.
    pub(super) fn set_of_provider(&mut self, name: &str, text: &str) -> Result<()> {
        self.set(name, text)?;
        if name == "prefix" {
            self.prefix.get_or_insert_default();
        }
        Ok(())
    }
}

/// Reads the table `providers`.
pub(super) fn from_value(value: Value) -> Result<BTreeMap<String, Config>> {
    let table = |value: Value, holding: &str| match value.kind {
        ValueKind::Table(table) => Ok(table.into_iter().collect::<BTreeMap<_, _>>()),
        _ => Err(Error::invalid(format!("it takes a table of {holding}"))),
    };
    let mut providers = BTreeMap::new();
    for (spelling, settings) in table(value, "providers by name")? {
        let provider = table(settings, "settings, such as url")
            .and_then(|settings| Config::from_table(settings, NAMES, Config::set_of_provider))
            .map_err(|error| error.context(format_args!("{spelling:?}")))?;
        if providers.insert(parse_name(&spelling)?, provider).is_some() {
            return Err(Error::invalid(format!("{spelling:?} is set twice")));
        }
    }
    Ok(providers)
}

/// A provider's name, in lower case.
pub(super) fn parse_name(text: &str) -> Result<String> {
    if text.is_empty() || !text.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c)) {
        return Err(Error::invalid("a provider's name has only letters, digits, _ and -"));
    }
    Ok(text.to_ascii_lowercase())
}

pub(super) fn parse_fallback(text: &str) -> Result<Fallback> {
    let text = text.to_ascii_lowercase();
    let replicas = text.strip_prefix("local:").and_then(|count| parse_whole(count.trim()).ok());
    match (text.as_str(), replicas.and_then(|count| u32::try_from(count).ok())) {
        ("closed", _) => Ok(Fallback::Closed),
        ("open", _) => Ok(Fallback::Open),
        (_, Some(replicas @ 1..)) => Ok(Fallback::Local { replicas }),
        _ => Err(Error::invalid(format!("{text:?} is not closed, open or local:REPLICAS"))),
    }
}
