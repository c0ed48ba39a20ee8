//! The one parser for `scheme://[user:password@]host:port,host:port[/path][?option=value&...]`.
//!
//! No error here quotes text that could be a password, however the URL is mangled.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::model::limits::read_duration;
use crate::model::{Error, Result};

/// Text that `Debug` never shows.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(String);

impl Password {
    /// Hides `text`.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The text, for the server alone.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

/// A provider's URL, percent-decoded. Take each option that applies, then [`finish`](Self::finish).
#[derive(Debug)]
pub struct ServerUrl {
    /// The scheme, in lower case.
    pub scheme: String,
    /// The user, unless that is absent or empty.
    pub user: Option<String>,
    /// The password.
    pub password: Option<Password>,
    /// At least one `HOST:PORT`.
    pub addresses: Vec<String>,
    /// The path, without the slashes at its ends. It may be empty.
    pub path: String,
    /// The options not yet taken. Any of them may be a secret.
    options: Vec<(String, Password)>,
    known: Vec<&'static str>,
}

impl ServerUrl {
    /// Splits `url`. A host without a port gets `default_port`.
    pub fn parse(url: &str, default_port: u16) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| {
            Error::invalid("the URL has no scheme; write it as SCHEME://HOST:PORT")
        })?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if rest.contains(['@', '#']) {
            return Err(Error::invalid(
                "the URL has a stray @ or #; inside a password, path or option, write @ as %40, \
                 # as %23, / as %2F and ? as %3F",
            ));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = match credentials.split_once(':') {
            Some((user, password)) => (user, Some(Password(decode("password", password)?))),
            None => (credentials, None),
        };
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut options = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or_else(|| {
                Error::invalid("an option in the URL has no value; write it as NAME=VALUE")
            })?;
            let name = decode("options", name)?.to_ascii_lowercase();
            if options.iter().any(|(earlier, _)| *earlier == name) {
                return Err(Error::invalid(format!("the URL gives the option {name:?} twice")));
            }
            options.push((name, Password(decode("options", value)?)));
        }
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: Some(decode("user", user)?).filter(|user| !user.is_empty()),
            password,
            addresses: addresses(hosts, default_port)?,
            path: decode("path", path.trim_matches('/'))?,
            options,
            known: Vec::new(),
        })
    }

    /// Takes the user and the password, for servers that need both or neither.
    pub fn login(&mut self) -> Result<Option<(String, Password)>> {
        if self.user.is_some() != self.password.is_some() {
            let scheme = &self.scheme;
            return Err(Error::invalid(format!("write a login as {scheme}://USER:PASSWORD@HOST")));
        }
        Ok(self.user.take().zip(self.password.take()))
    }

    /// Takes an option that must never be shown.
    pub fn secret(&mut self, name: &'static str) -> Option<Password> {
        self.known.push(name);
        let index = self.options.iter().position(|(given, _)| given == name)?;
        Some(self.options.remove(index).1)
    }

    /// Takes an option: text, a path, a number, `true` or `false`.
    pub fn option<T: FromStr<Err: fmt::Display>>(
        &mut self,
        name: &'static str,
    ) -> Result<Option<T>> {
        self.take(name, |text| text.parse().map_err(|cause: T::Err| cause.to_string()))
    }

    /// Takes an option that is a duration above zero, with its unit.
    pub fn duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        self.take(name, |text| {
            let duration = read_duration(text).filter(|time| !time.is_zero());
            duration.ok_or_else(|| "it must be a duration above zero, such as 500ms or 5s".into())
        })
    }

    /// Takes an option that is one of the named `choices`, in any case.
    pub fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        self.take(name, |text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            chosen.map(|(_, value)| *value).ok_or_else(|| {
                let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
                format!("it must be {}", words.join(" or "))
            })
        })
    }

    /// Refuses an option that was not taken, and names those that could have been.
    pub fn finish(&self) -> Result<()> {
        let Some((name, _)) = self.options.first() else { return Ok(()) };
        let known = if self.known.is_empty() { "none".into() } else { self.known.join(", ") };
        Err(Error::invalid(format!(
            "unknown option {name:?} in the URL; {}:// takes {known}",
            self.scheme
        )))
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let Some(Password(text)) = self.secret(name) else { return Ok(None) };
        parse(&text).map(Some).map_err(|cause| {
            Error::invalid(format!("the URL's option {name} is {text:?}: {cause}"))
        })
    }
}

fn decode(part: &str, text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| Error::invalid(format!("a % escape in the URL's {part} is not UTF-8")))?
        .into())
}

fn addresses(hosts: &str, default_port: u16) -> Result<Vec<String>> {
    let address = |(index, host): (usize, &str)| {
        // Not quoted: with its `@host` forgotten, `user:password` stands here.
        let refusal = |cause: &dyn fmt::Display| {
            Error::invalid(format!("server {} in the URL is not HOST:PORT: {cause}", index + 1))
        };
        let url =
            url::Url::parse(&format!("any://{}", host.trim())).map_err(|cause| refusal(&cause))?;
        match (url.host_str(), url.port().unwrap_or(default_port)) {
            (None, _) => Err(refusal(&"empty host")),
            (_, 0) => Err(refusal(&"invalid port number")),
            (Some(name), port) => Ok(format!("{name}:{port}")),
        }
    };
    hosts.split(',').enumerate().map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_decoded_and_ports_default() {
        let text = " ETCD://ann:p%40ss:w@rd@a,b:1,[::1]/x/y%20z/?Wait=2s&n=7&compat=B ";
        let mut url = ServerUrl::parse(text, 2379).unwrap();
        assert_eq!((&*url.scheme, url.user.as_deref(), &*url.path), ("etcd", Some("ann"), "x/y z"));
        assert_eq!(url.password.as_ref().unwrap().expose(), "p@ss:w@rd");
        assert_eq!(url.addresses, ["a:2379", "b:1", "[::1]:2379"]);
        assert_eq!(url.duration("wait"), Ok(Some(Duration::from_secs(2))));
        assert_eq!(url.option::<u8>("n"), Ok(Some(7)));
        assert_eq!(url.choice("compat", &[("a", 1), ("b", 2)]), Ok(Some(2)));
        assert_eq!(url.option::<bool>("absent"), Ok(None));
        assert_eq!(url.finish(), Ok(()));
    }

    #[test]
    fn a_bad_option_is_named() {
        let mut url = ServerUrl::parse("x://h?wait=5&compat=c&tiemout=1s", 1).unwrap();
        assert!(url.duration("wait").unwrap_err().to_string().contains("wait is \"5\""));
        assert!(
            url.choice("compat", &[("a", 1), ("b", 2)])
                .unwrap_err()
                .to_string()
                .ends_with("a or b")
        );
        assert_eq!(
            url.finish().unwrap_err().to_string(),
            "unknown option \"tiemout\" in the URL; x:// takes wait, compat"
        );
        assert!(ServerUrl::parse("x://h?a=1&a=2", 1).unwrap_err().to_string().contains("twice"));
    }

    #[test]
    fn a_password_is_never_shown_however_the_url_is_mangled() {
        for text in [
            "x://u:hunter2@h?other=hunter2",
            "x://u:hunter2",
            "x://u:hunter2/hunter2@h",
            "x://u:1?hunter2=@h",
            "x://u:hunter2#@h",
            "x://u:hunter2%ff@h",
            "x://u:hunter2@h:port",
            "x://h?hunter2",
            "u:hunter2@h",
        ] {
            let parsed = ServerUrl::parse(text, 1);
            let shown = format!("{parsed:?} {:?}", parsed.as_ref().map(ServerUrl::finish));
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }
}
