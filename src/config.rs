//! Settings for clients and nodes, from a file and from `TENURE_*` variables.
//!
//! A setting has one name and one parser, whether it comes from the file, a variable or a flag.

#[cfg(feature = "node")]
mod identities;
mod providers;
#[cfg(feature = "node")]
mod security;
mod text;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use config::Value;

pub use self::text::parse_duration;
use self::text::*;
#[cfg(feature = "node")]
pub(crate) use self::{identities::read_identities, security::SecurityFiles};
use crate::model::limits::{self, check_duration};
use crate::model::{Error, Key, Result};
use crate::provider::Password;
use crate::wire::tls::read_small;

/// Settings for a client, a node or both. What is `None` has its default.
///
/// ```no_run
/// # async fn example() -> tenure::Result<()> {
/// let config = tenure::Config::load(Some("tenure.toml".as_ref()))?;
/// let client = config.client().connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The provider that a client uses.
    pub url: Option<String>,
    /// The ttl of a client's session.
    pub ttl: Option<Duration>,
    /// What a client puts in front of every key.
    pub prefix: Option<String>,
    /// How long a client waits for its provider to answer.
    pub connect_timeout: Option<Duration>,
    /// What a client's semaphores do while its provider is unavailable.
    pub fallback: Option<crate::Fallback>,
    /// The secret that says who calls a secured cluster.
    pub secret: Option<Password>,
    /// The file that holds it, if `secret` is not set.
    pub secret_file: Option<PathBuf>,
    /// The PEM file of the CAs that a client or node trusts.
    pub tls_ca: Option<PathBuf>,
    /// The PEM file of a client's or node's own certificate.
    pub tls_cert: Option<PathBuf>,
    /// The PEM file of that certificate's key.
    pub tls_key: Option<PathBuf>,
    /// Whether locked functions may run.
    pub enabled: Option<bool>,
    /// The provider of locked functions that name none.
    pub primary: Option<String>,
    /// The wait of locked functions that state none.
    pub wait: Option<Duration>,
    /// The lease of locked functions that state none.
    pub lease: Option<Duration>,
    /// Further providers by name, each with its own client settings and `enabled`.
    pub providers: BTreeMap<String, Config>,
    /// A node's id.
    pub id: Option<u64>,
    /// The `HOST:PORT` that a node listens on.
    pub listen: Option<String>,
    /// A node's data directory.
    pub dir: Option<PathBuf>,
    /// The founding members' addresses, by id.
    pub peers: BTreeMap<u64, String>,
    /// The `HOST:PORT` at which others reach a node.
    pub advertise: Option<String>,
    /// Whether an empty node waits to be taken into a cluster, and never founds one.
    pub join: bool,
    /// The file that says who may call a secured node.
    pub identities: Option<PathBuf>,
    /// Whether a node may listen off loopback without TLS and authentication.
    pub insecure: bool,
    /// The least log that a node writes between two checkpoints.
    pub checkpoint_bytes: Option<u64>,
    /// How often the nodes compare digests of their state.
    pub digest_interval: Option<Duration>,
    /// Whether the `tenure` program logs JSON: the setting `log_format`.
    pub json_logs: bool,
}

// A URL may hold a secret or a password.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Config");
        shown.field("url", &self.url.as_ref().map(|_| format_args!("..")));
        macro_rules! show {
            ($($field:ident)*) => {
                let Self { url: _, $($field,)* } = self;
                $(shown.field(stringify!($field), $field);)*
            };
        }
        show!(
            ttl prefix connect_timeout fallback secret secret_file tls_ca tls_cert tls_key enabled
            primary wait lease providers id listen dir peers advertise join identities insecure
            checkpoint_bytes digest_interval json_logs
        );
        shown.finish()
    }
}

impl Config {
    /// The name of every setting. Its variable is `TENURE_` and the name in capitals.
    pub const NAMES: &[&str] = &[
        "url",
        "ttl",
        "prefix",
        "connect_timeout",
        "fallback",
        "secret",
        "secret_file",
        "tls_ca",
        "tls_cert",
        "tls_key",
        "enabled",
        "primary",
        "wait",
        "lease",
        "id",
        "listen",
        "dir",
        "peers",
        "advertise",
        "join",
        "identities",
        "insecure",
        "checkpoint_bytes",
        "digest_interval",
        "log_format",
    ];

    /// Reads `file`, or else the one that `TENURE_CONFIG` names, if any. Variables override it.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let named = std::env::var_os("TENURE_CONFIG").filter(|value| !value.is_empty());
        let mut config = match file.map(PathBuf::from).or(named.map(Into::into)) {
            Some(file) => Self::from_file(file)?,
            None => Self::default(),
        };
        for name in Self::NAMES {
            let spelling = format!("TENURE_{}", name.to_ascii_uppercase());
            variable(&spelling, |text| config.set(name, text))?;
        }
        config.read_provider_variables()?;
        Ok(config)
    }

    /// Reads a TOML or YAML file, and no variables. A relative path starts at the file's folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut config = read_small(path)
            .map_err(|error| Error::invalid(error.to_string()))
            .and_then(|bytes| parse(path, &bytes))
            .and_then(|table| {
                Self::from_table(table, &[Self::NAMES, &["providers"]].concat(), Self::set)
            })
            .map_err(|error| error.context(format_args!("configuration file {path:?}")))?;
        // Otherwise a node started from another folder would come up with an empty directory.
        config.start_paths_at(path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }

    fn start_paths_at(&mut self, folder: &Path) {
        let Self { dir, secret_file, tls_ca, tls_cert, tls_key, identities, .. } = self;
        for path in [dir, secret_file, tls_ca, tls_cert, tls_key, identities].into_iter().flatten()
        {
            *path = folder.join(&path);
        }
        self.providers.values_mut().for_each(|provider| provider.start_paths_at(folder));
    }

    fn from_table(
        table: BTreeMap<String, Value>,
        names: &[&str],
        set: fn(&mut Self, &str, &str) -> Result<()>,
    ) -> Result<Self> {
        let mut config = Self::default();
        let mut seen = Vec::new();
        for (spelling, value) in table {
            let name = spelling.to_ascii_lowercase();
            if !names.contains(&name.as_str()) {
                return Err(unknown(&spelling, names));
            }
            let outcome = match name.as_str() {
                "providers" => providers::from_value(value).map(|named| config.providers = named),
                "peers" => peers_text(value).and_then(|text| set(&mut config, &name, &text)),
                _ => scalar_text(value).and_then(|text| set(&mut config, &name, &text)),
            };
            outcome.map_err(|error| error.context(&spelling))?;
            if seen.contains(&name) {
                return Err(Error::invalid(format!("{name} is set twice")));
            }
            seen.push(name);
        }
        if seen.iter().filter(|name| name.starts_with("secret")).count() > 1 {
            return Err(Error::invalid("both secret and secret_file are set; keep one"));
        }
        Ok(config)
    }

    /// Sets one of [`NAMES`](Self::NAMES) from its text. On an error nothing changes.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let word = text.trim();
        let within = |range| {
            let duration = parse_duration(word)?;
            check_duration(name, duration, range).map(|()| Some(duration))
        };
        match name {
            // Keys are compared byte for byte, so spaces count.
            "prefix" if text.is_empty() => self.prefix = None,
            "prefix" => self.prefix = Some(Key::new(text)?.to_string()),
            _ if word.is_empty() => return Err(no_value()),
            "url" => self.url = Some(word.into()),
            "ttl" => self.ttl = within(&limits::TTL)?,
            "connect_timeout" => self.connect_timeout = within(&limits::LEASE)?,
            "fallback" => self.fallback = Some(providers::parse_fallback(word)?),
            "secret" => (self.secret, self.secret_file) = (Some(Password::new(word)), None),
            "secret_file" => (self.secret, self.secret_file) = (None, Some(word.into())),
            "tls_ca" => self.tls_ca = Some(word.into()),
            "tls_cert" => self.tls_cert = Some(word.into()),
            "tls_key" => self.tls_key = Some(word.into()),
            "enabled" => self.enabled = Some(parse_switch(word)?),
            "primary" => self.primary = Some(providers::parse_name(word)?),
            "wait" => self.wait = within(&limits::WAIT)?,
            "lease" if word.eq_ignore_ascii_case("none") => self.lease = None,
            "lease" => self.lease = within(&limits::LEASE)?,
            "id" => self.id = Some(parse_whole(word)?),
            "listen" => self.listen = Some(parse_address(word)?),
            "dir" => self.dir = Some(word.into()),
            "peers" => self.peers = parse_peers(word)?,
            "advertise" => self.advertise = Some(parse_address(word)?),
            "join" => self.join = parse_switch(word)?,
            "identities" => self.identities = Some(word.into()),
            "insecure" => self.insecure = parse_switch(word)?,
            "checkpoint_bytes" => self.checkpoint_bytes = Some(parse_whole(word)?),
            "digest_interval" => self.digest_interval = Some(parse_duration(word)?),
            "log_format" => self.json_logs = parse_log_format(word)?,
            _ => return Err(unknown(name, Self::NAMES)),
        }
        Ok(())
    }

    /// The provider's URL: the one that is set, or else the primary provider's, or else a node's
    /// default address on this machine.
    pub fn url(&self) -> &str {
        self.stand_in().unwrap_or(self).url.as_deref().unwrap_or("tenure://127.0.0.1:7420")
    }

    /// A client with these settings, not yet connected.
    pub fn client(&self) -> crate::ClientBuilder {
        let provider = self.stand_in().unwrap_or(self);
        // Falling back to this machine would quietly lock somewhere else than was meant.
        if provider.url.is_none() && (self.primary.is_some() || !self.providers.is_empty()) {
            return crate::ClientBuilder::refusing(Error::invalid(
                "the settings give no url to use; set `url`, or set `primary` to a provider that has one",
            ));
        }
        self.client_of(self.url(), provider)
    }

    /// The prefix that goes with [`url`](Self::url).
    pub fn prefix(&self) -> &str {
        let own = self.stand_in().and_then(|provider| provider.prefix.as_deref());
        own.or(self.prefix.as_deref()).unwrap_or_default()
    }

    /// The variables that give another process the credentials that go with [`url`](Self::url).
    /// Those that do not apply are empty.
    pub fn credential_variables(&self) -> [(&'static str, String); 5] {
        let of = self.credentials_of(self.stand_in().unwrap_or(self));
        let path = |path: &Option<PathBuf>| {
            let path = path.as_ref().map(|it| std::path::absolute(it).unwrap_or(it.clone()));
            path.unwrap_or_default().display().to_string()
        };
        [
            ("TENURE_SECRET", of.secret.as_ref().map_or("", Password::expose).into()),
            ("TENURE_SECRET_FILE", path(&of.secret_file)),
            ("TENURE_TLS_CA", path(&of.tls_ca)),
            ("TENURE_TLS_CERT", path(&of.tls_cert)),
            ("TENURE_TLS_KEY", path(&of.tls_key)),
        ]
    }

    /// A node with these settings. Without `listen`, it listens on its own address in `peers`.
    #[cfg(feature = "node")]
    pub fn node(&self) -> Result<crate::NodeConfig> {
        let defaults = crate::NodeConfig::default();
        let id = match self.id {
            Some(id) => id,
            None if self.peers.is_empty() => defaults.id,
            None => {
                return Err(Error::invalid(
                    "peers are set but id is not; pass --id to say which of them this node is",
                ));
            }
        };
        let listen = self.listen.as_ref().or(self.peers.get(&id));
        Ok(crate::NodeConfig {
            id,
            listen: listen.cloned().unwrap_or(defaults.listen),
            dir: self.dir.clone().unwrap_or(defaults.dir),
            peers: self.peers.clone(),
            advertise: self.advertise.clone(),
            join: self.join,
            tls_ca: self.tls_ca.clone(),
            tls_cert: self.tls_cert.clone(),
            tls_key: self.tls_key.clone(),
            identities: self.identities.clone(),
            insecure: self.insecure,
            checkpoint_bytes: self.checkpoint_bytes.unwrap_or(defaults.checkpoint_bytes),
            digest_interval: self.digest_interval.unwrap_or(defaults.digest_interval),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, content: impl AsRef<[u8]>) -> Result<Config> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), content).unwrap();
        Config::from_file(folder.path().join(name))
    }

    #[test]
    fn toml_and_yaml_read_alike_however_they_were_saved() {
        let expected = Config {
            ttl: Some(Duration::from_millis(1500)),
            id: Some(2),
            dir: Some("/data".into()),
            peers: [(1, "a:7420".into()), (2, "[::1]:7421".into())].into(),
            insecure: true,
            ..Config::default()
        };
        let toml = "ttl = '1.5s'\nid = 2\ndir = '/data'\ninsecure = true\n";
        let yaml = "\n\nTTL: 1s 500ms\nid: '2'\ndir: /data\ninsecure: Yes\n";
        for (name, text) in [
            ("a.toml", format!("{toml}[peers]\n1 = 'a:7420'\n2 = '[::1]:7421'")),
            ("a.TOML", format!("{toml}peers = '1=a:7420, 2 = [::1]:7421,'")),
            ("a.yaml", format!("{yaml}peers:\n  1: a:7420\n  2: '[::1]:7421'\n")),
            ("a.yml", format!("{yaml}peers:\n  - 1=a:7420\n  - 2=[::1]:7421\n")),
        ] {
            assert_eq!(parse(name, &text).unwrap(), expected, "{text}");
            let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(parse(name, from_windows).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_the_key_and_the_cause() {
        for (name, text, cause) in [
            ("a.toml", "tll = '5s'", "unknown key \"tll\"; the keys are url, ttl"),
            ("a.toml", "[node]\nid = 1", "unknown key \"node\""),
            ("a.toml", "ttl = 30", "ttl: 30 has no unit; write 30s"),
            ("a.yaml", "ttl: '0'", "ttl: 0 has no unit"),
            ("a.yaml", "ttl: 1h", "ttl: the ttl is 1h; it must be between 500ms and 5m"),
            ("a.yaml", "ttl: 5s\nTTL: 6s", "ttl is set twice"),
            ("a.yaml", "url:", "url: it has no value"),
            ("a.toml", "id = 1.5", "id: \"1.5\" is not a whole number"),
            ("a.toml", "listen = 'a:70000'", "listen: \"a:70000\" is not an address"),
            ("a.toml", "dir = ['a']", "dir: it takes one value"),
            ("a.toml", "insecure = 'maybe'", "insecure: \"maybe\" is neither"),
            ("a.toml", "peers = ['a:1']", "peers: \"a:1\" has no id"),
            ("a.toml", "peers = '1=a'", "peers: \"a\" is not an address"),
            ("a.toml", "peers = '1=a:1,1=b:1'", "two peers have the id 1"),
            ("a.toml", "id = 1\nttl = ", "line 2"),
            ("a.ini", "", "must end in .toml, .yaml or .yml"),
        ] {
            let message = parse(name, text).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(cause), "{message}");
        }
        let refusal = |bytes: &[u8]| parse("a.toml", bytes).unwrap_err().to_string();
        assert!(refusal(b"\xff\xfei\0d\0").contains("save it as UTF-8"));
        assert!(refusal(&vec![b'\n'; limits::CONFIG_BYTES_MAX + 1]).contains("larger than"));
    }

    #[test]
    fn a_secret_is_never_shown() {
        let config = parse("a.toml", "url = 'tenures://:hunter2@a'\nsecret = 'hunter2'").unwrap();
        let broken = parse("a.toml", "secret = hunter2").unwrap_err();
        let twice = parse("a.toml", "secret = 'hunter2'\nsecret_file = 'a'").unwrap_err();
        let shown = format!("{config:?} {broken} {twice}");
        assert!(!shown.contains("hunter2") && shown.contains("keep one"), "{shown}");
    }

    #[test]
    fn only_the_provider_that_stands_in_for_the_url_inherits_credentials() {
        let text = "primary = 'a'\nsecret = 's'\nproviders.a.url = 'x'\nproviders.b.url = 'y'";
        let config = parse("a.toml", text).unwrap();
        let has_secret = |name| config.credentials_of(&config.providers[name]).secret.is_some();
        assert_eq!(["a", "b"].map(has_secret), [true, false]);
    }

    #[test]
    fn a_relative_directory_starts_at_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("a.toml");
        std::fs::write(&file, "dir = 'data'").unwrap();
        assert_eq!(Config::from_file(file).unwrap().dir, Some(folder.path().join("data")));
    }
}
